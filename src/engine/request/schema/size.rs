//! Bounds a schema before it is compiled. llguidance limits its own work, but not the copies that it makes of what
//! references point to, which can double with every line of a schema.

use std::collections::HashMap;
use std::ptr;

use serde_json::Value;

const MAX_BYTES: usize = 256 << 10;
/// These two count each reference as its target.
const MAX_VALUES: usize = 250_000;
const MAX_DEPTH: usize = 128;

type Result<T> = std::result::Result<T, String>;

pub(super) fn check(schema: &Value) -> Result<()> {
    let mut walk = Walk { root: schema, targets: HashMap::new(), has_inner_id: false };
    walk.count(schema, 0)?;
    if walk.has_inner_id && !walk.targets.is_empty() {
        return Err("an $id below its top changes what a $ref means; leave it out".into());
    }
    match schema.to_string().len() {
        bytes if bytes > MAX_BYTES => Err(format!("it has {bytes} bytes, over the limit of {MAX_BYTES}; shorten it")),
        _ => Ok(()),
    }
}

struct Walk<'a> {
    root: &'a Value,
    /// How many values each reference stands for. One that is still being counted is recursive, and is not copied.
    targets: HashMap<&'a str, usize>,
    has_inner_id: bool,
}

impl<'a> Walk<'a> {
    fn count(&mut self, value: &'a Value, depth: usize) -> Result<usize> {
        if depth > MAX_DEPTH {
            return Err(format!("with its references followed it is more than {MAX_DEPTH} levels deep; flatten it"));
        }
        let is_root = ptr::eq(value, self.root);
        // A long string costs as much to copy as many short ones.
        let mut count = 1 + value.as_str().map_or(0, |text| text.len() / 256);
        for item in value.as_array().into_iter().flatten() {
            count = add(count, self.count(item, depth + 1)?)?;
        }
        for (key, field) in value.as_object().into_iter().flatten() {
            self.has_inner_id |= !is_root && field.is_string() && key == "$id";
            let more = match (key.as_str(), field) {
                ("$defs" | "definitions", _) if is_root => 0,
                ("$ref", Value::String(reference)) => self.follow(reference, depth + 1)?,
                _ => self.count(field, depth + 1)?,
            };
            count = add(count, more + key.len() / 256)?;
        }
        Ok(count)
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Result<usize> {
        if let Some(&count) = self.targets.get(reference) {
            return Ok(count);
        }
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(&percent_decode(pointer)?));
        let target = target.ok_or_else(|| {
            format!(
                "the $ref \"{reference:.200}\" is not a path within it, and nothing is fetched; put the target \
                 under $defs, and refer to it as \"#/$defs/NAME\""
            )
        })?;
        self.targets.insert(reference, 1);
        let count = self.count(target, depth)?;
        self.targets.insert(reference, count);
        Ok(count)
    }
}

fn add(count: usize, more: usize) -> Result<usize> {
    let sum = Some(count + more).filter(|&sum| sum <= MAX_VALUES);
    sum.ok_or_else(|| format!("with its references followed it has more than {MAX_VALUES} values; simplify it"))
}

fn percent_decode(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}
