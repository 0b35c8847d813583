//! The `pprint` filter, which lays a value out as Python's `pprint.pformat` does.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{State, Value};

use super::arguments::bind;
use super::print::representation;
use super::strings::{is_space, lines};
use super::{Result, spend};

const COLUMNS: usize = 80;

pub(super) fn pprint(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [] = bind(args, [])?;
    // This refuses a value that is too deep to sort.
    representation(value)?;
    Ok(lay_out(state, &with_sorted_keys(value)?, 0, 0)?.into())
}

fn with_sorted_keys(value: &Value) -> Result<Value> {
    let items = || value.try_iter()?.map(|item| with_sorted_keys(&item)).collect::<Result<Vec<_>>>();
    Ok(match value.kind() {
        ValueKind::Map => {
            let mut keys = items()?;
            keys.sort();
            let pairs = keys.into_iter().map(|key| with_sorted_keys(&value.get_item(&key)?).map(|item| (key, item)));
            Value::from_pairs(pairs.collect::<Result<Vec<_>>>()?)
        }
        ValueKind::Seq if value.is_tuple() => Tuple::from(items()?).into(),
        ValueKind::Seq | ValueKind::Iterable => items()?.into(),
        _ => value.clone(),
    })
}

/// A value that starts at column `indent`, and must leave `reserved` columns after its last line.
fn lay_out(state: &State, value: &Value, indent: usize, reserved: usize) -> Result<String> {
    let flat = representation(value)?;
    spend(state, 1, 64 + indent + flat.len())?;
    let [open, close] = match value.kind() {
        _ if fits(&flat, indent + reserved) => return Ok(flat),
        ValueKind::String if !value.is_safe() => {
            return wrap(state, value.as_str().unwrap_or_default(), indent, reserved);
        }
        ValueKind::Map => ["{", "}"],
        ValueKind::Seq if value.is_tuple() => ["(", if value.len() == Some(1) { ",)" } else { ")" }],
        ValueKind::Seq => ["[", "]"],
        _ => return Ok(flat),
    };
    let mut rows = Vec::new();
    for item in value.try_iter()? {
        let (label, item) = match value.kind() {
            ValueKind::Map => (representation(&item)? + ": ", value.get_item(&item)?),
            _ => (String::new(), item),
        };
        let reserved = if value.len() == Some(rows.len() + 1) { reserved + close.len() } else { 1 };
        let item = lay_out(state, &item, indent + 1 + label.chars().count(), reserved)?;
        rows.push(label + &item);
    }
    Ok([open, &rows.join(&format!(",\n{}", " ".repeat(indent + 1))), close].concat())
}

/// A string as literals on lines of their own, cut at line ends and after white space. Alone, it gets brackets.
fn wrap(state: &State, text: &str, indent: usize, reserved: usize) -> Result<String> {
    let is_alone = indent == 0;
    let (indent, reserved) = if is_alone { (1, 1) } else { (indent, reserved) };
    let quote = |piece: &str| representation(&piece.into());
    let (mut rows, mut left) = (Vec::new(), text.len());
    for mut line in lines(text, true) {
        let mut row = String::new();
        while !line.is_empty() {
            let after = line.trim_start_matches(|symbol| !is_space(symbol)).trim_start_matches(is_space);
            let word = &line[..line.len() - after.len()];
            (line, left) = (after, left - word.len());
            let taken = indent + if left == 0 { reserved } else { 0 };
            if !row.is_empty() && !fits(&quote(&[&row, word].concat())?, taken) {
                rows.push(quote(&std::mem::take(&mut row))?);
            }
            row += word;
        }
        rows.push(quote(&row)?);
    }
    if rows.len() < 2 {
        return quote(text);
    }
    spend(state, rows.len(), indent)?;
    let rows = rows.join(&format!("\n{}", " ".repeat(indent)));
    Ok(if is_alone { format!("({rows})") } else { rows })
}

fn fits(text: &str, taken: usize) -> bool {
    text.chars().count() + taken <= COLUMNS
}
