//! Bounds a schema before it is compiled, which cannot be interrupted. llguidance limits some of its work. It does not
//! limit the copies that it makes of what references point to or of what stands beside alternatives, which can double
//! with every line of a schema, nor its comparisons of each pattern, alternative or property with every other.

use std::collections::HashMap;
use std::ptr;

use serde_json::Value;

const MAX_BYTES: usize = 256 << 10;
/// These two count each reference as its target.
const MAX_VALUES: usize = 250_000;
const MAX_DEPTH: usize = 128;

// Other work, counted as the values that take as long to compile.
const VALUES_PER_PATTERN: usize = 100;
const VALUES_PER_PAIR_OF_PATTERNS: usize = 100;
const VALUES_PER_CLASS: usize = 50;
const VALUES_PER_FOLDED_CLASS: usize = 500;
const PLAIN_PAIRS_PER_VALUE: usize = 64;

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

/// For a regular expression that stands alone.
pub(super) fn check_pattern(pattern: &str) -> Result<()> {
    match classes(pattern) {
        0..=MAX_VALUES => Ok(()),
        _ => Err(r"it has too many character classes; repeat one with a count, as in \w{9}".into()),
    }
}

/// The work of a pattern's classes. Each such as `\w` is a table of hundreds of ranges, and where case is ignored, every
/// character in a class or range is looked up.
fn classes(pattern: &str) -> usize {
    let named =
        pattern.split('\\').skip(1).filter(|rest| rest.starts_with(|name: char| "pPwWdDsS".contains(name))).count();
    let sets_i = |rest: &str| rest.chars().take_while(|&flag| "imsxuUR".contains(flag)).any(|flag| flag == 'i');
    if pattern.split('?').skip(1).any(sets_i) {
        (named + pattern.matches('-').count()) * VALUES_PER_FOLDED_CLASS
    } else {
        named * VALUES_PER_CLASS
    }
}

#[derive(Clone, Copy)]
struct Size {
    values: usize,
    /// How many alternatives it has, once those within alternatives are multiplied out.
    alternatives: usize,
    /// The most `patternProperties` that one of them has.
    patterns: usize,
}

impl Size {
    const ONE: Self = Self { values: 1, alternatives: 1, patterns: 0 };
    const NONE: Self = Self { values: 0, alternatives: 0, patterns: 0 };

    fn or(self, other: Self) -> Result<Self> {
        let (alternatives, patterns) = (self.alternatives + other.alternatives, self.patterns.max(other.patterns));
        Ok(Self { values: add(self.values, other.values)?, alternatives, patterns })
    }

    /// Each alternative of one is joined with a copy of each of the other, and then its patterns are compared anew.
    fn and(self, other: Self) -> Result<Self> {
        let (ours, theirs) = (self.alternatives.max(1), other.alternatives.max(1));
        let (alternatives, patterns) = (ours * theirs, self.patterns + other.patterns);
        let copies = add(self.values * theirs, other.values * ours)?;
        Ok(Self { values: add(copies, alternatives.saturating_mul(comparing(patterns)))?, alternatives, patterns })
    }
}

fn comparing(patterns: usize) -> usize {
    patterns * patterns.saturating_sub(1) / 2 * VALUES_PER_PAIR_OF_PATTERNS
}

struct Walk<'a> {
    root: &'a Value,
    /// What each reference stands for. One that is still being counted is recursive, and is not copied.
    targets: HashMap<&'a str, Size>,
    has_inner_id: bool,
}

impl<'a> Walk<'a> {
    fn count(&mut self, value: &'a Value, depth: usize) -> Result<Size> {
        if depth > MAX_DEPTH {
            return Err(format!("with its references followed it is more than {MAX_DEPTH} levels deep; flatten it"));
        }
        let is_root = ptr::eq(value, self.root);
        // A long string costs as much to copy as many short ones.
        let mut own = Size { values: 1 + value.as_str().map_or(0, |text| text.len() / 256), ..Size::ONE };
        for item in value.as_array().into_iter().flatten() {
            own.values = add(own.values, self.count(item, depth + 1)?.values)?;
        }
        let (mut applied, mut comparisons) = (Vec::new(), 0_usize);
        for (key, field) in value.as_object().into_iter().flatten() {
            self.has_inner_id |= !is_root && field.is_string() && key == "$id";
            match (key.as_str(), field) {
                ("$defs" | "definitions", _) if is_root => {}
                ("$ref", Value::String(reference)) => applied.push(self.follow(reference, depth + 1)?),
                ("allOf", Value::Array(parts)) => {
                    for part in parts {
                        applied.push(self.count(part, depth + 2)?);
                    }
                }
                ("anyOf" | "oneOf" | "enum", Value::Array(options)) => {
                    let any =
                        options.iter().try_fold(Size::NONE, |any, option| any.or(self.count(option, depth + 2)?))?;
                    applied.push(any);
                }
                _ => own.values = add(own.values, self.count(field, depth + 1)?.values + key.len() / 256)?,
            }
        }
        let length = |key: &str| value.get(key).and_then(Value::as_object).map_or(0, |fields| fields.len());
        own.patterns = length("patternProperties");
        let searches = own.patterns + usize::from(value["pattern"].is_string());
        own.values = add(own.values, comparing(own.patterns) + searches * VALUES_PER_PATTERN)?;
        let keys = value["patternProperties"].as_object().into_iter().flat_map(|fields| fields.keys());
        let patterns = keys.map(String::as_str).chain(value["pattern"].as_str());
        own.values = add(own.values, patterns.map(classes).sum())?;
        let size = applied.into_iter().try_fold(own, Size::and)?;

        if value["oneOf"].is_array() {
            comparisons = size.alternatives.pow(2);
        }
        let properties = length("properties").max(value["required"].as_array().map_or(0, Vec::len));
        // With a bound on their number, the properties are listed once for each that could be the one.
        let is_counted = value["minProperties"].is_number() || value["maxProperties"].is_number();
        comparisons = comparisons.saturating_add(properties.saturating_pow(2 + u32::from(is_counted)));
        Ok(Size { values: add(size.values, comparisons / PLAIN_PAIRS_PER_VALUE)?, ..size })
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Result<Size> {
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
        self.targets.insert(reference, Size::ONE);
        let count = self.count(target, depth)?;
        self.targets.insert(reference, count);
        Ok(count)
    }
}

fn add(count: usize, more: usize) -> Result<usize> {
    let sum = count.checked_add(more).filter(|&sum| sum <= MAX_VALUES);
    sum.ok_or_else(|| {
        format!(
            "it is as much work as over {MAX_VALUES} values, with its references followed, its alternatives multiplied \
             out and its patterns compared; simplify it"
        )
    })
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
