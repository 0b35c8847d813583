//! The methods of Python's strings and lists that minijinja lacks or gives another meaning.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{State, Value};
use minijinja_contrib::pycompat::unknown_method_callback as builtin;

use super::arguments::{bind, integer, optional_string, string, width};
use super::print::{escaped, like};
use super::strings::{self, Align};
use super::{Result, invalid, spend};

pub(super) fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value> {
    match (value.kind(), method) {
        (ValueKind::String, _) if value.is_safe() => of_safe_string(state, value, method, args),
        (ValueKind::String, _) => of_string(state, value, method, args),
        (ValueKind::Seq | ValueKind::Iterable, "index") => {
            let [wanted] = bind(args, ["value"])?;
            let position = value.try_iter()?.position(|item| item == wanted);
            position.map(Value::from).ok_or_else(|| invalid("`index` was given a value that is not in the list"))
        }
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        _ => builtin(state, value, method, args),
    }
}

/// The result is safe too, so whatever the method puts into it is escaped.
fn of_safe_string(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value> {
    let escape =
        |item: &Value| Ok(if item.as_str().is_some() { escaped(item)?.into_owned().into() } else { item.clone() });
    let args: Vec<Value> = match (method, args) {
        ("join", [items]) => vec![items.try_iter()?.map(|item| escape(&item)).collect::<Result<Value>>()?],
        ("replace", [old, others @ ..]) => {
            [Ok(old.clone())].into_iter().chain(others.iter().map(escape)).collect::<Result<_>>()?
        }
        ("format", _) => args.iter().map(escape).collect::<Result<_>>()?,
        _ => args.to_vec(),
    };
    let result = of_string(state, value, method, &args)?;
    Ok(result.as_str().map_or_else(|| result.clone(), |text| like(value, text)))
}

fn of_string(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value> {
    let text = string(value)?;
    let list = |pieces: Vec<&str>| pieces.into_iter().map(|piece| like(value, piece)).collect();
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [symbols] = bind(args, ["chars"])?;
            let is_stripped = strings::stripped(optional_string(&symbols)?);
            let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
            Value::from(if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) })
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(args, ["sep", "maxsplit"])?;
            let limit = usize::try_from(integer(&most, -1)?).map_or(usize::MAX, |cuts| cuts + 1);
            list(strings::split(text, optional_string(&separator)?, limit, method == "rsplit"))
        }
        "splitlines" => list(strings::lines(text, bind(args, ["keepends"])?[0].is_true())),
        "partition" | "rpartition" => {
            let [separator] = bind(args, ["sep"])?;
            let separator = string(&separator)?;
            let around = |(before, after)| [before, separator, after];
            let pieces = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Tuple::from(pieces.map(|piece| like(value, piece))).into()
        }
        "removeprefix" => text.strip_prefix(string(&bind(args, ["prefix"])?[0])?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(string(&bind(args, ["suffix"])?[0])?).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" => match find(text, args, method.starts_with('r'))? {
            Some(position) => position.into(),
            None if method.ends_with("find") => (-1).into(),
            None => return Err(invalid(format!("`{method}` did not find its substring"))),
        },
        "title" => strings::title(text).into(),
        "ljust" | "center" | "rjust" | "zfill" => {
            let [columns, fill] = bind(args, ["width", "fillchar"])?;
            let (columns, fill) = (width(&columns, 0)?, optional_string(&fill)?.unwrap_or(" "));
            spend(state, columns, fill.len())?;
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['-', '+'])));
            Value::from(match method {
                "ljust" => strings::pad(text, columns, fill, Align::Left),
                "center" => strings::pad(text, columns, fill, Align::Centre),
                "rjust" => strings::pad(text, columns, fill, Align::Right),
                _ => sign.to_owned() + &strings::pad(digits, columns.saturating_sub(sign.len()), "0", Align::Right),
            })
        }
        _ => builtin(state, value, method, args)?,
    })
}

/// The first or last place of a substring, in characters.
fn find(text: &str, args: &[Value], from_end: bool) -> Result<Option<usize>> {
    let [wanted, start, end] = bind(args, ["sub", "start", "end"])?;
    let len = text.chars().count() as i64;
    let place = |bound, default| integer(bound, default).map(|at| (if at < 0 { at + len } else { at }).max(0) as usize);
    let (start, end) = (place(&start, 0)?, place(&end, len)?.min(len as usize));
    if start > end {
        return Ok(None);
    }
    let byte = |place| text.char_indices().nth(place).map_or(text.len(), |(at, _)| at);
    let (span, wanted) = (&text[byte(start)..byte(end)], string(&wanted)?);
    let found = if from_end { span.rfind(wanted) } else { span.find(wanted) };
    Ok(found.map(|at| start + span[..at].chars().count()))
}
