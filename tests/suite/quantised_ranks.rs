//! Quantised checkpoints on one rank and on several, against their twins in bf16; and those that must be refused.

use acl_cpu::Profile;
use ascend_llm::acl::Stream;
use ascend_llm::checkpoint::{Checkpoint, Config, Overrides};
use ascend_llm::model::Model;
use ascend_llm::plan::Plan;
use ascend_llm::{Engine, Request};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused, config_with};
use crate::common;
use crate::quantised_fixture::{GROUP, Style, Twins};
use crate::sharding::{load, logits, on_ranks};

const TOKENS: [u32; 6] = [3, 49, 17, 0, 25, 8];
/// The twin has the same weights, so only bf16's rounding of activations differs: a few of its steps of 2^-8.
pub const WEIGHT_ONLY: f64 = 4.0 / 256.0;
/// Each of eight products in a row also rounds its input to 255 levels.
pub const INT8_INPUTS: f64 = 8.0 / 127.0;

fn gptq(expert_width: usize, bits: usize, act_order: bool, is_float: fn(&str) -> bool) -> Twins {
    let scheme = json!({
        "quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": false, "checkpoint_format": "gptq_v2",
        "lm_head": true, "desc_act": act_order,
    });
    let is_float = |path: &str| path.ends_with("mlp.gate") || is_float(path);
    Twins::new(expert_width, scheme, |path| if is_float(path) { Style::Float } else { Style::Gptq { bits, act_order } })
}

/// Static attention, whose second layer has a value projection that cannot be fused, with `mlps` of either kind.
fn modelslim(mlps: Style) -> Twins {
    Twins::new(64, Value::Null, |path| match path {
        "model.layers.1.self_attn.v_proj" => Style::SlimStatic(1.0 / 16.0),
        _ if path.contains("self_attn") => Style::SlimStatic(1.0 / 32.0),
        _ if path.ends_with("_proj") => mlps,
        _ => Style::Float,
    })
}

fn load_alone<T>(folder: &Folder, work: impl FnOnce(Model) -> T) -> ascend_llm::Result<T> {
    let device = common::device();
    Model::load(&Stream::new(&device)?, &Checkpoint::open(folder.path())?, &mut |_, _| {}).map(work)
}

/// Each layout is a number of ranks, and whether they hold whole experts.
pub fn check(twins: &Twins, bound: f64, profile: Profile, layouts: &[(usize, bool)]) {
    let expected = load_alone(&twins.float_folder(), |model| logits(&model, &TOKENS)).unwrap();
    let folder = twins.quantised_folder();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for &(ranks, expert_parallel) in layouts {
        let results = common::with_cpu_devices(common::strict_options().profile(profile), ranks, |devices, _| {
            on_ranks(devices, |stream, sharding| {
                logits(&load(stream, &checkpoint, sharding.expert_parallel(expert_parallel)), &TOKENS)
            })
        });
        let error = common::relative_l2(&results[0], &expected);
        assert!(error < bound, "{ranks} ranks, expert parallel {expert_parallel}: {error}");
    }
}

const LAYOUTS: [(usize, bool); 3] = [(1, false), (4, false), (2, true)];

/// Four ranks cut the experts' 768 columns, the attention's 256 and the dense layer's 192 inside groups of 128.
#[test]
fn a_shard_may_start_inside_a_scale_group() {
    check(&gptq(768, 4, false, |_| false), WEIGHT_ONLY, Profile::Current, &LAYOUTS);
}

#[test]
fn act_order_gathers_inputs_and_widens_experts() {
    check(&gptq(160, 4, true, |_| false), WEIGHT_ONLY, Profile::Current, &LAYOUTS);
}

#[test]
fn int2_and_grouped_int8_are_widened() {
    check(&gptq(64, 2, false, |_| false), WEIGHT_ONLY, Profile::Next, &[(2, false)]);
    check(&gptq(64, 8, false, |_| false), WEIGHT_ONLY, Profile::Cann8_1, &[(2, true)]);
}

#[test]
fn modules_left_in_float_stay_so_beside_quantised_ones() {
    let is_float =
        |path: &str| ["k_proj", "0.mlp.up_proj", "experts.3.down_proj"].iter().any(|end| path.ends_with(end));
    check(&gptq(64, 4, false, is_float), WEIGHT_ONLY, Profile::Current, &LAYOUTS);
}

#[test]
fn static_layers_cancel_the_norms_bias_once_over_all_ranks() {
    check(&modelslim(Style::SlimDynamic), INT8_INPUTS, Profile::Current, &LAYOUTS);
    check(&modelslim(Style::SlimStatic(1.0 / 32.0)), INT8_INPUTS, Profile::Cann8_1, &[(2, true)]);
}

#[test]
fn graph_replay_gives_the_eager_tokens() {
    for twins in [modelslim(Style::SlimDynamic), gptq(64, 4, true, |path| path.ends_with("0.mlp.up_proj"))] {
        let folder = twins.quantised_folder();
        let tokens = |eager| {
            let device = common::cpu_device(common::strict_options().profile(Profile::Current));
            let builder = Engine::builder(folder.path()).on_device((*device).clone()).kv_blocks(4).eager(eager);
            let engine = builder.require_tokenizer(false).build().unwrap();
            let request = || Request::ids(TOKENS).temperature(0.0).ignore_eos(true).max_tokens(12);
            let output = engine.submit(request()).unwrap().wait().unwrap();
            assert_eq!(device.cpu.as_ref().unwrap().counters().graph_replays == 0, eager);
            output.token_ids
        };
        assert_eq!(tokens(false), tokens(true));
    }
}

#[test]
fn a_plan_from_the_config_alone_has_the_bytes_of_a_real_load() {
    for twins in [
        modelslim(Style::SlimDynamic),
        gptq(256, 4, false, |_| false),
        gptq(64, 8, false, |_| false),
        gptq(256, 4, true, |_| false),
    ] {
        let (folder, device, mut loaded) = (twins.quantised_folder(), common::device(), 0);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |done, _| loaded = done as usize).unwrap();
        let planned = Plan::new(folder.path().join("config.json")).run().unwrap().weight_bytes_per_device;
        assert!(planned.abs_diff(loaded) * 50 <= loaded, "planned {planned} bytes, but loaded {loaded}");
    }
}

/// Huawei's tiling asks for `experts * k * n` halves, here 4 * 16384 * 256 of them for gate and up.
#[test]
fn room_is_kept_for_a_card_to_expand_a_layer_of_experts() {
    let twins = gptq(64, 4, false, |_| false);
    let folder = twins.quantised_folder();
    common::edit_config(folder.path(), "moe_intermediate_size", 8192);
    let overrides = Overrides::new().max_context(8);
    let plan = Plan::new(folder.path()).overrides(overrides).run().unwrap();
    assert!(plan.activation_bytes_per_device >= 2 * 4 * 16384 * 256 * 2, "{plan}");
    assert!(plan.activation_bytes_per_device <= plan.activation_reserve_bytes_per_device, "{plan}");
}

#[test]
fn w8a8_experts_take_one_call_more_than_float_ones_where_routing_quantises() {
    let twins =
        Twins::new(64, Value::Null, |path| if path.contains("experts") { Style::SlimDynamic } else { Style::Float });
    for (profile, more) in [(Profile::Current, 1), (Profile::Next, 1), (Profile::Cann8_1, 2)] {
        let [quantised, float] = [twins.quantised_folder(), twins.float_folder()].map(|folder| {
            let device = common::cpu_device(common::strict_options().profile(profile));
            let checkpoint = Checkpoint::open(folder.path()).unwrap();
            let model = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
            let before = device.counters();
            logits(&model, &TOKENS[..1]);
            (device.counters() - before).operator_calls
        });
        assert_eq!(quantised, float + more, "{profile}");
    }
}

#[test]
fn a_norm_that_is_stored_twice_is_read_once_unless_the_copies_differ() {
    let mut twins = modelslim(Style::SlimDynamic);
    let run = |twins: &Twins| load_alone(&twins.quantised_folder(), |model| logits(&model, &TOKENS));
    let expected = run(&twins).unwrap();
    for (name, tensor) in twins.quantised.0.clone().into_iter().filter(|(name, _)| name.contains("norm.")) {
        twins.quantised.0.insert(name.replace("norm.", "norm.module."), tensor);
    }
    assert_eq!(run(&twins).unwrap(), expected);

    for part in ["weight", "bias"] {
        let (name, intact) = (format!("model.layers.1.input_layernorm.module.{part}"), twins.quantised.clone());
        twins.quantised.0.get_mut(&name).unwrap().2[0] ^= 1;
        assert_refused(run(&twins), &[&name, "differs"]);
        twins.quantised = intact;
    }
}

#[test]
fn damaged_modules_are_refused_by_name() {
    let refused = |twins: &mut Twins, name: &str, dtype, shape: &[usize], fill: u8, words: &[&str]| {
        let (name, intact) = (format!("model.layers.1.{name}"), twins.quantised.clone());
        let bytes = vec![fill; shape.iter().product::<usize>() * Dtype::bitsize(&dtype) / 8];
        twins.quantised.put(name.clone(), dtype, shape, &bytes);
        assert_refused(load_alone(&twins.quantised_folder(), drop), &[words, &[name.as_str()]].concat());
        twins.quantised = intact;
    };
    let twins = &mut gptq(64, 4, false, |_| false);
    refused(twins, "self_attn.k_proj.qweight", Dtype::I32, &[64, 128], 0, &["[64, 128]", "implies [32, 128]"]);
    refused(twins, "self_attn.k_proj.scales", Dtype::I32, &[2, 128], 0, &["is I32", "BF16 or F16 or F32"]);
    refused(twins, "self_attn.k_proj.g_idx", Dtype::I32, &[256], 0xFF, &["group -1"]);
    refused(twins, "self_attn.k_proj.bias", Dtype::BF16, &[128], 0x3F, &["has no place"]);
    twins.quantised.0.remove("lm_head.qzeros");
    assert_refused(Checkpoint::open(twins.quantised_folder().path()), &["lm_head.qzeros is not in"]);
    let twins = &mut gptq(64, 4, true, |_| false);
    twins.quantised.0.remove("lm_head.g_idx");
    assert_refused(Checkpoint::open(twins.quantised_folder().path()), &["lm_head.g_idx is not in"]);

    let twins = &mut modelslim(Style::SlimDynamic);
    refused(twins, "self_attn.o_proj.input_scale", Dtype::BF16, &[1], 0, &["has 0 as"]);
    refused(twins, "mlp.experts.2.up_proj.weight_offset", Dtype::F32, &[64], 0x3F, &["non-zero"]);
    refused(twins, "mlp.experts.2.up_proj.bias", Dtype::F32, &[64], 0x3F, &["has no place"]);
    let twins = &mut modelslim(Style::SlimStatic(1.0 / 32.0));
    refused(twins, "mlp.experts.2.up_proj.quant_bias", Dtype::I32, &[64], 1, &["holds a bias"]);
}

#[test]
fn other_schemes_are_refused_by_name() {
    let compressed = |weights: Value, inputs: Value| {
        let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": inputs});
        json!({"quant_method": "compressed-tensors", "config_groups": {"g": group}})
    };
    let int8 = || json!({"num_bits": 8, "strategy": "channel"});
    let folder = Folder::new();
    for (scheme, words) in [
        (json!({"quant_method": "bitsandbytes"}), "\"bitsandbytes\""),
        (json!({"group_size": 64, "bits": 4}), "`quantization_config` = {"),
        (json!({"quant_method": "gptq", "bits": 3}), "bits` = 3"),
        (json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}), "\"marlin\""),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 0}), "group_size`"),
        (json!({"quant_method": "awq", "version": "gemv"}), "\"gemv\""),
        (json!({"quant_method": "fp8", "weight_block_size": [128]}), "weight_block_size"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "\"e5m2\""),
        (json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}), "nvfp4"),
        (
            json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}),
            "sparse-bitmask",
        ),
        (json!({"quant_method": "compressed-tensors", "ignore": ["re:("]}), "ignore`"),
        (compressed(json!({"num_bits": 4, "type": "float"}), Value::Null), "g.weights.num_bits` = 4"),
        (compressed(int8(), json!({"num_bits": 4})), "input_activations.num_bits` = 4"),
    ] {
        let config = folder.write_json("config.json", &config_with(json!({"quantization_config": scheme})));
        assert_refused(Config::from_file(config), &[words]);
    }
    let config = folder.write_json("config.json", &config_with(json!({})));
    for (description, words) in [
        (json!({"lm_head.weight": "W4A4_DYNAMIC"}), "\"W4A4_DYNAMIC\""),
        (json!({"metadata": {"quarot": {"max_tp_size": 4}}}), "`metadata.quarot`"),
        (json!({"optional": {"quarot": {"online": true}}}), "`optional.quarot`"),
    ] {
        folder.write_json("quant_model_description_w8a8.json", &description);
        assert_refused(Config::from_file(&config), &[words, "is not supported"]);
    }
}
