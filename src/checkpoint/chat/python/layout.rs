//! Jinja2's filters that lay out text.

use minijinja::{State, Value};

use super::arguments::{bind, given, integer, optional_string, string, width};
use super::print::{like, text};
use super::strings::{self, Align, is_word};
use super::{Result, invalid, spend};

pub(super) fn indent(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [columns, first, blank] = bind(args, ["width", "first", "blank"])?;
    // With one more line end, a last one in the text is kept.
    let text = format!("{}\n", string(value)?);
    let lines = strings::lines(&text, false);
    let (unit, count) = match columns.as_str() {
        Some(margin) => (margin, 1),
        None => (" ", width(&columns, 4)?),
    };
    spend(state, lines.len(), unit.len().saturating_mul(count))?;
    let margin = unit.repeat(count);
    let indented = lines.into_iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        [if is_indented { margin.as_str() } else { "" }, line].concat()
    });
    Ok(like(value, indented.collect::<Vec<_>>().join("\n")))
}

pub(super) fn center(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let columns = width(&bind(args, ["width"])?[0], 80)?;
    spend(state, columns, 1)?;
    Ok(like(value, strings::pad(&text(value)?, columns, " ", Align::Centre)))
}

pub(super) fn truncate(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [length, kill_words, end, leeway] = bind(args, ["length", "killwords", "end", "leeway"])?;
    let (text, length, end) = (text(value)?, width(&length, 255)?, optional_string(&end)?.unwrap_or("..."));
    let room =
        length.checked_sub(end.chars().count()).ok_or_else(|| invalid("truncate's length is less than its end's"))?;
    if text.chars().count() <= length + width(&leeway, 5)? {
        return Ok(value.clone());
    }
    let kept: String = text.chars().take(room).collect();
    let kept = kept.rsplit_once(' ').filter(|_| !kill_words.is_true()).map_or(kept.as_str(), |(words, _)| words);
    Ok(like(value, [kept, end].concat()))
}

/// Each line is wrapped as by Python's `textwrap`.
pub(super) fn wordwrap(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [columns, long_words, joint, hyphens] =
        bind(args, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let columns = usize::try_from(integer(&columns, 79)?).ok().filter(|&columns| columns > 0);
    let is_on = |flag| given(flag).is_none_or(Value::is_true);
    let wrapper = Wrapper {
        columns: columns.ok_or_else(|| invalid("wordwrap's width must be positive"))?,
        breaks_long_words: is_on(&long_words),
        breaks_at_hyphens: is_on(&hyphens),
    };
    let lines: Vec<_> = strings::lines(string(value)?, false).into_iter().flat_map(|line| wrapper.wrap(line)).collect();
    let joint = optional_string(&joint)?.unwrap_or("\n");
    spend(state, lines.len(), joint.len())?;
    Ok(lines.join(joint).into())
}

struct Wrapper {
    columns: usize,
    breaks_long_words: bool,
    breaks_at_hyphens: bool,
}

impl Wrapper {
    /// At least one line.
    fn wrap(&self, text: &str) -> Vec<String> {
        let symbols: Vec<_> = text.chars().collect();
        let is_blank = |chunk: &[char]| chunk.iter().copied().all(strings::is_space);
        let (mut chunks, mut lines) = (self.chunks_from_last(&symbols), Vec::new());
        while !chunks.is_empty() {
            chunks.pop_if(|chunk| !lines.is_empty() && is_blank(chunk));
            let (mut line, mut room) = (Vec::new(), self.columns);
            while let Some(chunk) = chunks.pop_if(|chunk| chunk.len() <= room) {
                room -= chunk.len();
                line.push(chunk);
            }
            let must_go_on = self.breaks_long_words || line.is_empty();
            if let Some(long) = chunks.pop_if(|chunk| must_go_on && chunk.len() > self.columns) {
                let (head, rest) = long.split_at(self.cut(long, room));
                line.push(head);
                chunks.extend((!rest.is_empty()).then_some(rest));
            }
            line.pop_if(|chunk| is_blank(chunk));
            lines.extend((!line.is_empty()).then(|| String::from_iter(line.concat())));
        }
        lines.resize(lines.len().max(1), String::new());
        lines
    }

    /// How much of a chunk that is longer than a line goes into the `room` that is left.
    fn cut(&self, long: &[char], room: usize) -> usize {
        let hyphen = long[..room].iter().rposition(|&symbol| symbol == '-');
        match hyphen.filter(|&at| self.breaks_at_hyphens && long[..at].iter().any(|&symbol| symbol != '-')) {
            _ if !self.breaks_long_words => long.len(),
            Some(at) => at + 1,
            None => room,
        }
    }

    /// Runs of spaces, words, and the parts of words around a dash or after a hyphen between letters.
    fn chunks_from_last<'a>(&self, symbols: &'a [char]) -> Vec<&'a [char]> {
        // `w` is a letter, `d` a digit and `p` punctuation that can end a word.
        let class = |&symbol: &char| match symbol {
            ' ' | '\t' => ' ',
            '-' if self.breaks_at_hyphens => '-',
            '!' | '"' | '\'' | '&' | '.' | ',' | '?' => 'p',
            _ if symbol.is_numeric() => 'd',
            _ if is_word(symbol) => 'w',
            _ => 'x',
        };
        let classes: String = symbols.iter().map(class).collect();
        let is_dash = |before: &str, after: &str| {
            before.ends_with(['w', 'd', 'p'])
                && after.starts_with("--")
                && after.trim_start_matches('-').starts_with(['w', 'd'])
        };
        let starts_chunk = |&at: &usize| {
            let (before, after) = classes.split_at(at);
            let follows_hyphen = (before.ends_with("ww-") || before.ends_with("w-w-"))
                && (after.starts_with("ww") || after.starts_with("w-w"));
            let follows_dash = !after.starts_with('-') && before.ends_with("--") && {
                let (word, dash) = classes.split_at(before.trim_end_matches('-').len());
                is_dash(word, dash)
            };
            at == 0
                || before.ends_with(' ') != after.starts_with(' ')
                || follows_hyphen
                || follows_dash
                || is_dash(before, after)
        };
        let mut end = symbols.len();
        (0..end).rev().filter(starts_chunk).map(|start| &symbols[start..std::mem::replace(&mut end, start)]).collect()
    }
}
