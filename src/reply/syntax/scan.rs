//! What the syntaxes share: finding the end of a JSON object, and waiting for a tag.

use serde_json::value::RawValue;

use super::Progress;

/// A position inside a JSON object. It only finds the end; whether the JSON is valid shows when it is parsed.
#[derive(Debug, Clone, Copy)]
pub(super) struct JsonObject {
    depth: usize,
    in_string: bool,
    in_escape: bool,
}

impl JsonObject {
    /// Just past the first brace.
    pub const START: Self = Self { depth: 1, in_string: false, in_escape: false };

    /// Moves past `symbol`, and says whether it ends the object. `None` if it cannot be part of one.
    pub fn advance(&mut self, symbol: char) -> Option<bool> {
        match (self.in_string, symbol) {
            _ if self.in_escape => self.in_escape = false,
            (_, '"') => self.in_string = !self.in_string,
            (true, '\\') => self.in_escape = true,
            // JSON forbids both, and a lost quote or brace must not swallow the calls that follow.
            (true, '\n') | (false, '<') => return None,
            (false, '{') => self.depth += 1,
            (false, '}') => self.depth -= 1,
            _ => {}
        }
        Some(self.depth == 0)
    }
}

/// The text of a call's arguments, if it is a JSON object. It stays as it was written.
pub(super) fn arguments(written: &str) -> Option<String> {
    // Some models quote the object, as OpenAI's API does.
    let text = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
    if matches!(text.trim(), "" | "null") {
        return Some("{}".into());
    }
    serde_json::from_str::<&RawValue>(&text).ok()?.get().starts_with('{').then_some(text)
}

/// A place where a tag is due, after any whitespace.
#[derive(Debug, Clone, Copy)]
pub(super) struct Gap {
    /// Where it starts in the call's text.
    pub start: usize,
    /// Where the whitespace ends so far.
    tag_start: usize,
}

pub(super) enum Awaited {
    Pending,
    Tag(&'static str),
    Other,
}

impl Gap {
    pub const fn at(start: usize) -> Self {
        Self { start, tag_start: start }
    }

    /// Moves past `symbol`, which `text` ends with.
    pub fn advance(&mut self, text: &str, symbol: char, tags: &[&'static str]) -> Awaited {
        if symbol.is_whitespace() && self.tag_start + symbol.len_utf8() == text.len() {
            self.tag_start = text.len();
        }
        let tail = &text[self.tag_start..];
        match tags.iter().find(|tag| tag.starts_with(tail)) {
            Some(&tag) if tag == tail => Awaited::Tag(tag),
            Some(_) => Awaited::Pending,
            None => Awaited::Other,
        }
    }

    /// [`advance`](Self::advance) after a call's body. The first of `tags` closes it, and the others show that the
    /// model has left that out.
    pub fn close(&mut self, text: &str, symbol: char, tags: &[&'static str]) -> Progress {
        match self.advance(text, symbol, tags) {
            Awaited::Pending => Progress::Open,
            Awaited::Tag(tag) if tag == tags[0] => Progress::Ended(text.len()),
            Awaited::Tag(_) => Progress::Ended(self.start),
            Awaited::Other => Progress::Broken,
        }
    }
}
