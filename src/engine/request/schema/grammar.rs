//! A [`Format`] as a grammar in llguidance's dialect of Lark.

use llguidance::{JsonCompileOptions, regex_to_lark};
use serde_json::{Value, json};

use super::{rewrite, size};
use crate::engine::request::Format;

/// Between two JSON tokens: a space, or a newline and its indentation. Without a bound, a weak model never leaves it.
const WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,40}";
const MAX_PATTERN_BYTES: usize = 256 << 10;

type Result<T> = std::result::Result<T, String>;

/// Fails with what is wrong with the format, and the fix.
pub(super) fn of(format: &Format) -> Result<String> {
    rule("start", format)
}

/// The rule of this name, and those that it needs.
fn rule(name: &str, format: &Format) -> Result<String> {
    let body = match format {
        Format::Json(schema) => json_value(schema)?,
        Format::Regex(pattern) => bounded(format!("/{}/", regex_to_lark(pattern, "")))?,
        Format::Choice(texts) => bounded(texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | "))?,
        Format::CallsOr { opening, strict, answer } => {
            let opening = literal(opening);
            let choice = match answer {
                Some(answer) => format!("GAP? {opening} calls | answer\n{}", rule("answer", answer)?),
                None => format!("TEXT | head calls\nhead[lazy]: TEXT {opening}"),
            };
            let calls = match strict {
                Some((schema, closing)) => format!(
                    "call (GAP? {opening} call)* GAP?\ncall: GAP? value GAP? {}\nvalue: {}",
                    literal(closing),
                    json_value(schema)?
                ),
                None => "TEXT".into(),
            };
            format!("{choice}\ncalls: {calls}\nGAP: /\\n{{1,2}}/\nTEXT: /(?s:.*)/")
        }
    };
    Ok(format!("{name}: {body}\n"))
}

fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that they take no raw DEL.
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

fn bounded(pattern: String) -> Result<String> {
    match pattern.len() {
        0..=MAX_PATTERN_BYTES => Ok(pattern),
        bytes => Err(format!("it has {bytes} bytes, over the limit of {MAX_PATTERN_BYTES}; shorten it")),
    }
}

fn json_value(schema: &Value) -> Result<String> {
    size::check(schema)?;
    let mut fields = match schema {
        Value::Object(fields) => fields.clone(),
        Value::Bool(true) => Default::default(),
        _ => return Err(format!("it must be an object, such as {}", json!({"type": "object"}))),
    };
    // Under an older draft, newer keywords would be skipped in silence.
    fields.shift_remove("$schema");
    let mut rewritten = Value::Object(fields);
    rewrite::for_compiler(&mut rewritten, schema);
    // This replaces any options in the schema itself, which could turn enforcement off.
    JsonCompileOptions { whitespace_pattern: Some(WHITESPACE.into()), ..Default::default() }.apply_to(&mut rewritten);
    Ok(format!("%json {rewritten}"))
}
