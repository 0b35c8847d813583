//! Reading a JSON object key by key, with errors that name the file, the key and its value.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{Error, Result, files};

const MAX_QUOTED_CHARS: usize = 120;

/// A JSON object and where it came from. A key whose value is null counts as absent.
pub(super) struct Object {
    path: PathBuf,
    /// The keys that lead here from the top of the file, each followed by a dot.
    prefix: String,
    map: Map<String, Value>,
    /// The keys that have been looked up, so that none is passed over in silence.
    read: RefCell<BTreeSet<String>>,
}

impl Object {
    fn new(path: &Path, map: Map<String, Value>) -> Self {
        Self { path: path.into(), prefix: String::new(), map, read: RefCell::default() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let fix = "correct it, or download it again";
        match serde_json::from_str(&files::read_text(path)?) {
            Ok(Value::Object(map)) => Ok(Self::new(path, map)),
            Ok(other) => Err(Error::bad_file(path, format!("holds {}, not a JSON object", quote(&other)), fix)),
            Err(cause) => Err(Error::bad_file(path, format!("is not valid JSON ({cause})"), fix)),
        }
    }

    /// An object that a user gave with `flag`, which errors name in place of a file.
    pub fn from_flag(flag: &str, value: &Value) -> Result<Self> {
        let path = Path::new(flag);
        let not_an_object = || Error::bad_file(path, format!("is {}", quote(value)), "give a JSON object");
        Ok(Self::new(path, value.as_object().ok_or_else(not_an_object)?.clone()))
    }

    /// An object that no file holds.
    pub fn built_in(entries: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        let map = entries.into_iter().map(|(key, value)| (key.into(), value)).collect();
        Self::new(Path::new(""), map)
    }

    /// An absent file reads as an empty object.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if files::is_present(path) {
            return Self::read(path);
        }
        Ok(Self::new(path, Map::new()))
    }

    pub fn into_map(self) -> Map<String, Value> {
        self.map
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        let value = self.map.get(key).filter(|value| !value.is_null())?;
        self.read.borrow_mut().insert(key.into());
        Some(value)
    }

    /// Whether the key is something other than false, zero or empty.
    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(is_set)
    }

    /// Warns of the keys that are set and have not been looked up, unless they are `inert` or record how the file was
    /// made. An id is set even if it is zero.
    pub fn warn_of_unread(&self, inert: &[&str]) {
        let read = self.read.borrow();
        let is_record = |key: &str| key.starts_with('_') || key.ends_with("_version");
        let unread = self.entries().filter(|&(key, value)| {
            (is_set(value) || key.ends_with("_id")) && !read.contains(key) && !inert.contains(&key) && !is_record(key)
        });
        let names: Vec<_> = unread.map(|(key, _)| format!("`{}`", key.escape_debug())).collect();
        if !names.is_empty() {
            tracing::warn!("{} has settings that are not applied: {}", self.path.display(), names.join(", "));
        }
    }

    /// Whether the key is written out as null, which for a few keys means something other than leaving it out.
    pub fn is_null(&self, key: &str) -> bool {
        self.map.get(key).is_some_and(Value::is_null)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.map.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.as_str(), value))
    }

    /// The spelling of a key that this object uses: `preferred` if it is there.
    pub fn spelling<'k>(&self, preferred: &'k str, other: &'k str) -> &'k str {
        if let (None, Some(_)) = (self.get(preferred), self.get(other)) { other } else { preferred }
    }

    /// The value of `key` as `convert` reads it. If that refuses it, the error says that it must be `expected`.
    pub fn parse<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.bad_value(key, expected))).transpose()
    }

    /// The object under `key`, which is empty if the key is absent.
    pub fn object(&self, key: &str) -> Result<Self> {
        let map = self.parse(key, "an object", Value::as_object)?.cloned().unwrap_or_default();
        Ok(Self { prefix: format!("{}{key}.", self.prefix), ..Self::new(&self.path, map) })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.parse(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.parse(key, "a string", Value::as_str)
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(key, &expected, |value| as_count(value).filter(|count| range.contains(count)))
    }

    pub fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let expected = format!("a number from {:?} to {:?}", range.start(), range.end());
        self.parse(key, &expected, |value| value.as_f64().filter(|number| range.contains(number)))
    }

    pub fn bad_value(&self, key: &str, expected: impl Into<String>) -> Error {
        Error::BadValue {
            path: self.path.clone(),
            key: format!("{}{key}", self.prefix),
            value: self.get(key).map_or_else(|| "absent".into(), quote),
            expected: expected.into(),
        }
    }

    pub fn unsupported(&self, key: &str, fix: impl Into<String>) -> Error {
        let value = self.get(key).map_or_else(|| "null".into(), quote);
        Error::unsupported(&self.path, format!("`{}{}` = {value}", self.prefix, key.escape_debug()), fix)
    }
}

/// A whole number, also when a tool has written it as `4096.0`.
pub(super) fn as_count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Bool(set) => *set,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        other => as_count(other) != Some(0),
    }
}

fn quote(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
