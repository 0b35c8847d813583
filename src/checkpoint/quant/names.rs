//! The lists of modules that quantisation configs hold.

use fancy_regex::Regex;
use serde_json::Value;

use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

/// Modules given by name, or by a pattern that must match from the start of a name, as with Python's `re.match`.
#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    plain: Vec<String>,
    patterns: Vec<Regex>,
}

impl Names {
    /// The list under `key`, in which `re:` starts a pattern.
    pub fn parse(json: &Object, key: &str) -> Result<Self> {
        let names = |list: &Value| {
            let entries: Option<Vec<_>> = list.as_array()?.iter().map(Value::as_str).collect();
            Self::new(entries?, "re:")
        };
        Ok(json.parse(key, "a list of module names or `re:` patterns", names)?.unwrap_or_default())
    }

    /// `None` if a pattern, which is an entry that starts with `marker`, is not valid.
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a str>, marker: &str) -> Option<Self> {
        let mut names = Self::default();
        for entry in entries {
            match entry.strip_prefix(marker) {
                Some(pattern) => names.patterns.push(Regex::new(&format!("^(?:{pattern})")).ok()?),
                None => names.plain.push(entry.into()),
            }
        }
        Some(names)
    }

    /// Whether the list has the module's path, or a tail of it such as `mlp.gate`.
    pub fn has(&self, path: &str) -> bool {
        let is_tail =
            |name: &String| path.strip_suffix(name.as_str()).is_some_and(|head| head.is_empty() || head.ends_with('.'));
        self.plain.iter().any(is_tail) || self.patterns.iter().any(|pattern| pattern.is_match(path).unwrap_or(false))
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.plain == other.plain
            && self.patterns.iter().map(Regex::as_str).eq(other.patterns.iter().map(Regex::as_str))
    }
}
