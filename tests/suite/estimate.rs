//! `plan`'s estimates, against other engines' published runs, and its ranking.

use std::path::Path;

use ascend_llm::bench::Bench;
use ascend_llm::checkpoint::{IntType, Overrides};
use ascend_llm::plan::{Estimate, Plan, PublishedRuns};
use ascend_llm::{DraftMethod, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{self, TINY};
use crate::hybrid_fixture;

/// A Qwen3 config, from the sizes on its model card.
fn qwen3(name: &str) -> TempDir {
    let (size, is_w8a8) = name.strip_suffix(" W8A8").map_or((name, false), |size| (size, true));
    let [layers, hidden, heads, kv_heads, width] = match size {
        "1.7B" => [28, 2048, 16, 8, 6144],
        "8B" => [36, 4096, 32, 8, 12288],
        "32B" => [64, 5120, 64, 8, 25600],
        "30B" => [48, 2048, 32, 4, 768],
        "235B" => [94, 4096, 64, 4, 1536],
        _ => unreachable!(),
    };
    let mut config = json!({
        "model_type": "qwen3", "torch_dtype": "bfloat16", "vocab_size": 151936, "hidden_size": hidden,
        "num_hidden_layers": layers, "intermediate_size": width, "num_attention_heads": heads, "head_dim": 128,
        "num_key_value_heads": kv_heads, "max_position_embeddings": 40960, "tie_word_embeddings": size == "1.7B",
    });
    if kv_heads == 4 {
        let experts = json!({
            "model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width,
            "norm_topk_prob": true,
        });
        config.as_object_mut().unwrap().extend(experts.as_object().unwrap().clone());
    }
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    if is_w8a8 {
        // As msModelSlim quantises these models. The first layer and expert stand for all.
        let attention = ["q", "k", "v", "o"].map(|part| (format!("self_attn.{part}"), "W8A8"));
        let mlp = ["gate", "up", "down"].map(|part| match kv_heads {
            4 => (format!("mlp.experts.0.{part}"), "W8A8_DYNAMIC"),
            _ => (format!("mlp.{part}"), if part == "down" { "W8A8_DYNAMIC" } else { "W8A8" }),
        });
        let modules = attention.into_iter().chain(mlp);
        let kinds: Value = modules.map(|(path, kind)| (format!("model.layers.0.{path}_proj.weight"), kind)).collect();
        std::fs::write(dir.path().join("quant_model_description.json"), kinds.to_string()).unwrap();
    }
    dir
}

fn loaded(plan: Plan, [batch, prompt_tokens, new_tokens]: [usize; 3]) -> Plan {
    plan.batch(batch).prompt_tokens(prompt_tokens).new_tokens(new_tokens)
}

#[track_caller]
fn assert_within_30_percent_and_as_labelled(errors: &[f64], label: PublishedRuns) {
    let sizes = errors.iter().map(|error| error.abs());
    let (mean, worst) = (sizes.clone().sum::<f64>() / errors.len() as f64, sizes.fold(0.0, f64::max));
    assert!(worst <= 0.3, "{errors:?}");
    assert!(label.count == errors.len() && (label.mean_error - mean).abs() < 0.02, "the mean is {mean}");
    assert!((label.worst_error - worst).abs() < 0.02, "the worst is {worst}");
}

/// The fastest engine's milliseconds per token in each run. `docs/guide/plan.md` names the sources, and what is assumed
/// where they are silent.
#[test]
fn the_time_per_token_is_within_30_percent_of_published_runs_and_as_the_label_says() {
    let runs = [
        ("30B", "910B3", 4, [16, 3649, 1500], 18.6),
        ("30B W8A8", "910B3", 4, [16, 3649, 1500], 17.9),
        ("30B", "910B3", 8, [1, 512, 512], 11.7),
        ("30B", "910B3", 8, [16, 512, 512], 16.0),
        ("30B", "910B3", 8, [64, 512, 512], 25.1),
        ("30B", "910B3", 8, [200, 512, 512], 45.5),
        ("235B W8A8", "910B4", 8, [16, 2048, 1024], 50.0),
        ("235B W8A8", "910B4", 8, [16, 8192, 1024], 53.0),
        ("32B", "910B3", 8, [1, 512, 512], 12.8),
        ("32B", "910B3", 4, [48, 2048, 2048], 41.7),
        ("8B", "910B3", 8, [1, 64, 128], 9.9),
        ("8B", "910B3", 1, [1, 2048, 1024], 14.7),
        ("1.7B", "910B3", 1, [1, 2048, 1024], 5.6),
    ];
    let estimates = runs.map(|(model, chip, cards, load, published)| {
        let estimate =
            loaded(Plan::new(qwen3(model).path()).chip(chip).tensor_parallel(cards), load).estimate().unwrap();
        let Estimate { ttft_ms, tpot_ms, tokens_per_second, .. } = estimate;
        let error = tpot_ms / published - 1.0;
        println!(
            "{model}, {cards} x {chip}, {load:?}: {tpot_ms:.1} ms for {published} ({error:+.2}), \
             {ttft_ms:.0} ms to the first, {tokens_per_second:.0} tokens/s"
        );
        (error, estimate.published_runs)
    });
    assert_within_30_percent_and_as_labelled(&estimates.map(|(error, _)| error), estimates[0].1);
}

/// Tokens per second, from the sources in `docs/guide/plan.md`. Fit no constant to these.
#[test]
fn the_throughput_is_within_30_percent_of_held_out_runs_and_as_the_label_says() {
    let runs = [
        ("30B W8A8", "910_9391", 1, [45, 3500, 1500], 812.0),
        ("32B W8A8", "910_9391", 4, [76, 3500, 1500], 1249.0),
        ("32B W8A8", "910B3", 4, [72, 3500, 1500], 1065.0),
        ("8B", "910_9391", 1, [40, 128, 100], 1514.0),
        ("30B", "910B3", 2, [1, 3000, 500], 90.2),
    ];
    let estimates = runs.map(|(model, chip, cards, load, published)| {
        let estimate =
            loaded(Plan::new(qwen3(model).path()).chip(chip).tensor_parallel(cards), load).estimate().unwrap();
        println!("{model}, {cards} x {chip}, {load:?}: {:.0} tokens/s for {published}", estimate.tokens_per_second);
        (estimate.tokens_per_second / published - 1.0, estimate.held_out_runs)
    });
    assert_within_30_percent_and_as_labelled(&estimates.map(|(error, _)| error), estimates[0].1);
}

#[test]
fn the_step_that_is_priced_is_the_one_that_the_engine_runs() {
    let hybrid = hybrid_fixture::write(hybrid_fixture::Kind::Moe);
    for (model, ranks) in [(Path::new(TINY), 1), (Path::new(TINY), 2), (hybrid.path(), 1)] {
        let engine = || Engine::builder(model).tensor_parallel(ranks);
        let step = loaded(Plan::for_engine(&engine()), [3, 9, 4]).estimate().unwrap().decode_step;
        let kernels = step.iter().filter(|cost| !cost.operator.starts_with("Hccl"));
        let priced = kernels.map(|cost| cost.calls).sum::<usize>() as f64;
        let run = Bench::new().batch(3).prompt_tokens(9).new_tokens(4).dry_run(true).run(engine()).unwrap();
        // A step that is launched ahead also fetches its tokens from the one before.
        let unpriced = run.per_decode_step.unwrap().kernels - priced;
        assert!((0.0..=2.0).contains(&unpriced), "{unpriced} kernels more than {priced} on {ranks} ranks");
    }
}

#[test]
fn the_three_figures_agree_and_others_prompts_slow_a_request() {
    let model = qwen3("1.7B");
    let estimate = |load| loaded(Plan::new(model.path()), load).estimate().unwrap();
    let (alone, crowded) = (estimate([1, 20_000, 100]), estimate([16, 20_000, 100]));
    assert!((alone.tpot_ms / alone.decode_step_ms - 1.0).abs() < 1e-9);
    assert!(crowded.tpot_ms > 1.2 * crowded.decode_step_ms && crowded.ttft_ms > 8.0 * alone.ttft_ms, "{crowded}");
    for estimate in [alone, crowded] {
        let seconds = (estimate.ttft_ms + 99.0 * estimate.tpot_ms) / 1e3;
        assert!((estimate.tokens_per_second * seconds / (100 * estimate.load.batch) as f64 - 1.0).abs() < 1e-9);
    }
    let prefill_alone = estimate([3, 100, 1]);
    assert!(prefill_alone.tpot_ms.is_finite() && prefill_alone.tokens_per_second > 0.0);
}

#[test]
fn an_eager_engine_waits_for_its_host() {
    let tpot = |eager| Plan::for_engine(&Engine::builder(TINY).eager(eager)).estimate().unwrap().tpot_ms;
    assert!(tpot(true) > 3.0 * tpot(false));
}

#[test]
fn a_round_of_drafts_is_priced_with_its_head() {
    let round =
        |builder: ascend_llm::EngineBuilder| Plan::for_engine(&builder).batch(2).estimate().unwrap().speculation;
    assert!(round(Engine::builder(TINY)).is_none());
    let lookup = round(Engine::builder(TINY).speculate(3)).unwrap();
    let head = round(Engine::builder(TINY).draft_model(common::repository_path("test-data/tiny-eagle3"))).unwrap();
    assert_eq!((lookup.drafts, head.drafts), (3, 3));
    assert!(head.round_ms > 1.3 * lookup.round_ms, "{lookup:?}, {head:?}");
    // Four rows read the same weights as one.
    let large = round(Engine::builder(qwen3("1.7B").path()).speculate(3)).unwrap();
    assert!(large.break_even_tokens > 1.0 && large.break_even_tokens < 1.2, "{large:?}");
}

#[test]
fn a_hybrid_needs_a_recurrent_state_for_each_request() {
    let model = hybrid_fixture::write(hybrid_fixture::Kind::Moe);
    // Each of the two layers' states then takes 2 MiB or more.
    for (key, size) in [("num_key_heads", 16), ("num_value_heads", 64), ("key_head_dim", 128), ("value_head_dim", 128)]
    {
        common::edit_config(model.path(), &format!("linear_{key}"), size);
    }
    let report = |share| {
        let engine = Engine::builder(model.path()).kv_blocks(8).memory_utilization(share);
        loaded(Plan::for_engine(&engine.speculate(2).draft_method(DraftMethod::Lookup)), [2, 20, 10]).run().unwrap()
    };
    let (roomy, cramped) = (report(0.9), report(0.001));
    assert!(
        roomy.fits && roomy.state_slots > 2 && roomy.state_bytes_per_device >= roomy.state_slots * (4 << 20),
        "{roomy}"
    );
    assert!(!cramped.fits && (cramped.kv_blocks, cramped.state_slots) == (Some(8), 1), "{cramped}");
    let estimate = roomy.estimate.unwrap();
    let rule = estimate.decode_step.iter().find(|cost| cost.operator.contains("GatedDeltaRule")).unwrap();
    // Two states are read and written in each of two layers, and not all the slots.
    assert!((50.0..100.0).contains(&rule.microseconds) && estimate.speculation.is_some(), "{rule:?}");
}

#[test]
fn a_load_is_what_must_fit_unless_a_context_is_given() {
    let plan = loaded(Plan::new(TINY), [2, 100, 50]);
    assert_eq!(plan.run().unwrap().context, 150);
    let within = |context| plan.clone().overrides(Overrides::new().max_context(context)).run();
    assert_eq!(within(300).unwrap().context, 300);
    assert!(within(149).unwrap_err().to_string().contains("more than the context of 149"));
    assert!(Plan::new(TINY).run().unwrap().estimate.is_none());
}

#[test]
fn a_ranking_has_every_choice_that_fits_and_no_other() {
    let ranking = loaded(Plan::new(TINY), [6, 100, 50]).rank(4).unwrap();
    // Five layouts in three types.
    assert_eq!(ranking.choices.len(), 15, "{ranking}");
    assert!(ranking.choices.iter().all(|choice| choice.replicas * choice.layout.tensor_parallel == 4));
    assert!(ranking.choices.is_sorted_by(|a, b| a.estimate.tokens_per_second >= b.estimate.tokens_per_second));
    let pair = ranking.choices.iter().find(|choice| choice.to_string() == "--tp 2 --data-parallel-size 2").unwrap();
    let one = loaded(Plan::new(TINY).tensor_parallel(2), [3, 100, 50]).estimate().unwrap();
    assert_eq!((pair.estimate.tpot_ms, pair.estimate.tokens_per_second), (one.tpot_ms, 2.0 * one.tokens_per_second));

    // 16 GB in bf16, and 40,960 tokens take 6 GB.
    let model = qwen3("8B");
    let types = |batch| {
        let ranking = Plan::new(model.path()).chip("910B4").batch(batch).rank(1).unwrap();
        ranking.choices.iter().map(|choice| choice.quantize).collect::<Vec<_>>()
    };
    let fitting = types(2);
    assert!(fitting.len() == 2 && fitting.contains(&Some(IntType::Int8)) && !fitting.contains(&None), "{fitting:?}");
    assert_eq!(types(6), []);
}

#[cfg(feature = "cli")]
mod command {
    use std::process::Command;

    use super::*;
    use crate::cli::Run;

    fn plan(flags: &[&str]) -> Run {
        Command::new(env!("CARGO_BIN_EXE_ascend-llm")).arg("plan").args(flags).output().unwrap().into()
    }

    #[test]
    fn an_estimate_is_labelled_as_one() {
        let flags = ["--model", TINY, "--prompt-tokens", "100", "--new-tokens", "20", "--kv-blocks", "7"];
        let report = plan(&[&flags[..], &["--json"]].concat()).json();
        let estimate = &report["estimate"];
        assert!(["ttft_ms", "tpot_ms", "tokens_per_second"].iter().all(|key| estimate[key].as_f64() > Some(0.0)));
        assert_eq!(report["kv_blocks"], 7);
        let label = estimate["label"].as_str().unwrap();
        assert!(label.starts_with("This is an estimate") && label.contains("published runs"), "{label}");
        assert!(plan(&flags).succeeds().stdout.contains(label));
    }

    #[test]
    fn the_command_for_the_best_choice_carries_the_flags_and_survives_a_shell() {
        let dir = tempfile::tempdir().unwrap();
        let model = dir.path().join("it's $HOME");
        std::fs::create_dir(&model).unwrap();
        let config = model.join("config.json");
        std::fs::copy(format!("{TINY}/config.json"), &config).unwrap();
        let flags = ["--cards", "2", "--batch", "4", "--quantize", "int8", "--context", "256", "--max-batch", "1"];
        let ranking = plan(&[&["--model", config.to_str().unwrap(), "--json"], &flags[..]].concat()).json();
        assert_eq!(ranking["choices"][0]["command"], ranking["command"]);
        let script = format!("printf '%s\\n' {}", ranking["command"].as_str().unwrap());
        let words = Run::from(Command::new("sh").args(["-c", &script]).output().unwrap()).stdout;
        let flags =
            "--tp 1 --data-parallel-size 2 --quantize int8 --max-model-len 256 --max-batch 2".replace(' ', "\n");
        assert_eq!(words, format!("ascend-llm\nserve\n--model\n{}\n{flags}\n", model.display()));
    }

    #[test]
    fn a_file_without_times_is_refused_with_the_way_to_make_one() {
        let refused = plan(&["--model", TINY, "--timings", &format!("{TINY}/config.json")]);
        assert!(refused.status == Some(1) && refused.stderr.contains("doctor --full --out"), "{}", refused.stderr);
    }
}
