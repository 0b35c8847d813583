//! A request's JSON, taken field by field so that each error names its field and none is ignored.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

pub(crate) type Result<T> = std::result::Result<T, FieldError>;

/// What is wrong with one field. The message names the field too.
#[derive(Debug)]
#[cfg_attr(not(feature = "serve"), allow(dead_code, reason = "only the server reports more than the message"))]
pub(crate) struct FieldError {
    /// Such as `messages[0].role`.
    pub path: String,
    pub message: String,
    /// Whether the value is valid in the API, but asks for something that the engine lacks.
    pub is_unsupported: bool,
}

impl FieldError {
    pub fn invalid(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into(), is_unsupported: false }
    }

    pub fn unsupported(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { is_unsupported: true, ..Self::invalid(path, message) }
    }
}

impl From<FieldError> for Error {
    fn from(error: FieldError) -> Self {
        Self::InvalidInput(error.message)
    }
}

/// The fields that have not been read yet. A null one is an absent one.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub fn new(mut object: Map<String, Value>) -> Self {
        object.retain(|_, value| !value.is_null());
        Self(object)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.shift_remove(name).map(|value| convert(name, value)).transpose()
    }

    /// As [`take`](Self::take), for a whole number or a list of them, where `2.0` is 2.
    pub fn take_whole<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        if let Some(value) = self.0.get_mut(name) {
            drop_fraction(value);
        }
        self.take(name)
    }

    /// The fields of the object `name`, which go by their whole paths, such as `stream_options.include_usage`.
    #[cfg(feature = "serve")]
    pub fn take_object(&mut self, name: &str) -> Result<Self> {
        let object: Map<String, Value> = self.take(name)?.unwrap_or_default();
        Ok(Self::new(object.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()))
    }

    /// Those that nobody took, in the order given.
    pub fn into_rest(self) -> impl Iterator<Item = (String, Value)> {
        self.0.into_iter()
    }
}

/// Reads the value of the field `name`. An error has the path to what is wrong in it.
pub(crate) fn convert<T: DeserializeOwned>(name: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let within = error.path().to_string();
        let within = within.trim_start_matches(['.', '?']);
        let dot = if within.is_empty() || within.starts_with('[') { "" } else { "." };
        let path = format!("{name}{dot}{within}");
        FieldError::invalid(&path, format!("`{path}`: {}", error.inner()))
    })
}

/// pandas writes 2 as `2.0` in a column that has gaps. From 2^53 on, a float may no longer be the number meant.
fn drop_fraction(value: &mut Value) {
    if let Value::Array(items) = value {
        items.iter_mut().for_each(drop_fraction);
    } else if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53)) {
        *value = (whole as i64).into();
    }
}
