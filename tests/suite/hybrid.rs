//! Qwen's hybrid models against transformers.

use acl_cpu::{Options, Profile};
use ascend_llm::checkpoint::{Architecture, Checkpoint, Config, IntType, Overrides, Quantization};
use ascend_llm::model::Sharding;
use ascend_llm::plan::Plan;
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused};
use crate::checkpoint_released::released;
use crate::deepseek::without_expert_ties;
use crate::engine::builder;
use crate::hybrid_fixture::{Kind, data, write};
use crate::{accuracy, common, quantize, sharding, validate};

const REFERENCE: &str = "reference.json";

fn options() -> Options {
    common::strict_options().profile(Profile::Current)
}

fn config(json: &Value) -> ascend_llm::checkpoint::Result<Config> {
    Config::from_file(Folder::new().write_json("config.json", json))
}

#[test]
fn each_model_type_opens_without_its_vision_tower() {
    let architectures =
        [Architecture::Qwen3Next, Architecture::Qwen35Moe, Architecture::Qwen35Moe, Architecture::Qwen35];
    for (kind, architecture) in Kind::ALL.into_iter().zip(architectures) {
        let checkpoint = Checkpoint::open(write(kind).path()).unwrap();
        let config = checkpoint.config();
        assert_eq!((config.architecture, config.head_dim, config.rotary_dim()), (architecture, 256, 64));
        assert_eq!([0, 1, 2].map(|layer| config.is_linear(layer)), [true, false, true]);
        assert!(!checkpoint.weights().names().any(|name| name.contains("visual")));
        // As in Qwen3.5's releases, the config does not name the token that ends a turn.
        assert_eq!(checkpoint.generation().stop_tokens, [750, 752]);
    }
}

#[test]
fn each_model_type_agrees_with_transformers_over_400_tokens() {
    for kind in Kind::ALL {
        let device = common::cpu_device(options());
        let model = accuracy::load(&device, write(kind).path());
        accuracy::check_model(&model, data(kind, REFERENCE), usize::MAX, kind.model_type());
        accuracy::check_long_decode(&model, data(kind, REFERENCE), kind.model_type());
    }
}

#[test]
fn each_model_type_agrees_with_transformers_on_2_ranks() {
    for (kind, expert_parallel) in Kind::ALL.into_iter().zip([false, true, false, false]) {
        sharding::check(write(kind).path(), &data(kind, REFERENCE), usize::MAX, 2, expert_parallel, options());
    }
}

#[test]
fn greedy_decoding_follows_transformers() {
    for kind in Kind::ALL {
        let (model, device) = (without_expert_ties(write(kind).path()), common::cpu_device(options()));
        let reference = if kind == Kind::Dense { REFERENCE } else { "reference-all-experts.json" };
        let engine = builder(model.path(), &device).kv_blocks(16).max_batch(4).build().unwrap();
        accuracy::check_engine(&engine, data(kind, reference), kind.model_type());
    }
}

#[test]
fn a_nested_model_can_be_quantised_and_keeps_its_vision_tower() {
    let (model, out) = (write(Kind::Moe), Folder::new());
    quantize::check_round_trip(model.path());
    Quantization::new(model.path(), IntType::Int8).write(out.path()).unwrap();
    let [before, after] = [&model, &out].map(|folder| {
        validate::values::<u16>(folder.path().join("model.safetensors"), "model.visual.pos_embed.weight")
    });
    assert_eq!(before, after);
    let weights = Checkpoint::open(out.path()).unwrap();
    let is_packed = |name| weights.weights().contains(&format!("model.language_model.layers.0.{name}.weight_packed"));
    assert_eq!(
        ["linear_attn.in_proj_qkv", "linear_attn.in_proj_a", "mlp.shared_expert_gate"].map(is_packed),
        [true, false, false]
    );
}

/// transformers writes such a folder when it has loaded only the text model of a release.
#[test]
fn nested_tensors_open_under_a_flat_config_and_flat_ones_under_a_nested_config() {
    let read =
        |model: &Folder| serde_json::from_slice::<Value>(&std::fs::read(model.path().join("config.json")).unwrap());
    let (nested, flat) = (write(Kind::Moe), write(Kind::MoeText));
    nested.write_json("config.json", &read(&nested).unwrap()["text_config"]);
    flat.write_json("config.json", &json!({"model_type": "qwen3_5_moe", "text_config": read(&flat).unwrap()}));
    assert!(Checkpoint::open(nested.path()).unwrap().weights().contains("model.language_model.norm.weight"));
    assert!(Checkpoint::open(flat.path()).unwrap().weights().contains("model.norm.weight"));
}

#[test]
fn absent_keys_take_transformers_defaults() {
    // Hidden size, layers, KV heads and vocabulary; the experts and how many a token takes.
    for (model_type, sizes, experts) in [
        ("qwen3_next", [2048, 48, 2, 151_936], Some((512, 10))),
        ("qwen3_5_moe", [2048, 40, 2, 248_320], Some((256, 8))),
        ("qwen3_5_text", [4096, 32, 4, 248_320], None),
    ] {
        let c = config(&json!({"model_type": model_type})).unwrap();
        assert_eq!([c.hidden_size, c.num_layers, c.num_kv_heads, c.vocab_size], sizes, "{model_type}");
        assert_eq!(c.moe.as_ref().map(|moe| (moe.num_experts, moe.top_k)), experts, "{model_type}");
        assert!(c.moe.as_ref().is_none_or(|moe| moe.norm_topk_prob && moe.shared_width == 512), "{model_type}");
        assert!((0..c.num_layers).all(|layer| c.is_linear(layer) == (layer % 4 != 3)), "{model_type}");
        assert_eq!(c.rope.inverse_frequencies().len(), 32);
    }
}

#[test]
fn options_that_the_layers_do_not_compute_are_refused_by_name() {
    for (key, value, words) in [
        ("attn_output_gate", json!(false), "a gate on attention's output"),
        ("output_gate_type", json!("sigmoid"), "must be silu"),
        ("layer_types", json!(["linear_attention", "sliding_attention"]), "sliding_attention"),
        ("layer_types", json!(["linear_attention"]), "each of the 2 layers"),
        ("linear_num_value_heads", json!(24), "a multiple of `linear_num_key_heads` (16)"),
        ("partial_rotary_factor", json!(0.012), "positive even number"),
        ("num_experts", json!(0), "from 1 to"),
    ] {
        let text = json!({"num_hidden_layers": 2, key: value});
        assert_refused(config(&json!({"model_type": "qwen3_5_moe", "text_config": text})), &[key, words]);
    }
}

#[test]
fn yarn_extends_the_context_and_keeps_the_rotated_part() {
    let yarn = json!({
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096,
        "mrope_interleaved": true, "mrope_section": [11, 11, 10],
    });
    let checkpoint = Checkpoint::open_with(write(Kind::Moe).path(), &Overrides::new().rope_scaling(yarn)).unwrap();
    let config = checkpoint.config();
    assert_eq!((config.max_context, config.rotary_dim(), config.rope.theta), (16_384, 64, 1e7));
}

#[test]
fn ranks_must_divide_the_heads_of_linear_attention() {
    let config =
        config(&json!({"model_type": "qwen3_5", "linear_num_key_heads": 2, "linear_num_value_heads": 4})).unwrap();
    assert_refused(Sharding::check(&config, 8, false), &["2 key and 4 value heads of linear attention", "1, 2, 4"]);
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn the_released_hybrids_break_no_contract_at_full_size() {
    // The parameters of transformers' text model, the layers of full attention, and a rank's KV heads.
    for (name, parameters, attention_layers, ranks, kv_heads) in [
        ("Qwen3-Next-80B-A3B-Instruct", 79.67e9, 12, 4, 1),
        ("Qwen3.5-35B-A3B", 34.66e9, 10, 2, 1),
        ("reconstructed-Qwen3.6-35B-A3B", 34.66e9, 10, 1, 2),
        ("Qwen3.5-397B-A17B", 396.35e9, 15, 16, 1),
        ("Qwen3.5-27B", 26.90e9, 16, 2, 2),
        ("Qwen3.8-2.4T-A95B-FP8", 2419.8e9, 23, 32, 1),
    ] {
        let report = Plan::new(released(name)).tensor_parallel(ranks).run().unwrap();
        let share = report.weight_bytes_per_device as f64 * ranks as f64 / (2.0 * parameters);
        // Every rank holds the routers, and some hold copies of a head.
        assert!((0.999..1.03).contains(&share), "{name}: {share}\n{report}");
        assert_eq!(report.kv_bytes_per_token_per_device, attention_layers * kv_heads * 2 * 256 * 2, "{name}");
        assert!(report.activation_bytes_per_device <= report.activation_reserve_bytes_per_device, "{name}: {report}");
    }
}
