//! Quantised checkpoints in every layout, from their configs to a layer on the device.

use std::path::Path;

use ascend_llm::acl::{Stream, Tensor};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::layers::{Attention, Linear, Loader, SparseMoe};
use serde_json::{Value, json};

use crate::choices::Choices;
use crate::edit::write_edited;
use crate::model::{FLOAT, LAYER, Model, float};
use crate::tensors::Tensors;
use crate::{DEVICE, Outcome};

const CODES: &[u8] = &[0x71, 0x08, 0xA3, 0x5C, 0x80];

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Gptq,
    Awq,
    Fp8,
    Packed,
    Unpacked,
    Slim(&'static str),
}

struct Layout {
    format: Format,
    bits: usize,
    group: Option<usize>,
    is_symmetric: bool,
    act_order: bool,
    /// For compressed-tensors: whether activations are int8, and then whether their scale is dynamic.
    activations: Option<bool>,
}

impl Layout {
    fn choose(choices: &mut Choices) -> Self {
        use Format::*;
        let slim = ["W8A16", "W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"].map(Slim);
        let format = choices.pick(&[&[Gptq, Awq, Fp8, Packed, Unpacked][..], &slim].concat());
        let bits = choices.pick(&[4, 8, 2]);
        Self {
            format,
            bits: if format == Awq { 4 } else { bits },
            group: choices.pick(&[Some(32), None, Some(64), Some(16), Some(1), Some(7), Some(128)]),
            is_symmetric: choices.flag(),
            act_order: choices.flag(),
            activations: choices.pick(&[None, Some(true), Some(false)]),
        }
    }

    fn settings(&self) -> Value {
        let (Self { bits, is_symmetric, act_order, .. }, size) = (self, self.group.map_or(-1, |size| size as i64));
        match self.format {
            Format::Gptq => json!({
                "quant_method": "gptq", "bits": bits, "group_size": size, "sym": is_symmetric, "desc_act": act_order,
                "checkpoint_format": if self.activations.is_some() { "gptq_v2" } else { "gptq" },
                "dynamic": if self.activations == Some(true) { json!({ "-:lm_head": {} }) } else { json!({}) },
            }),
            Format::Awq => json!({ "quant_method": "awq", "group_size": size, "modules_to_not_convert": ["gate"] }),
            Format::Fp8 => json!({ "quant_method": "fp8", "weight_block_size": [8, self.group.unwrap_or(1 << 20)] }),
            Format::Packed | Format::Unpacked => {
                let weights = json!({
                    "num_bits": bits, "type": "int", "strategy": if size < 0 { "channel" } else { "group" },
                    "group_size": size, "symmetric": is_symmetric, "actorder": act_order,
                });
                let inputs = self.activations.map(|dynamic| json!({ "num_bits": 8, "dynamic": dynamic }));
                let group = json!({ "targets": ["Linear"], "weights": weights, "input_activations": inputs });
                json!({ "quant_method": "compressed-tensors", "config_groups": { "0": group }, "ignore": ["lm_head"] })
            }
            Format::Slim(_) => json!({ "group_size": size, "metadata": {} }),
        }
    }

    fn add(&self, tensors: &mut Tensors, path: &str, [outputs, inputs]: [usize; 2]) {
        let mut add = |name: &str, dtype, shape: &[usize], values: &[u8]| {
            tensors.add(format!("{path}.{name}"), dtype, shape, values);
        };
        let (size, fields) = (self.group.unwrap_or(inputs), 32 / self.bits);
        let groups = inputs.div_ceil(size);
        let order: Vec<_> = (0..inputs).rev().flat_map(|column| ((column / size) as i32).to_le_bytes()).collect();
        match self.format {
            Format::Gptq | Format::Awq => {
                let is_gptq = self.format == Format::Gptq;
                let shape = if is_gptq { [inputs.div_ceil(fields), outputs] } else { [inputs, outputs.div_ceil(8)] };
                add("qweight", "I32", &shape, CODES);
                add("scales", "F16", &[groups, outputs], FLOAT);
                add(
                    "qzeros",
                    "I32",
                    &[groups, outputs.div_ceil(fields)],
                    if self.is_symmetric { &[0x77] } else { CODES },
                );
                if is_gptq && self.act_order {
                    add("g_idx", "I32", &[inputs], &order);
                }
            }
            Format::Fp8 => {
                add("weight", "F8_E4M3", &[outputs, inputs], CODES);
                add("weight_scale_inv", "F32", &[outputs.div_ceil(8), groups], FLOAT);
            }
            Format::Packed | Format::Unpacked => {
                let is_packed = self.format == Format::Packed;
                if is_packed {
                    add("weight_packed", "I32", &[outputs, inputs.div_ceil(fields)], CODES);
                } else {
                    add("weight", "I8", &[outputs, inputs], CODES);
                }
                add("weight_scale", "BF16", &[outputs, groups], FLOAT);
                if !self.is_symmetric {
                    let (dtype, rows) = if is_packed { ("I32", outputs.div_ceil(fields)) } else { ("I8", outputs) };
                    add("weight_zero_point", dtype, &[rows, groups], CODES);
                }
                if self.act_order {
                    add("weight_g_idx", "I32", &[inputs], &order);
                }
                if self.activations == Some(false) {
                    add("input_scale", "BF16", &[1], FLOAT);
                }
            }
            Format::Slim("W8A8") => {
                add("weight", "I8", &[outputs, inputs], CODES);
                add("input_scale", "BF16", &[1], FLOAT);
                add("input_offset", "I8", &[1], CODES);
                add("quant_bias", "I32", &[outputs], CODES);
                add("deq_scale", if self.is_symmetric { "I64" } else { "F32" }, &[outputs], FLOAT);
            }
            Format::Slim(kind) => {
                add("weight", "I8", &[outputs.div_ceil(if kind == "W4A8_DYNAMIC" { 2 } else { 1 }), inputs], CODES);
                add("weight_scale", "F32", &[outputs, groups], FLOAT);
                add("weight_offset", "F32", &[outputs, groups], &[0; 8]);
            }
        }
    }
}

pub fn run(choices: &mut Choices, dir: &Path) -> Outcome {
    let (layout, hidden) = (Layout::choose(choices), choices.pick(&[64, 32, 128, 8, 40, 3]));
    let model = Model { hidden, width: choices.pick(&[32, 64, 8, 24, 1]), ..Model::SMALL };
    // One module may differ from those that it is fused with.
    let (odd_one, odd_layout) = (choices.below(32), Layout { format: layout.format, ..Layout::choose(choices) });
    let (mut settings, mut count) = (layout.settings(), 0);
    let tensors = model.tensors(|tensors, path, shape| {
        count += 1;
        match odd_one {
            _ if odd_one == count => return float(tensors, path, shape),
            _ if odd_one == count + 16 => odd_layout.add(tensors, path, shape),
            _ => layout.add(tensors, path, shape),
        }
        if let Format::Slim(kind) = layout.format {
            settings[format!("{path}.weight")] = kind.into();
        }
    });
    let (mut config, mut unedited) = (model.config(), Choices::new(&[]));
    tensors.write_edited(choices, &dir.join("model.safetensors"));
    if matches!(layout.format, Format::Slim(_)) {
        write_edited(choices, &dir.join("quant_model_description.json"), settings);
    } else {
        crate::edit::edit(choices, &mut settings);
        config["quantization_config"] = settings;
    }
    write_edited(&mut unedited, &dir.join("config.json"), config);

    let (checkpoint, stream) = (Checkpoint::open(dir)?, Stream::new(&DEVICE).unwrap());
    let loader = Loader::new(&stream, &checkpoint)?;
    match choices.below(3) {
        0 => {
            let linear = Linear::load(&loader, &format!("{LAYER}.self_attn.k_proj"), hidden, model.head_dim)?;
            linear.forward(&Tensor::from_f32(&stream, &vec![0.5; hidden], &[1, hidden], loader.dtype())?)?;
        }
        1 => drop(Attention::load(&loader, &format!("{LAYER}.self_attn"))?),
        _ => drop(SparseMoe::load(&loader, &format!("{LAYER}.mlp"))?),
    }
    Ok(stream.synchronize()?)
}
