//! A Jinja environment that behaves as transformers' does in Python, to the byte: models are trained on its output.
//!
//! minijinja is close to Jinja2. These modules replace the parts that differ.

mod arguments;
mod date;
mod filters;
mod html;
mod json;
mod layout;
mod methods;
mod objects;
mod operators;
mod pretty;
mod print;
mod strings;

use std::time::{SystemTime, UNIX_EPOCH};

use fancy_regex::{Captures, Regex};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

pub(super) use self::print::NoContent;
use super::depth::MAX_DEPTH;

type Result<T> = std::result::Result<T, Error>;

pub(super) fn environment() -> Result<Environment<'static>> {
    let mut env = Environment::new();
    env.set_syntax(syntax()?);
    // Debug information would copy the conversation into errors.
    env.set_debug(false);
    env.set_recursion_limit(MAX_DEPTH);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_unknown_method_callback(methods::call);
    env.set_formatter(|out, _, value| Ok(out.write_str(&print::text(value)?)?));
    filters::add_to(&mut env);
    objects::add_to(&mut env);
    operators::add_to(&mut env);
    env.add_test("none", NoContent::is_none);
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    env.add_function("joiner", minijinja_contrib::globals::joiner);
    env.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    env.add_function("strftime_now", |format: &str| {
        date::strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    });
    Ok(env)
}

fn syntax() -> Result<SyntaxConfig> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// The source to compile in [`environment`] for a template that was written for transformers. Its lines stay put.
pub(super) fn prepare(source: &str) -> Result<String> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // A `generation` block only marks the assistant's words for training.
    let marker = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
    let neutral = |tag: &Captures| format!("{}{}{}", &tag[1], tag.get(2).map_or("if true", |_| "endif"), &tag[3]);
    operators::rewrite(&marker.replace_all(&source, neutral))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Pays for making `count` pieces of `bytes` each, before they are allocated.
fn spend(state: &State, count: usize, bytes: usize) -> Result<()> {
    state.consume_fuel((count.saturating_mul(bytes) / 64) as u64)
}
