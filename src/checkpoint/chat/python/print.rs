//! Values as Python prints them, and Jinja2's safe strings.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr, ValueKind};

use super::{Result, invalid};
use crate::checkpoint::chat::MAX_OUTPUT_BYTES;
use crate::checkpoint::chat::depth::MAX_DEPTH;

/// The content of a turn that has none. It passes the test `none`, but prints as nothing.
#[derive(Debug)]
pub(in crate::checkpoint::chat) struct NoContent;

impl NoContent {
    pub(super) fn is_none(value: &Value) -> bool {
        value.is_none() || value.downcast_object_ref::<Self>().is_some()
    }
}

impl Object for NoContent {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        false
    }

    fn render(self: &Arc<Self>, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

/// Python's `str`.
pub(super) fn text(value: &Value) -> Result<Cow<'_, str>> {
    match value.kind() {
        ValueKind::String => Ok(value.as_str().unwrap_or_default().into()),
        ValueKind::Undefined => Ok("".into()),
        _ => representation(value).map(Cow::from),
    }
}

/// Python's `repr`.
pub(super) fn representation(value: &Value) -> Result<String> {
    let mut out = String::new();
    repr(&mut out, value, 0)?;
    Ok(out)
}

fn repr(out: &mut String, value: &Value, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH || out.len() > MAX_OUTPUT_BYTES {
        return Err(invalid("it prints a value that holds itself, or is too large or too deeply nested"));
    }
    let is_map = value.kind() == ValueKind::Map;
    let [open, close] = match value.kind() {
        ValueKind::Map => ["{", "}"],
        ValueKind::Seq if value.is_tuple() => ["(", if value.len() == Some(1) { ",)" } else { ")" }],
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        ValueKind::String if value.is_safe() => return Ok(write!(out, "Markup({})", quoted(value))?),
        ValueKind::String => return Ok(out.write_str(&quoted(value))?),
        ValueKind::Undefined => return Ok(out.write_str("Undefined")?),
        _ => return Ok(out.write_str(&float_text(value).unwrap_or_else(|| value.to_string()))?),
    };
    out.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        repr(out, &item, depth + 1)?;
        if is_map {
            out.push_str(": ");
            repr(out, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(out.write_str(close)?)
}

/// Python's `repr` of a string. minijinja's lacks only the escapes of invisible characters outside ASCII.
fn quoted(value: &Value) -> String {
    let mut out = String::new();
    for symbol in format!("{value:?}").chars() {
        // After a string's first character, Rust escapes the same ones as Python.
        let is_visible = symbol.is_ascii() || format!(" {symbol}").escape_debug().count() == 2;
        match u32::from(symbol) {
            _ if is_visible => out.push(symbol),
            code @ ..0x100 => out += &format!("\\x{code:02x}"),
            code @ ..0x10000 => out += &format!("\\u{code:04x}"),
            code => out += &format!("\\U{code:08x}"),
        }
    }
    out
}

/// Python's `repr` of a finite float: `1.0`, `1e-05`, `1e+16`. `None` for any other value.
pub(super) fn float_text(value: &Value) -> Option<String> {
    if !value.is_number() || value.is_integer() {
        return None;
    }
    let number = f64::try_from(value.clone()).ok()?;
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    Some(match exponent.parse::<i32>().ok()? {
        -4..16 => format!("{number:?}"),
        exponent => format!("{digits}e{exponent:+03}"),
    })
}

/// The text of a value for joining to a safe string: as it is if it is safe itself, else with HTML's signs escaped.
pub(super) fn escaped(value: &Value) -> Result<Cow<'_, str>> {
    let text = text(value)?;
    Ok(if value.is_safe() { text } else { escape(&text).into() })
}

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&#39;").replace('"', "&#34;")
}

/// A string that is safe if `model` is.
pub(super) fn like(model: &Value, text: impl Into<String>) -> Value {
    if model.is_safe() { Value::from_safe_string(text.into()) } else { Value::from(text.into()) }
}
