//! The filters that minijinja lacks, or gives other arguments or results than Jinja2.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, State, Value, filters as builtin};

use super::arguments::{bind, given, optional_string};
use super::print::{escape, escaped, like, text};
use super::{Result, html, invalid, json, layout, pretty, spend, strings};

type Filter = fn(&mut State, &Value, &[Value]) -> Result<Value>;

const FILTERS: &[(&str, Filter)] = &[
    ("batch", |state, value, args| {
        by_position(state, Value::from_function(builtin::batch), value, bind(args, ["linecount", "fill_with"])?)
    }),
    ("center", layout::center),
    ("d", default),
    ("default", default),
    ("dictsort", |state, value, args| {
        by_name(state, Value::from_function(builtin::dictsort), value, args, ["case_sensitive", "by", "reverse"])
    }),
    ("filesizeformat", html::filesizeformat),
    ("float", float),
    ("indent", layout::indent),
    ("int", int),
    ("join", join),
    ("max", |state, value, args| by_name(state, Value::from_function(builtin::max), value, args, COMPARISON)),
    ("min", |state, value, args| by_name(state, Value::from_function(builtin::min), value, args, COMPARISON)),
    ("pprint", pretty::pprint),
    ("slice", |state, value, args| {
        by_position(state, Value::from_function(builtin::slice), value, bind(args, ["slices", "fill_with"])?)
    }),
    ("sort", |state, value, args| {
        by_name(state, Value::from_function(builtin::sort), value, args, ["reverse", "case_sensitive", "attribute"])
    }),
    ("striptags", html::striptags),
    ("tojson", json::tojson),
    ("trim", trim),
    ("truncate", layout::truncate),
    ("unique", |state, value, args| by_name(state, Value::from_function(builtin::unique), value, args, COMPARISON)),
    ("wordwrap", layout::wordwrap),
    ("xmlattr", html::xmlattr),
];
const COMPARISON: [&str; 2] = ["case_sensitive", "attribute"];

pub(super) fn add_to(env: &mut Environment<'static>) {
    for &(name, filter) in FILTERS {
        env.add_filter(name, move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| {
            filter(state, &value, &args.into_values())
        });
    }
    for name in ["e", "escape"] {
        env.add_filter(name, |value: &Value| escaped(value).map(|text| Value::from_safe_string(text.into())));
    }
    env.add_filter("forceescape", |value: &Value| text(value).map(|text| Value::from_safe_string(escape(&text))));
    env.add_filter("safe", |value: &Value| text(value).map(|text| Value::from_safe_string(text.into())));
    env.add_filter("string", |value: &Value| text(value).map(|text| like(value, text)));
    env.add_filter("wordcount", |value: &Value| {
        text(value).map(|text| text.split(|symbol| !strings::is_word(symbol)).filter(|word| !word.is_empty()).count())
    });
    env.add_filter("urlencode", urlencode);
}

/// Calls a filter of minijinja's that takes these arguments only by name.
fn by_name<const N: usize>(
    state: &mut State,
    filter: Value,
    value: &Value,
    args: &[Value],
    names: [&str; N],
) -> Result<Value> {
    let named = names.into_iter().zip(bind(args, names)?).filter(|(_, argument)| given(argument).is_some());
    // An attribute may be an index.
    let named =
        named.map(|(name, argument)| (name, if name == "attribute" { argument.to_string().into() } else { argument }));
    filter.call(state, &[value.clone(), Kwargs::from_iter(named).into()])
}

fn by_position(state: &mut State, filter: Value, value: &Value, [first, second]: [Value; 2]) -> Result<Value> {
    filter.call(state, &[value.clone(), first, second])
}

fn default(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [other, if_false] = bind(args, ["default_value", "boolean"])?;
    Ok(match value.is_undefined() || if_false.is_true() && !value.is_true() {
        true if other.is_undefined() => "".into(),
        true => other,
        false => value.clone(),
    })
}

fn trim(_: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [symbols] = bind(args, ["chars"])?;
    Ok(like(value, text(value)?.trim_matches(strings::stripped(optional_string(&symbols)?))))
}

fn join(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [joint, attribute] = bind(args, ["d", "attribute"])?;
    let (joint, path, mut out) = (text(&joint)?, given(&attribute).map(Value::to_string), String::new());
    for (index, mut item) in value.try_iter()?.enumerate() {
        for key in path.iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&key.parse::<usize>().map_or_else(|_| key.into(), Value::from))?;
        }
        let item = text(&item)?;
        spend(state, 1, 64 + joint.len() + item.len())?;
        out.extend([if index > 0 { &*joint } else { "" }, &*item]);
    }
    Ok(out.into())
}

/// Python reads a number with white space around it and underscores inside.
fn as_numeral(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim_matches(strings::is_space).replace('_', "").into())
}

fn int(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [default, base] = bind(args, ["default", "base"])?;
    let base = given(&base).map(|base| u32::try_from(base.clone())).transpose()?;
    let number = builtin::int(state, &as_numeral(value), None, base, Kwargs::from_iter::<[(&str, Value); 0]>([]));
    Ok(number.ok().filter(|_| !value.is_none()).unwrap_or(if default.is_undefined() { 0.into() } else { default }))
}

fn float(state: &mut State, value: &Value, args: &[Value]) -> Result<Value> {
    let [default] = bind(args, ["default"])?;
    let number = builtin::float(state, &as_numeral(value), None, Kwargs::from_iter::<[(&str, Value); 0]>([]));
    Ok(number.ok().filter(|_| !value.is_none()).unwrap_or(if default.is_undefined() { 0.0.into() } else { default }))
}

fn urlencode(value: &Value) -> Result<String> {
    if matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Iterable) {
        return Err(invalid("urlencode takes only text here"));
    }
    let mut out = String::new();
    for byte in text(value)?.bytes() {
        match byte.is_ascii_alphanumeric() || b"_.-~/".contains(&byte) {
            true => out.push(byte.into()),
            false => write!(out, "%{byte:02X}")?,
        }
    }
    Ok(out)
}
