//! `config.json`: defaults, both generations of keys, RoPE, and refusals.

use approx::assert_relative_eq;
use ascend_llm::checkpoint::{Config, FloatType, Result, Router};
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused, config_with};

fn parse(json: &Value) -> Result<Config> {
    Config::from_file(Folder::new().write_json("config.json", json))
}

fn changed(changes: Value) -> Config {
    parse(&config_with(changes)).unwrap()
}

#[test]
fn absent_keys_take_transformers_defaults() {
    for (model_type, expected) in [
        ("qwen3_moe", [151_936, 2048, 6144, 24, 32, 4, 64, 32_768]),
        ("qwen3", [151_936, 4096, 22_016, 32, 32, 32, 128, 32_768]),
        ("llama", [32_000, 4096, 11_008, 32, 32, 32, 128, 2048]),
    ] {
        let c = parse(&json!({"model_type": model_type})).unwrap();
        let sizes = [c.vocab_size, c.hidden_size, c.intermediate_size, c.num_layers];
        assert_eq!([sizes, [c.num_heads, c.num_kv_heads, c.head_dim, c.max_context]].concat(), expected);
        assert_eq!((c.architecture.name(), c.qk_norm), (model_type, model_type != "llama"));
        assert_eq!((c.dtype, c.rms_norm_eps, c.rope.theta), (FloatType::Bf16, 1e-6, 1e4));
        assert!(!c.attention_bias && !c.mlp_bias && !c.tie_word_embeddings);
        let moe = c.moe.map(|moe| (moe.num_experts, moe.top_k, moe.expert_width, moe.norm_topk_prob));
        assert_eq!(moe, (model_type == "qwen3_moe").then_some((128, 8, 768, false)));
    }
    let null_heads = json!({"model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": null});
    assert_eq!(parse(&null_heads).unwrap().num_kv_heads, 64);
}

#[test]
fn deepseek_takes_transformers_defaults_and_kimi_is_deepseek() {
    let c = parse(&json!({"model_type": "deepseek_v3"})).unwrap();
    let sizes =
        [c.vocab_size, c.hidden_size, c.intermediate_size, c.num_layers, c.num_heads, c.head_dim, c.max_context];
    assert_eq!(sizes, [129_280, 7168, 18_432, 61, 128, 64, 4096]);
    let (latent, moe) = (c.latent.unwrap(), c.moe.as_ref().unwrap());
    assert_eq!([latent.kv_rank, latent.plain_dim, latent.rotary_dim, latent.value_dim], [512, 128, 64, 128]);
    assert_eq!(
        (latent.query_rank, latent.interleaved, c.is_sparse(2), c.is_sparse(3)),
        (Some(1536), true, false, true)
    );
    assert_eq!([moe.num_experts, moe.top_k, moe.expert_width, moe.shared_width], [256, 8, 2048, 2048]);
    assert!(matches!(moe.router, Router::GroupedSigmoid { groups: 8, kept_groups: 4, scale: 2.5, .. }));

    assert_eq!(parse(&json!({"model_type": "kimi_k2"})).unwrap(), c);
    let for_mindie = |class| parse(&json!({"model_type": "deepseekv2", "architectures": [class]}));
    assert_eq!(for_mindie("DeepseekV3ForCausalLM").unwrap(), c);
    assert_refused(for_mindie("DeepseekV2ForCausalLM"), &["DeepseekV2ForCausalLM", "not supported"]);
    let direct = parse(&json!({"architectures": ["DeepseekV3ForCausalLM"], "q_lora_rank": null})).unwrap();
    assert_eq!(direct.latent.unwrap().query_rank, None);
}

#[test]
fn deepseek_options_that_change_the_maths_are_refused_by_name() {
    for (key, value) in [
        ("scoring_func", json!("softmax")),
        ("topk_method", json!("greedy")),
        ("moe_layer_freq", json!(2)),
        ("norm_topk_prob", json!(false)),
        ("n_group", json!(3)),
        ("n_group", json!(256)),
        ("topk_group", json!(9)),
        ("num_experts_per_tok", json!(129)),
        ("num_key_value_heads", json!(8)),
        ("qk_rope_head_dim", json!(63)),
        ("kv_lora_rank", json!(0)),
    ] {
        assert_refused(parse(&json!({"model_type": "deepseek_v3", key: value})), &["config.json", key]);
    }
}

#[test]
fn both_generations_of_keys_mean_the_same() {
    let old = changed(json!({"torch_dtype": "float16", "num_experts": 4, "rope_theta": 500, "rope_scaling": null}));
    let new = changed(json!({
        "dtype": "float16", "num_experts": null, "num_local_experts": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }));
    assert_eq!(old, new);
    assert_eq!((new.dtype, new.moe.unwrap().num_experts, new.rope.theta), (FloatType::F16, 4, 500.0));
}

#[test]
fn messy_files_read_as_clean_ones() {
    let messy = config_with(json!({
        "hidden_size": 6.0, "attention_bias": null, "quantization_config": null, "rope_scaling": {}, "备注": [1],
        "model_type": null, "architectures": ["Qwen3MoeForCausalLM"], "shared_expert_intermediate_size": 0,
        "sliding_window": 16, "use_sliding_window": false, "layer_types": ["full_attention", "full_attention"],
    }));
    let text = format!("\u{feff}\n{messy:#}\n\n").replace('\n', "\r\n");
    assert_eq!(Config::from_file(Folder::new().write("config.json", text)).unwrap(), changed(json!({})));
}

#[test]
fn sparse_layers_follow_the_step_and_the_list() {
    let config = changed(json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}));
    assert_eq!((0..8).filter(|&layer| config.is_sparse(layer)).collect::<Vec<_>>(), [1, 5]);
    assert_eq!(changed(json!({"num_experts": 0})).moe, None);
    assert_eq!(changed(json!({"mlp_only_layers": [0, 1]})).moe, None);
}

/// The figures are the `inv_freq` and `attention_scaling` of transformers 5.27.1's `LlamaRotaryEmbedding`.
#[test]
fn rope_matches_transformers() {
    let cases: [(Value, [f32; 4], f32); 6] = [
        (json!({"rope_theta": 500}), [1.0, 0.21147424, 0.04472136, 0.009457416], 1.0),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 3.0}}),
            [0.33333334, 0.033333335, 0.0033333332, 0.00033333336],
            1.0,
        ),
        (
            json!({"rope_theta": 7, "rope_parameters": {"rope_type": "yarn", "rope_theta": 100, "factor": 4.0, "original_max_position_embeddings": 256}}),
            [1.0, 0.25693506, 0.0625, 0.013834965],
            1.1386294,
        ),
        (
            json!({"rope_theta": 100, "rope_scaling": {"type": "yarn", "factor": 8.0, "truncate": false, "beta_fast": 64, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5}}),
            [1.0, 0.2435964, 0.047965076, 0.005976137],
            1.28254,
        ),
        (
            json!({"rope_theta": 100, "original_max_position_embeddings": 128, "rope_scaling": {"type": "yarn", "factor": null, "attention_factor": 1.5, "original_max_position_embeddings": 256}}),
            [1.0, 0.23717082, 0.049999997, 0.007905695],
            1.5,
        ),
        (
            json!({"rope_theta": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}}),
            [1.0, 0.24438459, 0.013042256, 0.0039528473],
            1.0,
        ),
    ];
    for (changes, frequencies, attention_factor) in cases {
        let rope = changed(changes).rope;
        assert_relative_eq!(rope.inverse_frequencies()[..], frequencies[..], epsilon = 0.0, max_relative = 2e-7);
        assert_eq!(rope.attention_factor(), attention_factor);
    }
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}});
    assert_eq!(changed(yarn).max_context, 1024);
}

#[test]
fn theta_outlives_the_block_that_held_it() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256});
    let saved = json!({"rope_type": "default", "rope_theta": 500});
    let expected = changed(json!({"rope_theta": 500, "rope_scaling": yarn}));
    assert_eq!(changed(json!({"rope_parameters": saved, "rope_scaling": yarn})), expected);
    assert_eq!(
        changed(json!({"rope_parameters": {"rope_theta": 7}, "rope_theta": 500, "rope_scaling": yarn})),
        expected
    );
    for (parameters, named) in [
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"full_attention": saved}), "rope_parameters.full_attention"),
    ] {
        assert_refused(parse(&config_with(json!({"rope_parameters": parameters, "rope_scaling": yarn}))), &[named]);
    }
}

/// vLLM's `YaRNScalingRotaryEmbedding` has `mscale = (0.1 ln(factor) + 1) * attn_factor`, and keeps
/// `(1 - ramp) * extrapolation_factor` of each frequency.
#[test]
fn yarn_takes_vllms_keys_and_skips_those_that_play_no_part() {
    let rope = |mut more: Value| {
        (more["rope_type"], more["factor"]) = (json!("yarn"), json!(4));
        changed(json!({"rope_scaling": more})).rope
    };
    assert_relative_eq!(rope(json!({"attn_factor": 0.8782488562869419})).attention_factor(), 1.0);
    assert_eq!(rope(json!({"attn_factor": 0.5, "apply_yarn_scaling": false})).attention_factor(), 0.5);
    assert_relative_eq!(
        rope(json!({"extrapolation_factor": 0})).inverse_frequencies()[..],
        [0.25, 0.025, 0.0025, 0.00025]
    );
    assert_eq!(rope(json!({"finetuned": true, "low_freq_factor": 1, "extrapolation_factor": 1})), rope(json!({})));
    let unscaled = json!({"rope_type": "default", "factor": 1.0, "original_max_position_embeddings": 64});
    assert_eq!(changed(json!({"rope_scaling": unscaled})), changed(json!({})));
}

#[test]
fn dual_chunk_attention_leaves_the_context_that_it_does_not_change() {
    let context = |chunks: Value| changed(json!({"dual_chunk_attention_config": chunks})).max_context;
    assert_eq!(context(json!({"chunk_size": 64, "local_size": 8})), 56);
    assert_eq!(context(json!({"chunk_size": 64, "local_size": 8, "original_max_position_embeddings": 32})), 32);
    assert_eq!(context(json!({"chunk_size": 4096, "local_size": 8})), 512);
}

#[test]
fn other_maths_and_impossible_values_are_refused_by_name() {
    for (changes, named) in [
        (json!({"model_type": "mixtral"}), "`model_type` = \"mixtral\""),
        (json!({"model_type": null}), "`model_type`"),
        (json!({"hidden_act": "gelu"}), "`hidden_act` = \"gelu\""),
        (json!({"torch_dtype": "int8"}), "`torch_dtype` = \"int8\""),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "`quantization_config.quant_method` = \"hqq\""),
        (json!({"shared_expert_intermediate_size": 64}), "`shared_expert_intermediate_size` = 64"),
        (json!({"use_qk_norm": false}), "`use_qk_norm`"),
        (json!({"qkv_bias": true}), "`qkv_bias`"),
        (json!({"mlp_bias": true}), "`mlp_bias`"),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"final_logit_softcapping": 30.0}), "`final_logit_softcapping`"),
        (json!({"clip_qkv": 8}), "`clip_qkv`"),
        (json!({"logit_scale": 0.5}), "`logit_scale`"),
        (json!({"dual_chunk_attention_config": {"chunk_size": 8}}), "`dual_chunk_attention_config.local_size`"),
        (json!({"use_sliding_window": true, "sliding_window": 16}), "`use_sliding_window`"),
        (json!({"model_type": "llama", "sliding_window": 16}), "`sliding_window` = 16"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "\"sliding_attention\" in `layer_types`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` = 0.5"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`rope_parameters.partial_rotary_factor`"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "`rope_scaling.type` = \"dynamic\""),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "\"longrope\""),
        (json!({"rope_scaling": {"type": "yarn", "factor": 2, "mrope_section": [1]}}), "`rope_scaling.mrope_section`"),
        (json!({"rope_scaling": {"factor": 2}}), "`rope_scaling.factor`"),
        (json!({"rope_scaling": {"type": "yarn"}}), "`rope_scaling.factor`"),
        (json!({"rope_theta": 0}), "`rope_theta`"),
        (json!({"hidden_size": 0}), "`hidden_size`"),
        (json!({"hidden_size": "6"}), "is \"6\", but must be a whole number"),
        (json!({"intermediate_size": 0}), "`intermediate_size`"),
        (json!({"num_hidden_layers": 1_000_000_000}), "is 1000000000"),
        (json!({"vocab_size": -1}), "`vocab_size`"),
        (json!({"num_key_value_heads": 3}), "a divisor of `num_attention_heads` (2)"),
        (json!({"head_dim": null}), "it comes to 3"),
        (json!({"num_experts_per_tok": 3}), "at most `num_experts` (2)"),
        (json!({"num_local_experts": 3}), "the same as `num_local_experts` (3)"),
        (json!({"decoder_sparse_step": 0}), "`decoder_sparse_step`"),
        (json!({"eos_token_id": "</s>"}), "`eos_token_id`"),
    ] {
        assert_refused(parse(&config_with(changes)), &["config.json", named]);
    }
}

#[test]
fn a_window_is_refused_only_if_a_layer_would_use_it() {
    let windowed = |first_layer: usize| {
        let window = json!({"model_type": "qwen3", "use_sliding_window": true, "sliding_window": 16, "max_window_layers": first_layer});
        parse(&config_with(window))
    };
    assert_refused(windowed(1), &["`use_sliding_window`"]);
    assert_eq!(windowed(2).unwrap(), changed(json!({"model_type": "qwen3"})));
}

#[test]
fn broken_files_are_explained() {
    let folder = Folder::new();
    assert_refused(Config::from_file(folder.path().join("config.json")), &["config.json is missing"]);
    assert_refused(Config::from_file(folder.path()), &["is not a regular file"]);
    for (content, problem) in [
        (&b"{\"model_type\": \n"[..], "line 2"),
        (b"", "is not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b"\xff\xfe{\0}\0", "is not UTF-8"),
    ] {
        assert_refused(Config::from_file(folder.write("config.json", content)), &["config.json", problem]);
    }
}
