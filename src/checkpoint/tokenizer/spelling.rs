//! The bytes of text that a vocabulary entry stands for.

use serde_json::Value;

/// What a tokenizer's decoder does, reduced to steps that each need only one token.
#[derive(Debug, Default)]
pub(super) struct Spelling {
    steps: Vec<Step>,
    /// Whether a space at the very start of a text is dropped, because encoding put it there.
    pub drops_first_space: bool,
}

#[derive(Debug)]
enum Step {
    /// Each character stands for one byte.
    ByteLevel,
    /// `<0xE4>` stands for that byte.
    ByteFallback,
    Replace {
        from: String,
        to: String,
    },
    PrependSpace,
}

impl Spelling {
    /// Reads the `decoder` of a `tokenizer.json`, or gives the part of it that is not supported.
    pub fn new(decoder: &Value) -> Result<Self, &Value> {
        if decoder.is_null() {
            return Ok(Self { steps: vec![Step::PrependSpace], drops_first_space: true });
        }
        let parts = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
        let (mut spelling, mut fused) = (Self::default(), false);
        for part in parts {
            let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from).ok_or(part);
            match part["type"].as_str().unwrap_or_default() {
                "Fuse" => fused = true,
                "Strip" if fused && part["content"] == " " && part["start"] == 1 && part["stop"] == 0 => {
                    spelling.drops_first_space = true;
                }
                // Once the tokens are one string, a step could match across two of them.
                _ if fused => return Err(part),
                "ByteLevel" => {
                    spelling.steps.push(Step::ByteLevel);
                    fused = true;
                }
                "ByteFallback" => spelling.steps.push(Step::ByteFallback),
                "Replace" => {
                    let to = part["content"].as_str().ok_or(part)?.into();
                    spelling.steps.push(Step::Replace { from: text(&part["pattern"]["String"])?, to });
                }
                "Metaspace" => {
                    spelling.steps.push(Step::Replace { from: text(&part["replacement"])?, to: " ".into() });
                    spelling.drops_first_space = part["prepend_scheme"] != "never";
                }
                _ => return Err(part),
            }
        }
        Ok(spelling)
    }

    pub fn bytes(&self, mut token: String) -> Vec<u8> {
        for step in &self.steps {
            match step {
                Step::ByteLevel => {
                    if let Some(bytes) = token.chars().map(byte_of).collect() {
                        return bytes;
                    }
                }
                Step::ByteFallback => {
                    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                    if let Some(Ok(byte)) = digits.filter(|d| d.len() == 2).map(|d| u8::from_str_radix(d, 16)) {
                        return vec![byte];
                    }
                }
                Step::Replace { from, to } => token = token.replace(from, to),
                Step::PrependSpace => token.insert(0, ' '),
            }
        }
        token.into_bytes()
    }
}

/// Byte-level BPE writes a printable Latin-1 byte as itself, and the other 68, in order, from U+0100.
fn byte_of(symbol: char) -> Option<u8> {
    match u32::from(symbol) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
