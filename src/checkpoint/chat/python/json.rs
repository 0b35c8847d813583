//! transformers' `tojson`, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::arguments::{bind, given, width};
use super::print::{NoContent, float_text, text};
use super::{Result, invalid};
use crate::checkpoint::chat::MAX_OUTPUT_BYTES;
use crate::checkpoint::chat::depth::MAX_DEPTH;

const MAX_INDENT: usize = 64;

pub(super) fn tojson(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(args, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match given(&indent).map(Value::as_str) {
        Some(Some(text)) => Some(text.to_owned()),
        Some(None) => Some(" ".repeat(width(&indent, 0)?.min(MAX_INDENT + 1))),
        None => None,
    };
    if indent.as_ref().is_some_and(|indent| indent.len() > MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    let (comma, colon) = match given(&separators) {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    let mut writer = JsonWriter { out: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.out.into())
}

struct JsonWriter {
    out: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH || self.out.len() > MAX_OUTPUT_BYTES {
            return Err(invalid("the value is too large or too deeply nested for tojson"));
        }
        match value.kind() {
            _ if NoContent::is_none(value) => self.out.push_str("null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number => self.out.push_str(&float_text(value).unwrap_or_else(|| value.to_string())),
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.list(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    match key.as_str() {
                        Some(key) => writer.string(key)?,
                        None => writer.string(&text(&key)?.to_lowercase().replace("none", "null"))?,
                    }
                    writer.out.push_str(&writer.colon);
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            other => return Err(invalid(format!("tojson cannot write a value that is {other}"))),
        }
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<()>,
    ) -> Result<()> {
        self.out.push(open);
        let mut empty = true;
        for item in items {
            if !empty {
                self.out.push_str(&self.comma);
            }
            empty = false;
            self.new_line(depth + 1);
            write_item(self, item)?;
        }
        if !empty {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<()> {
        for symbol in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && symbol > '~' {
                symbol.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self.out, "\\u{unit:04x}"))?;
            } else {
                self.out.push(symbol);
            }
        }
        Ok(())
    }
}
