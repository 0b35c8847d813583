//! Edits that leave a JSON document well formed.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::choices::Choices;
use crate::{listing, repository_path};

/// The one-word string literals of the parsers, so that a new key is tried as soon as it is read.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    fn collect(path: &Path, words: &mut BTreeSet<String>) {
        if path.is_dir() {
            return listing(path).iter().for_each(|entry| collect(entry, words));
        }
        let is_word = |text: &&str| text.chars().all(|symbol| symbol.is_ascii_alphanumeric() || "_-.".contains(symbol));
        words.extend(fs::read_to_string(path).unwrap().split('"').filter(is_word).map(String::from));
    }
    let others = "BF16 F16 F32 F64 F4 F8_E4M3 I8 U8 I32 I64 BOOL re:.* re:( -:.*gate .. / ../a";
    let mut words = others.split(' ').map(String::from).collect();
    let parsers = "checkpoint/config checkpoint/quant checkpoint/rope.rs checkpoint/generation.rs validate/golden.rs \
        validate/grouped.rs acl/case";
    parsers.split(' ').for_each(|path| collect(&repository_path("src").join(path), &mut words));
    words.into_iter().collect()
});

fn word(choices: &mut Choices) -> String {
    if choices.below(8) == 7 { choices.text() } else { choices.pick(&WORDS) }
}

fn value(choices: &mut Choices) -> Value {
    match choices.below(10) {
        0 | 1 => json!(choices.byte()),
        2 => json!((1u64 << choices.below(64)) - u64::from(choices.flag())),
        3 => choices.pick(&[json!(-1), json!(u64::MAX), json!(i64::MIN), json!(i64::MAX), json!(null), json!({})]),
        4 => json!(choices.pick(&[0.0, 0.5, 1.0, 1.001, 1e-3, 1e-30, 1e-320, 1e6, 1e30, 1e308, -1.5])),
        5 => json!(choices.flag()),
        6 | 7 => json!(word(choices)),
        8 => (0..choices.below(4)).map(|_| json!(choices.byte())).collect(),
        _ => json!({ word(choices): word(choices) }),
    }
}

/// Makes up to three edits. More would seldom get past the first check.
pub fn edit(choices: &mut Choices, document: &mut Value) {
    (0..choices.below(4)).for_each(|_| edit_once(choices, document));
}

fn edit_once(choices: &mut Choices, node: &mut Value) {
    let action = choices.below(16);
    match node {
        Value::Object(map) if !map.is_empty() && action != 15 => {
            let key = map.keys().nth(choices.below(map.len())).unwrap().clone();
            match action {
                0..9 => edit_once(choices, &mut map[&key]),
                9..13 => _ = map.insert(word(choices), value(choices)),
                13 => _ = map.shift_remove(&key),
                _ => {
                    let stem = key.rfind('.').map_or("", |dot| &key[..=dot]);
                    map.insert(format!("{stem}{}", word(choices)), map[&key].clone());
                }
            }
        }
        Value::Array(items) if !items.is_empty() && action != 15 => {
            let index = choices.below(items.len());
            match action {
                0..10 => edit_once(choices, &mut items[index]),
                10 | 11 => _ = items.remove(index),
                12 => items.push(items[index].clone()),
                13 => items.swap(0, index),
                _ => items.insert(index, value(choices)),
            }
        }
        // A safetensors header holds its metadata as JSON in strings.
        Value::String(text) if action != 15 && text.parse::<Value>().is_ok() => {
            let mut inner = text.parse().unwrap();
            edit_once(choices, &mut inner);
            *text = inner.to_string();
        }
        Value::String(text) if action < 12 => *text = word(choices),
        Value::Bool(flag) if action < 12 => *flag = !*flag,
        Value::Number(number) if action < 6 && number.is_i64() => {
            let old = number.as_i64().unwrap();
            *node = json!([old.saturating_add(1), old.saturating_sub(1), old.saturating_mul(2), old / 2, 0, 1][action]);
        }
        _ => *node = value(choices),
    }
}

/// Overwrites some bytes, or cuts them short, one time in eight.
pub fn damage(choices: &mut Choices, bytes: &mut Vec<u8>) {
    let action = choices.below(16);
    match action {
        14 => bytes.truncate(choices.below(bytes.len())),
        15 => {
            let start = choices.below(bytes.len());
            bytes[start..].iter_mut().zip(choices.bytes(8)).for_each(|(byte, new)| *byte = *new);
        }
        _ => {}
    }
}

/// Writes a document with edits and damage.
pub fn write_edited(choices: &mut Choices, path: &Path, mut document: Value) {
    edit(choices, &mut document);
    let mut bytes = document.to_string().into_bytes();
    damage(choices, &mut bytes);
    fs::write(path, bytes).unwrap();
}
