//! `plan`, against a real run and against sizes worked out from the configs.

use std::process::Command;

use ascend_llm::plan::Plan;
use ascend_llm::{Engine, Request};
use serde_json::{Value, json};

use crate::common::{self, TINY};

fn assert_within_two_percent(planned: usize, real: usize) {
    assert!(planned.abs_diff(real) * 50 <= real, "planned {planned} bytes, but {real} are right");
}

#[test]
fn memory_figures_are_those_of_a_real_run() {
    let builder = Engine::builder(TINY).max_model_len(2048).max_batch(1);
    let report = Plan::for_engine(&builder).run().unwrap();

    // Large enough to be asked for a card's workspaces.
    let device = common::cpu_device(acl_cpu::Options::default().memory(2 << 30));
    let counters = || device.cpu.as_ref().unwrap().counters();
    let engine = builder.on_device((*device).clone()).build().unwrap();
    let loaded = counters().bytes_in_use;
    // The engine adds one block for padding rows, and each of the eight buffers then just exceeds half a page.
    assert_eq!(report.kv_blocks, Some(16));
    let model = report.weight_bytes_per_device + report.table_bytes_per_device + report.padding_bytes_per_device;
    assert_within_two_percent(model + 8 * (2 << 20), loaded);
    assert_within_two_percent(
        report.weight_bytes_per_device,
        std::fs::metadata(format!("{TINY}/model.safetensors")).unwrap().len() as usize,
    );

    let request = Request::ids(vec![7; 2044]).temperature(0.0).ignore_eos(true).max_tokens(4);
    engine.submit(request).unwrap().wait().unwrap();
    assert_within_two_percent(report.activation_bytes_per_device, counters().peak_bytes - loaded);
    assert!(report.activation_bytes_per_device <= report.activation_reserve_bytes_per_device);
}

#[test]
fn a_default_engine_takes_the_cache_that_was_planned() {
    let model = common::copy_of_tiny();
    common::edit_config(model.path(), "max_position_embeddings", 1 << 16);
    let report = Plan::new(model.path()).chip("910B4").run().unwrap();
    let card = common::cpu_device(acl_cpu::Options::default().dry_run(true).chip("910B4").unwrap());
    let engine = Engine::builder(model.path()).on_device((*card).clone()).build().unwrap();
    let blocks = engine.stats().free_blocks;
    assert_eq!(report.kv_blocks, Some(blocks), "{report}");
    assert_eq!(report.kv_room_bytes_per_device, blocks * 128 * report.kv_bytes_per_token_per_device);
}

/// The free memory is worked out from torch_npu's 60.96 GiB and CANN's pages, apart from our code.
#[test]
fn qwen3_30b_on_one_card_has_no_room_for_its_context_but_takes_long_steps() {
    let dir = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "qwen3_moe", "torch_dtype": "bfloat16", "vocab_size": 151936, "hidden_size": 2048,
        "num_hidden_layers": 48, "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 32768, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": true, "tie_word_embeddings": false,
    });
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    let report = Plan::new(dir.path()).run().unwrap();
    let held = report.weight_bytes_per_device + report.table_bytes_per_device + report.padding_bytes_per_device;
    assert_within_two_percent(report.memory_bytes_per_device - held, 3780 << 20);
    assert!(!report.fits && (14_700..21_500).contains(&(report.kv_blocks.unwrap() * 128)), "{report}");
    // A token reads the 3.35 billion active weights less the embedding's 0.31, and the cache of its context.
    assert_within_two_percent((1.6e12 / report.tokens_per_second_ceiling) as usize, 6_080_000_000 + 32768 * 48 * 2048);

    let report =
        Plan::for_engine(&Engine::builder(dir.path()).max_model_len(4096).max_step_tokens(8192)).run().unwrap();
    assert!(report.fits, "{report}");
}

#[test]
fn not_fitting_is_an_answer_that_names_the_smallest_layout() {
    let dir = tempfile::tempdir().unwrap();
    let mut config: Value = serde_json::from_slice(&std::fs::read(format!("{TINY}/config.json")).unwrap()).unwrap();
    // 4 layers of 8 experts of three such matrices are 103 GB.
    config["hidden_size"] = json!(16384);
    config["moe_intermediate_size"] = json!(32640);
    let path = dir.path().join("large.json");
    std::fs::write(&path, config.to_string()).unwrap();

    let plan = |flags: &[&str]| {
        Command::new(env!("CARGO_BIN_EXE_ascend-llm"))
            .args(["plan", "--context", "64", "--model"])
            .arg(&path)
            .args(flags)
            .output()
            .unwrap()
    };
    let output = plan(&["--json"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["fits"], false);
    assert_eq!(report["smallest_layout_that_fits"], json!({"tensor_parallel": 2, "expert_parallel": false}));
    assert!(
        String::from_utf8(plan(&["--chip", "910B4"]).stdout)
            .unwrap()
            .contains("the smallest layout that does is --tp 4")
    );

    for (flags, cause) in [(["--tp", "3"], "rank counts: 1, 2, 4"), (["--chip", "910B"], "has no bf16")] {
        let output = plan(&flags);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}

#[test]
fn deepseek_v3_at_full_size_breaks_no_contract_and_caches_576_values_a_layer() {
    let dir = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "deepseek_v3", "torch_dtype": "bfloat16", "vocab_size": 129280, "hidden_size": 7168,
        "num_hidden_layers": 61, "first_k_dense_replace": 3, "intermediate_size": 18432, "num_nextn_predict_layers": 1,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 163840,
        "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "num_experts_per_tok": 8,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0,
        },
    });
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    // transformers counts 671 billion parameters. Every rank holds the routers and the projections to the latents.
    let (parameters, copied) = (671_026_404_352, 58 * 256 * 7168 + 61 * (1536 + 576) * 7168);
    for (ranks, expert_parallel) in [(16, false), (32, true)] {
        let report = Plan::new(dir.path()).tensor_parallel(ranks).expert_parallel(expert_parallel).run().unwrap();
        assert_within_two_percent(report.weight_bytes_per_device, 2 * ((parameters - copied) / ranks + copied));
        assert_eq!(report.kv_bytes_per_token_per_device, 61 * 576 * 2);
        assert!(report.activation_bytes_per_device <= report.activation_reserve_bytes_per_device, "{report}");
        assert_eq!(report.fits, ranks == 32, "{report}");
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn the_released_models_break_no_contract_at_full_size() {
    // Parameters and layers as Qwen's model cards give them, and the KV heads that a rank is left with.
    let models = [
        ("Qwen3-30B-A3B", 30.5e9, 48, &[(1, 4), (2, 2), (4, 1)][..]),
        ("Qwen3-235B-A22B", 235e9, 94, &[(8, 1), (16, 1)]),
        ("Qwen3-Coder-480B-A35B-Instruct", 480e9, 62, &[(16, 1)]),
    ];
    for (name, parameters, layers, layouts) in models {
        for (&(ranks, kv_heads), expert_parallel) in layouts.iter().flat_map(|layout| [(layout, false), (layout, true)])
        {
            let plan = Plan::new(common::repository_path("../shared/checkpoints").join(name));
            let report = plan.tensor_parallel(ranks).expert_parallel(expert_parallel).run().unwrap();
            assert_within_two_percent(report.weight_bytes_per_device, (2.0 * parameters) as usize / ranks);
            assert_eq!(report.kv_bytes_per_token_per_device, layers * kv_heads * 2 * 128 * 2);
            assert!(report.operator_calls_per_step <= 17 * layers as u64 + 8, "{name}: {report}");
            // A card that the weights nearly fill keeps its steps small.
            let step_tokens = if report.weight_bytes_per_device > 55_000_000_000 { 2048 } else { 8192 };
            assert_eq!((report.prefill.tokens, report.decode.hidden_copies), (step_tokens, 0), "{name} on {ranks}");
            if ranks == 8 {
                let engine = Engine::builder(common::repository_path("../shared/checkpoints").join(name));
                let plan = Plan::for_engine(&engine.max_step_tokens(8192));
                assert!(plan.tensor_parallel(8).expert_parallel(expert_parallel).run().unwrap().kv_blocks > Some(1));
            }
            assert!(ranks == 1 || report.decode.collective_calls >= 2 * layers as u64);
        }
    }
}
