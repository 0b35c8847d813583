//! Python's notions of white space, lines and words.

/// Python also counts the four separators from U+001C.
pub(super) fn is_space(symbol: char) -> bool {
    symbol.is_whitespace() || ('\x1c'..='\x1f').contains(&symbol)
}

/// What `\w` matches.
pub(super) fn is_word(symbol: char) -> bool {
    symbol.is_alphanumeric() || symbol == '_'
}

/// What `strip` removes: any of `symbols`, else white space.
pub(super) fn stripped(symbols: Option<&str>) -> impl Fn(char) -> bool + Copy {
    move |symbol| symbols.map_or_else(|| is_space(symbol), |symbols| symbols.contains(symbol))
}

/// `str.splitlines`
pub(super) fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let is_end = |&(_, symbol): &(usize, char)| matches!(symbol, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, symbol)) = text.char_indices().find(is_end) {
        let next = at + if text[at..].starts_with("\r\n") { 2 } else { symbol.len_utf8() };
        lines.push(&text[..if keep_ends { next } else { at }]);
        text = &text[next..];
    }
    lines.extend((!text.is_empty()).then_some(text));
    lines
}

/// `str.split`, or `str.rsplit` if `from_end`, into at most `limit` pieces.
pub(super) fn split<'a>(mut text: &'a str, separator: Option<&str>, limit: usize, from_end: bool) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    match separator {
        Some(separator) if from_end => pieces.extend(text.rsplitn(limit, separator)),
        Some(separator) => pieces.extend(text.splitn(limit, separator)),
        None => loop {
            text = if from_end { text.trim_end_matches(is_space) } else { text.trim_start_matches(is_space) };
            let cut = if from_end {
                text.rsplit_once(is_space).map(|(rest, word)| (word, rest))
            } else {
                text.split_once(is_space)
            };
            let Some((word, rest)) = cut.filter(|_| pieces.len() + 1 < limit) else {
                pieces.extend((!text.is_empty()).then_some(text));
                break;
            };
            pieces.push(word);
            text = rest;
        },
    }
    if from_end {
        pieces.reverse();
    }
    pieces
}

/// `str.title`, in which any character without case starts a word.
pub(super) fn title(text: &str) -> String {
    let (mut out, mut is_inside) = (String::new(), false);
    for symbol in text.chars() {
        if is_inside {
            out.extend(symbol.to_lowercase())
        } else {
            out.extend(symbol.to_uppercase())
        }
        is_inside = symbol.is_lowercase() || symbol.is_uppercase();
    }
    out
}

#[derive(Clone, Copy)]
pub(super) enum Align {
    Left,
    Centre,
    Right,
}

/// `str.ljust`, `str.center` and `str.rjust`
pub(super) fn pad(text: &str, width: usize, fill: &str, align: Align) -> String {
    let margin = width.saturating_sub(text.chars().count());
    let left = match align {
        Align::Left => 0,
        Align::Centre => margin / 2 + (margin & width & 1),
        Align::Right => margin,
    };
    [&fill.repeat(left), text, &fill.repeat(margin - left)].concat()
}
