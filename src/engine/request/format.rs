//! What an output can be held to.

use serde_json::Value;

#[derive(Debug)]
#[cfg_attr(not(feature = "serve"), allow(dead_code, reason = "only the server asks for more than a schema"))]
pub(crate) enum Format {
    /// A value that fits this schema.
    Json(Value),
    /// A text that this matches whole.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// Tool calls or an answer, as the model chooses.
    CallsOr {
        /// The tag that opens a call, and then the looser starts that a parser takes too. No call can come by those.
        openings: &'static [&'static str],
        /// The schema of each call and the tag that closes it. Without them, any text may follow the opening tag.
        strict: Option<(Value, &'static str)>,
        /// `None` for any text, which calls may then follow.
        answer: Option<std::sync::Arc<Self>>,
    },
}

#[cfg(feature = "serve")]
impl Format {
    /// Its length as text.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(schema) => schema.to_string().len(),
            Self::Regex(pattern) => pattern.len(),
            Self::Choice(texts) => texts.iter().map(String::len).sum(),
            Self::CallsOr { strict, answer, .. } => {
                strict.as_ref().map_or(0, |(schema, _)| schema.to_string().len())
                    + answer.as_deref().map_or(0, Self::bytes)
            }
        }
    }
}
