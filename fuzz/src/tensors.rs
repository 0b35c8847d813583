//! A safetensors file whose data follows the edits of its header, so that they reach the code behind it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::choices::Choices;
use crate::edit::{damage, edit};

const MAX_TENSOR_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Tensors {
    /// Without offsets.
    pub header: Value,
    /// Repeated or cut to fill each tensor.
    patterns: HashMap<String, Vec<u8>>,
}

impl Tensors {
    pub fn new() -> Self {
        Self { header: json!({}), patterns: HashMap::new() }
    }

    pub fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (header, data) = bytes[8..].split_at(u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize);
        let (mut header, mut patterns): (Value, _) = (serde_json::from_slice(header).unwrap(), HashMap::new());
        for (name, entry) in header.as_object_mut().unwrap() {
            if let Some(offsets) = entry.as_object_mut().unwrap().shift_remove("data_offsets") {
                let [start, end]: [usize; 2] = serde_json::from_value(offsets).unwrap();
                patterns.insert(name.clone(), data[start..end].to_vec());
            }
        }
        Self { header, patterns }
    }

    pub fn add(&mut self, name: String, dtype: &str, shape: &[usize], pattern: &[u8]) {
        self.header[&name] = json!({ "dtype": dtype, "shape": shape });
        self.patterns.insert(name, pattern.into());
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.header.as_object_mut().unwrap().retain(|name, _| keep(name));
        self.patterns.retain(|name, _| keep(name));
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.header.as_object().unwrap().keys()
    }

    /// Edits the header and one tensor's values, then now and again the offsets and the bytes.
    pub fn write_edited(mut self, choices: &mut Choices, path: &Path) {
        let name = self.names().nth(choices.below(self.names().count())).cloned().unwrap_or_default();
        if let Some(pattern) = self.patterns.get_mut(&name).filter(|_| choices.flag()) {
            pattern.iter_mut().zip(choices.bytes(8)).for_each(|(byte, new)| *byte = *new);
        }
        if let Some(metadata) = self.header.get_mut("__metadata__") {
            edit(choices, metadata);
        }
        edit(choices, &mut self.header);
        let data = self.lay_out();
        if choices.below(8) == 7 {
            edit(choices, &mut self.header);
        }
        let header = self.header.to_string();
        let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        damage(choices, &mut bytes);
        fs::write(path, bytes).unwrap();
    }

    fn lay_out(&mut self) -> Vec<u8> {
        let mut data = Vec::new();
        for (name, entry) in self.header.as_object_mut().into_iter().flatten() {
            let Some(size) = size(entry) else { continue };
            let pattern = self.patterns.get(name).filter(|pattern| !pattern.is_empty()).map_or(&[0][..], |it| it);
            entry["data_offsets"] = json!([data.len(), data.len() + size]);
            data.extend_from_slice(&pattern.repeat(size.div_ceil(pattern.len()))[..size]);
        }
        data
    }
}

fn size(entry: &Value) -> Option<usize> {
    let digits = entry["dtype"].as_str()?.trim_start_matches(char::is_alphabetic).split('_').next()?;
    let bits = digits.parse().unwrap_or(8);
    let bits = entry["shape"].as_array()?.iter().try_fold(bits, |bits: u64, axis| bits.checked_mul(axis.as_u64()?))?;
    (bits / 8 <= MAX_TENSOR_BYTES).then_some(bits as usize / 8)
}
