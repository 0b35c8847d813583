//! Respells what llguidance would refuse in a schema that people really write. No change lets a value through that the
//! schema forbids.

use serde_json::{Map, Value};

/// Those that llguidance enforces. Any other `format` is an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The largest float that fits an `i64`, in which llguidance counts.
const WIDEST_BOUND: f64 = (i64::MAX - 1023) as f64;
/// How many pairs of schemas may be compared to show that alternatives cannot overlap.
const MAX_COMPARISONS: usize = 100_000;

/// `root` is the schema as it was given, for following references.
pub(super) fn for_compiler(schema: &mut Value, root: &Value) {
    Rewriter { root, comparisons: 0 }.visit(schema);
}

struct Rewriter<'a> {
    root: &'a Value,
    comparisons: usize,
}

impl Rewriter<'_> {
    fn visit(&mut self, schema: &mut Value) {
        let fields = match schema {
            Value::Object(fields) => fields,
            Value::Array(schemas) => return schemas.iter_mut().for_each(|schema| self.visit(schema)),
            _ => return,
        };
        if fields.get("format").and_then(Value::as_str).is_some_and(|format| !FORMATS.contains(&format)) {
            fields.shift_remove("format");
        }
        narrow_bounds(fields);
        if !fields.contains_key("anyOf") && fields.get("oneOf").is_some_and(|options| self.cannot_overlap(options)) {
            let rename = |(key, value): (String, _)| (if key == "oneOf" { "anyOf".into() } else { key }, value);
            *fields = std::mem::take(fields).into_iter().map(rename).collect();
        }
        for (keyword, value) in fields {
            match (keyword.as_str(), value) {
                ("const" | "enum" | "default" | "examples", _) => {}
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                    named.values_mut().for_each(|schema| self.visit(schema));
                }
                (_, value) => self.visit(value),
            }
        }
    }

    /// llguidance sees this only for types, strings and booleans, and not through references.
    fn cannot_overlap(&mut self, options: &Value) -> bool {
        let Some(options) = options.as_array() else { return false };
        (0..options.len()).all(|index| options[..index].iter().all(|other| self.are_apart(&options[index], other, 4)))
    }

    /// Whether no value fits both, as far as `depth` references and properties show.
    fn are_apart(&mut self, a: &Value, b: &Value, depth: usize) -> bool {
        self.comparisons += 1;
        if depth == 0 || self.comparisons > MAX_COMPARISONS {
            return false;
        }
        let root = self.root;
        let target = |schema: &Value| root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
        if let (first @ Some(_), second) | (first, second @ Some(_)) = (target(a), target(b)) {
            return self.are_apart(first.unwrap_or(a), second.unwrap_or(b), depth - 1);
        }
        if let (Some(ours), Some(theirs)) = (listed(a), listed(b)) {
            self.comparisons += ours.len() * theirs.len() / 64;
            return self.comparisons <= MAX_COMPARISONS
                && ours.iter().all(|one| theirs.iter().all(|other| differ(one, other)));
        }
        match (kind(a), kind(b)) {
            (Some("number"), Some("number")) => is_below(a, b) || is_below(b, a),
            (Some("object"), Some("object")) => {
                let required = [a, b].into_iter().filter_map(|schema| schema["required"].as_array()).flatten();
                let mut names = required.filter_map(Value::as_str);
                names.any(|name| self.are_apart(&a["properties"][name], &b["properties"][name], depth - 1))
            }
            (Some(ours), Some(theirs)) => ours != theirs,
            _ => false,
        }
    }
}

/// The only values that a schema allows, if it lists them.
fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema["enum"].as_array()?))
}

/// 1 and 1.0 are one value, also inside a list or an object, which are therefore not judged.
fn differ(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() != b.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => false,
        _ => a != b,
    }
}

fn kind(schema: &Value) -> Option<&str> {
    schema["type"].as_str().map(|kind| if kind == "integer" { "number" } else { kind })
}

fn is_below(low: &Value, high: &Value) -> bool {
    let bounds = |top: &str, bottom: &str| low[top].as_f64().zip(high[bottom].as_f64());
    let open =
        [("exclusiveMaximum", "minimum"), ("maximum", "exclusiveMinimum"), ("exclusiveMaximum", "exclusiveMinimum")];
    bounds("maximum", "minimum").is_some_and(|(top, bottom)| top < bottom)
        || open.iter().filter_map(|(top, bottom)| bounds(top, bottom)).any(|(top, bottom)| top <= bottom)
}

/// Generated schemas give the limits of `i64`, `u64` or `f32` as bounds.
fn narrow_bounds(fields: &mut Map<String, Value>) {
    for (name, sign) in [("maximum", 1.0), ("exclusiveMaximum", 1.0), ("minimum", -1.0), ("exclusiveMinimum", -1.0)] {
        if let Some(bound) = fields.get_mut(name)
            && bound.as_f64().is_some_and(|bound| sign * bound > WIDEST_BOUND)
        {
            *bound = (sign * WIDEST_BOUND).into();
        }
    }
}
