//! What each quantiser's export adds to the tensors of a format, against twins in bf16.

use acl_cpu::Profile;
use ascend_llm::checkpoint::{Checkpoint, Config};
use ascend_llm::plan::Plan;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused, config_with};
use crate::quantised_fixture::{GROUP, Style, Twins};
use crate::quantised_ranks::{self, INT8_INPUTS, WEIGHT_ONLY};

const WIDE: &str = "model.layers.0.mlp.down_proj";

fn check(twins: &Twins, bound: f64) {
    quantised_ranks::check(twins, bound, Profile::Current, &[(2, false)]);
}

fn projections(scheme: Value, style: impl Fn(&str) -> Style) -> Twins {
    Twins::new(64, scheme, |path| if path.ends_with("_proj") { style(path) } else { Style::Float })
}

fn planned_bytes(twins: &Twins) -> usize {
    Plan::new(twins.quantised_folder().path()).run().unwrap().weight_bytes_per_device
}

/// AutoRound's own packing stores zero points as they are, and the one for AutoGPTQ stores each less one.
#[test]
fn auto_round_is_read_as_its_packing_says_with_each_modules_own_bits() {
    let own = json!({WIDE: {"bits": 8}, ".*mlp\\.gate$": {"bits": 16, "data_type": "fp"}});
    let scheme = json!({
        "quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": GROUP, "sym": false,
        "data_type": "int", "block_name_to_quantize": "model.layers", "extra_config": own,
    });
    let mut twins =
        projections(scheme, |path| Style::Gptq { bits: if path == WIDE { 8 } else { 4 }, act_order: false });
    twins.quantised.0.retain(|name, _| !name.ends_with("g_idx"));
    check(&twins, WEIGHT_ONLY);

    twins.scheme["packing_format"] = "auto_round:auto_gptq".into();
    for (name, (.., bytes)) in twins.quantised.0.iter_mut().filter(|(name, _)| name.ends_with("qzeros")) {
        bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_sub(if name.starts_with(WIDE) { 1 } else { 0x11 }));
    }
    check(&twins, WEIGHT_ONLY);

    let mixed = planned_bytes(&twins);
    twins.scheme["extra_config"][WIDE]["bits"] = 4.into();
    assert!(planned_bytes(&twins) < mixed);
}

/// The order is that of `match_targets` in compressed-tensors, whatever that of the groups.
#[test]
fn a_name_comes_before_patterns_in_the_order_of_their_text_and_those_before_a_class() {
    let group = |bits, target| json!({"targets": [target], "weights": {"num_bits": bits, "strategy": "channel"}});
    let groups = json!({
        "a": group(2, "Linear"), "b": group(4, "re:model.*_proj$"), "c": group(8, "re:.*o_proj$"), "d": group(8, WIDE),
        "attention": {"targets": ["Qwen3MoeAttention"], "weights": null, "input_activations": {"type": "float"}},
    });
    let scheme = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    let bits = |path: &str| if path == WIDE || path.ends_with("o_proj") { 8 } else { 4 };
    check(&projections(scheme, |path| Style::Packed(bits(path))), WEIGHT_ONLY);
}

/// Stores each projection as E4M3 with a scale called `scale` for each `block`, and gives the twin the same weights.
fn fp8(scheme: Value, scale: &str, block: [usize; 2]) -> Twins {
    // From the OCP's FP8 specification: a sign, four bits of exponent with a bias of 7, and three of mantissa.
    const CODES: [(u8, f32); 6] = [(0x38, 1.0), (0xB8, -1.0), (0x44, 3.0), (0xC4, -3.0), (0x32, 0.625), (0xB2, -0.625)];
    let mut twins = projections(scheme, |_| Style::Float);
    for (name, (_, shape, bytes)) in
        twins.float.0.clone().into_iter().filter(|(name, _)| name.ends_with("_proj.weight"))
    {
        let table = [shape[0].div_ceil(block[0]), shape[1].div_ceil(block[1])];
        let scales: Vec<_> = (0..table[0] * table[1]).map(|at| (1 + at % 3) as f32 / 64.0).collect();
        let codes: Vec<_> = bytes.iter().step_by(2).map(|&random| CODES[usize::from(random) % CODES.len()]).collect();
        let weight = |at: usize| codes[at].1 * scales[at / shape[1] / block[0] * table[1] + at % shape[1] / block[1]];
        twins.float.put_bf16(name.clone(), &shape, &Vec::from_iter((0..codes.len()).map(weight)));
        twins.quantised.put(name.clone(), Dtype::F8_E4M3, &shape, &Vec::from_iter(codes.iter().map(|code| code.0)));
        let table = if scales.len() == 1 { &[][..] } else { &table };
        twins.quantised.put(name.replace("weight", scale), Dtype::F32, table, &scales);
        twins.quantised.put(name.replace("weight", "input_scale"), Dtype::F32, &[], &[0.5f32]);
    }
    twins
}

#[test]
fn fp8_may_have_a_scale_per_tensor_row_or_block() {
    const ALL: usize = 1 << 20;
    let compressed = |mut weights: Value| {
        (weights["type"], weights["num_bits"]) = (json!("float"), json!(8));
        let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": {"type": "float"}});
        json!({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": group}})
    };
    for (scheme, scale, block) in [
        (compressed(json!({"strategy": "channel"})), "weight_scale", [1, ALL]),
        (compressed(json!({"strategy": "tensor"})), "weight_scale", [ALL, ALL]),
        (compressed(json!({"strategy": "block", "block_structure": [32, 128]})), "weight_scale", [32, 128]),
        (json!({"quant_method": "fp8", "activation_scheme": "static"}), "weight_scale_inv", [ALL, ALL]),
        (json!({"quant_method": "fbgemm_fp8"}), "weight_scale", [1, ALL]),
    ] {
        check(&fp8(scheme, scale, block), WEIGHT_ONLY);
    }
}

#[test]
fn cache_scales_and_folded_rotations_leave_the_weights_as_they_are() {
    let mut twins = projections(Value::Null, |_| Style::SlimDynamic);
    twins.description["kv_cache_type"] = "C8".into();
    twins.description["optional"] =
        json!({"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}});
    twins.quantised.put_bf16("model.layers.0.self_attn.k_proj.kv_cache_scale".into(), &[128], &[0.04; 128]);
    check(&twins, INT8_INPUTS);

    let rotation =
        |location| json!({"config_groups": {"R1": {"apply": [{"targets": ["Linear"], "location": location}]}}});
    let scheme = json!({
        "quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8, "type": "float"},
        "transform_config": rotation("weight_input"),
    });
    let mut twins = projections(scheme, |_| Style::Float);
    twins.quantised.put_bf16("model.layers.1.self_attn.v_scale".into(), &[1], &[0.04]);
    check(&twins, WEIGHT_ONLY);
    twins.scheme["transform_config"] = rotation("input");
    assert_refused(Checkpoint::open(twins.quantised_folder().path()), &["transform_config.config_groups.R1"]);
}

#[test]
fn auto_round_in_other_forms_is_refused_by_name() {
    for (mut scheme, named) in [
        (json!({"packing_format": "auto_round:llm_compressor"}), "packing_format`"),
        (json!({"data_type": "mx_fp"}), "data_type`"),
        (json!({"extra_config": {"lm_head": {"bits": 3}}}), "lm_head.bits` = 3"),
        (json!({"packing_format": "auto_round:auto_awq", "extra_config": {"lm_head": {"bits": 8}}}), "bits` = 8"),
    ] {
        (scheme["quant_method"], scheme["bits"]) = (json!("auto-round"), json!(4));
        let config = config_with(json!({"quantization_config": scheme}));
        assert_refused(Config::from_file(Folder::new().write_json("config.json", &config)), &[named]);
    }
}
