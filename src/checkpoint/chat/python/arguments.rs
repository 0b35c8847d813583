//! Arguments as Python takes them: each by position or by name.

use minijinja::Value;
use minijinja::value::Kwargs;

use super::{Result, invalid};

/// The value of each parameter in `names`, which is undefined if it was not given.
pub(super) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Value; N]> {
    let (positional, named) = match args.split_last() {
        Some((last, others)) if last.is_kwargs() => (others, Some(Kwargs::try_from(last.clone())?)),
        _ => (args, None),
    };
    if positional.len() > N {
        return Err(invalid(format!("{} arguments were given, but at most {N} are taken", positional.len())));
    }
    let mut values = std::array::from_fn(|index| positional.get(index).cloned().unwrap_or_default());
    if let Some(named) = named {
        for (value, name) in values.iter_mut().zip(names).skip(positional.len()).filter(|(_, name)| named.has(name)) {
            *value = named.get(name)?;
        }
        named.assert_all_used()?;
    }
    Ok(values)
}

/// `None` for an argument that is absent or none.
pub(super) fn given(value: &Value) -> Option<&Value> {
    (!value.is_undefined() && !value.is_none()).then_some(value)
}

pub(super) fn integer(value: &Value, default: i64) -> Result<i64> {
    given(value).map_or(Ok(default), |value| i64::try_from(value.clone()))
}

/// A width, which counts as zero if it is negative.
pub(super) fn width(value: &Value, default: i64) -> Result<usize> {
    Ok(integer(value, default)?.max(0) as usize)
}

pub(super) fn string(value: &Value) -> Result<&str> {
    value.as_str().ok_or_else(|| invalid(format!("a string is needed, not {}", value.kind())))
}

pub(super) fn optional_string(value: &Value) -> Result<Option<&str>> {
    given(value).map(string).transpose()
}
