//! A [`Format`] as a grammar in llguidance's dialect of Lark.

use llguidance::api::TopLevelGrammar;
use llguidance::{JsonCompileOptions, regex_to_lark};
use serde_json::{Value, json};

use super::{rewrite, size};
use crate::engine::request::Format;

/// Between two JSON tokens: a space, or a newline and its indentation. Without a bound, a weak model never leaves it.
const WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,40}";
const MAX_PATTERN_BYTES: usize = 256 << 10;

type Result<T> = std::result::Result<T, String>;

/// Fails with what is wrong with the format, and the fix.
pub(super) fn of(format: &Format) -> Result<TopLevelGrammar> {
    Ok(match format {
        Format::Json(schema) => TopLevelGrammar::from_json_schema(compilable(schema)?),
        other => TopLevelGrammar::from_lark(rule("start", other)?),
    })
}

/// The rule of this name, and those that it needs.
fn rule(name: &str, format: &Format) -> Result<String> {
    let body = match format {
        Format::Json(schema) => format!("%json {}", compilable(schema)?),
        Format::Regex(pattern) => {
            size::check_pattern(pattern)?;
            bounded(format!("/{}/", regex_to_lark(pattern, "")))?
        }
        Format::Choice(texts) => bounded(texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | "))?,
        Format::CallsOr { openings, strict, answer } => {
            let opening = literal(openings[0]);
            // A loose call that starts with no tag is only read as one if the closing tag follows.
            let tags =
                openings[1..].iter().chain(strict.iter().map(|(_, closing)| closing)).filter(|it| it.starts_with('<'));
            let barred: String = tags.map(|tag| format!(" & ~(TEXT {} TEXT)", literal(tag))).collect();
            let choice = match answer {
                Some(answer) => format!("GAP? {opening} calls | answer\n{}", rule("answer", answer)?),
                None => format!("PROSE | head calls\nhead[lazy]: PROSE {opening}\nPROSE: TEXT{barred}"),
            };
            let calls = match strict {
                Some((schema, closing)) => format!(
                    "call (GAP? {opening} call)* GAP?\ncall: GAP? value GAP? {}\nvalue: %json {}",
                    literal(closing),
                    compilable(schema)?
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

fn compilable(schema: &Value) -> Result<Value> {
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
    Ok(rewritten)
}
