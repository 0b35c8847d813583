//! Jinja2's filters for web pages.

use minijinja::{State, Value};

use super::arguments::{bind, given, string};
use super::print::{escaped, text};
use super::strings::{is_space, split};
use super::{Result, invalid};

pub(super) fn striptags(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [] = bind(args, [])?;
    let text = text(value)?;
    let (mut rest, mut bare) = (&*text, String::new());
    while let Some((before, tag)) = rest.split_once('<') {
        let closed = tag.strip_prefix("!--").map_or_else(|| tag.split_once('>'), |comment| comment.split_once("-->"));
        let Some((_, after)) = closed else { break };
        bare += before;
        rest = after;
    }
    bare += rest;
    Ok(unescape(&split(&bare, None, usize::MAX, false).join(" ")).into())
}

/// Resolves the entities that end in a semicolon.
fn unescape(text: &str) -> String {
    let mut pieces = text.split('&');
    let mut out = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let is_name = |name: &str| name.chars().all(|symbol| symbol.is_ascii_alphanumeric() || symbol == '#');
        match piece.split_once(';').filter(|(name, _)| is_name(name)) {
            Some(("nbsp" | "#160", after)) => out.extend(["\u{a0}", after]),
            // minijinja has the table of entities, but drops the text after a lone `<`, and white space at the ends.
            Some((name, after)) => match minijinja_contrib::filters::striptags(format!("&{name};")).as_str() {
                "" => out.extend([" ", after]),
                resolved => out.extend([resolved, after]),
            },
            None => out.extend(["&", piece]),
        }
    }
    out
}

pub(super) fn xmlattr(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [autospace] = bind(args, ["autospace"])?;
    let mut out = String::new();
    for key in value.try_iter()? {
        let item = value.get_item(&key)?;
        let Some(item) = given(&item) else { continue };
        if string(&key)?.contains(|symbol| is_space(symbol) || "/>=".contains(symbol)) {
            return Err(invalid("xmlattr was given a name with white space, `/`, `>` or `=` in it"));
        }
        let is_spaced = !out.is_empty() || autospace.is_undefined() || autospace.is_true();
        out += &format!("{}{}=\"{}\"", if is_spaced { " " } else { "" }, escaped(&key)?, escaped(item)?);
    }
    Ok(out.into())
}

pub(super) fn filesizeformat(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let is_binary = bind(args, ["binary"])?[0].is_true();
    let bytes: f64 = text(value)?.trim().parse().map_err(|_| invalid("filesizeformat needs a number"))?;
    // Below the first prefix, minijinja keeps a fraction.
    if bytes != 1.0 && bytes < if is_binary { 1024.0 } else { 1000.0 } {
        return Ok(format!("{} Bytes", bytes as i64).into());
    }
    Ok(minijinja_contrib::filters::filesizeformat(bytes, Some(is_binary)).into())
}
