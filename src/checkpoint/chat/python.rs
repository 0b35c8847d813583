//! A Jinja environment that behaves as transformers' does in Python, to the byte: models are trained on its output.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::MAX_OUTPUT_BYTES;
use super::depth::{MAX_DEPTH, is_too_deep};

const TOO_DEEP: &str = "it prints a value that holds itself or is too deeply nested";
const MAX_INDENT: usize = 64;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut env = Environment::new();
    env.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // Debug information would copy the conversation into errors.
    env.set_debug(false);
    env.set_recursion_limit(MAX_DEPTH);
    env.set_auto_escape_callback(|_| AutoEscape::None);
    env.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    env.set_formatter(|out, state, value| match float_text(value) {
        Some(text) => Ok(out.write_str(&text)?),
        None if is_too_deep(value) => Err(invalid(TOO_DEEP)),
        None => minijinja::escape_formatter(out, state, value),
    });
    env.add_filter("string", |state: &State, value: &Value| match float_text(value) {
        Some(text) => Ok(text.into()),
        None if is_too_deep(value) => Err(invalid(TOO_DEEP)),
        None => minijinja::filters::string(state, value),
    });
    env.add_filter("tojson", tojson);
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    env.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    env.add_function("strftime_now", |format: &str| {
        strftime(format, SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs()))
    });
    Ok(env)
}

/// Does to a template what Python's Jinja and transformers' extension do before compiling it.
pub(super) fn prepare(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    // A `generation` block only marks the assistant's words for training.
    for (tag, neutral) in [("generation", "if true"), ("endgeneration", "endif")] {
        for open in ["{% ", "{%- "] {
            for close in [" %}", " -%}"] {
                source = source.replace(&format!("{open}{tag}{close}"), &format!("{open}{neutral}{close}"));
            }
        }
    }
    source
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python's `repr` of a finite float: `1.0`, `1e-05`, `1e+16`. `None` for any other value.
fn float_text(value: &Value) -> Option<String> {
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

/// `json.dumps`, with the defaults that transformers gives it.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if indent.is_some_and(|indent| indent > MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let mut writer = JsonWriter { out: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.out)
}

struct JsonWriter {
    out: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.out.len() > MAX_OUTPUT_BYTES {
            return Err(invalid("the value is too large or too deeply nested for tojson"));
        }
        match value.kind() {
            ValueKind::None => self.out.push_str("null"),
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
                    writer.string(&key.to_string())?;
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
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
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
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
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

/// Formats a Unix time, in UTC, with the directives that templates use to state today's date.
fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    const MONTHS: [&str; 12] = [
        "January",
        "February",
        "March",
        "April",
        "May",
        "June",
        "July",
        "August",
        "September",
        "October",
        "November",
        "December",
    ];
    const WEEKDAYS_FROM_EPOCH: [&str; 7] =
        ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

    let days = seconds / 86_400;
    let (year, month, day) = civil_date(days);
    let (month_name, weekday) = (MONTHS[month - 1], WEEKDAYS_FROM_EPOCH[(days % 7) as usize]);
    let (mut out, mut symbols) = (String::new(), format.chars());
    while let Some(symbol) = symbols.next() {
        if symbol != '%' {
            out.push(symbol);
            continue;
        }
        match symbols.next().unwrap_or('%') {
            'Y' => write!(out, "{year}"),
            'y' => write!(out, "{:02}", year % 100),
            'm' => write!(out, "{month:02}"),
            'B' => write!(out, "{month_name}"),
            'b' => write!(out, "{month_name:.3}"),
            'd' => write!(out, "{day:02}"),
            'A' => write!(out, "{weekday}"),
            'a' => write!(out, "{weekday:.3}"),
            'H' => write!(out, "{:02}", seconds / 3600 % 24),
            'M' => write!(out, "{:02}", seconds / 60 % 60),
            'S' => write!(out, "{:02}", seconds % 60),
            '%' => write!(out, "%"),
            other => return Err(invalid(format!("strftime_now does not support %{other}"))),
        }?;
    }
    Ok(out)
}

/// The year, month and day that lie `days` after 1 January 1970.
fn civil_date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = if month == 12 { (year + 1, 1) } else { (year, month + 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn dates_match_pythons() {
        let format = "%a %A %d %b %B %m %y %Y %H:%M:%S %%";
        assert_eq!(strftime(format, 0).unwrap(), "Thu Thursday 01 Jan January 01 70 1970 00:00:00 %");
        assert_eq!(strftime(format, 1_709_251_199).unwrap(), "Thu Thursday 29 Feb February 02 24 2024 23:59:59 %");
        assert_eq!(strftime("%Y-%m-%d", 4_107_542_400).unwrap(), "2100-03-01");
        assert!(strftime("%Q", 0).unwrap_err().to_string().contains("%Q"));
    }
}
