//! The fields that no route reads. One that asks for something that the server lacks is refused. One that nobody has
//! heard of is ignored with a warning, so that a client may be newer than the server.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

use super::error::{ApiError, Result};
use crate::engine::request::json::Fields;

// Clients choose the names, so these bound what they can put in the log and in memory.
const MAX_NAMES: usize = 256;
const MAX_NAMES_A_LINE: usize = 8;
const MAX_NAME_CHARS: usize = 64;

/// The fields that an API has and its routes do not read.
pub(super) struct Unread {
    /// Those that have no bearing on the answer.
    pub harmless: &'static [&'static str],
    /// For one that is not supported, the value that asks for nothing.
    pub neutral_value: fn(&str) -> Option<Value>,
}

impl Unread {
    /// Judges what nobody took.
    pub fn settle(&self, fields: Fields) -> Result<()> {
        let mut unknown = Vec::new();
        for (name, value) in fields.into_rest().filter(|(name, _)| !self.harmless.contains(&name.as_str())) {
            match (self.neutral_value)(&name) {
                Some(allowed) => check_value(&name, &value, &allowed)?,
                None => unknown.push(name),
            }
        }
        warn_once("unknown fields", unknown);
        Ok(())
    }
}

/// Takes a field that is supported only with this value.
pub(super) fn allow_only(fields: &mut Fields, name: &str, allowed: &Value) -> Result<()> {
    fields.take(name)?.map_or(Ok(()), |value| check_value(name, &value, allowed))
}

fn check_value(name: &str, value: &Value, allowed: &Value) -> Result<()> {
    if value == allowed || value.as_f64().is_some_and(|number| Some(number) == allowed.as_f64()) {
        return Ok(());
    }
    Err(ApiError::unsupported(name, format!("`{name}` is not supported; leave it out, or set it to {allowed}")))
}

/// Logs that the things of these names are ignored, unless this process has said so before.
pub(super) fn warn_once(things: &str, names: impl IntoIterator<Item = impl AsRef<str>>) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let names = unseen(&mut SEEN.lock().unwrap_or_else(PoisonError::into_inner), names);
    if !names.is_empty() {
        // `Debug` escapes line breaks and terminal codes.
        tracing::warn!("a request has {things}, which are ignored: {names:?}");
    }
}

fn unseen(seen: &mut BTreeSet<String>, names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let room = MAX_NAMES_A_LINE.min(MAX_NAMES - seen.len());
    let cut = names.into_iter().map(|name| name.as_ref().chars().take(MAX_NAME_CHARS).collect::<String>());
    cut.filter(|name| seen.insert(name.clone())).take(room).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_reported_once_and_the_reports_are_bounded() {
        let mut seen = BTreeSet::new();
        assert_eq!(unseen(&mut seen, ["a", "b", "a"]), ["a", "b"]);
        assert_eq!(unseen(&mut seen, ["b", &"é".repeat(1000)]), ["é".repeat(64)]);
        let lines: Vec<_> = (0..99).map(|_| unseen(&mut seen, (0..1000).map(|name| name.to_string())).len()).collect();
        assert_eq!((lines[0], lines[98], seen.len()), (8, 0, 256));
    }
}
