//! A whole model in each quantised format, against transformers running the dequantised weights.

use std::path::{Path, PathBuf};

use acl_cpu::Profile;
use ascend_llm::{Engine, Request};

use crate::{accuracy, common, sharding};

/// Runs `check` on every folder that `scripts/make_quantised_models.py` wrote, and names all that fail.
fn for_each_model(check: impl Fn(&Path, &str) + std::panic::RefUnwindSafe) {
    let models: Vec<PathBuf> = common::folders_in("ASCEND_LLM_QUANTISED_MODELS");
    assert!(models.len() >= 11, "{models:?}");
    let names = models.iter().map(|dir| (dir, dir.file_name().unwrap().to_str().unwrap()));
    let failed = names.filter(|&(dir, name)| std::panic::catch_unwind(|| check(dir, name)).is_err());
    assert_eq!(failed.map(|(_, name)| name).collect::<Vec<_>>(), [""; 0], "these models failed");
}

#[test]
#[ignore = "needs the output of scripts/make_quantised_models.py in ASCEND_LLM_QUANTISED_MODELS"]
fn every_format_agrees_with_transformers() {
    for_each_model(|dir, name| {
        let reference = dir.join("reference.json");
        accuracy::check_against_transformers(&common::device(), dir, &reference, name);
        for profile in [Profile::Cann8_1, Profile::Next] {
            let options = common::strict_options().profile(profile).strict(profile == Profile::Cann8_1);
            let label = format!("{name}, {profile}");
            accuracy::check_against_transformers(&common::cpu_device(options), dir, &reference, &label);
        }
    });
}

fn check_ranks(expert_parallel: bool) {
    for_each_model(|dir, _| {
        for ranks in [2, 4] {
            let options = common::strict_options().strict((ranks == 4) != expert_parallel);
            sharding::check(dir, &dir.join("reference.json"), usize::MAX, ranks, expert_parallel, options);
        }
    });
}

#[test]
#[ignore = "needs the output of scripts/make_quantised_models.py in ASCEND_LLM_QUANTISED_MODELS"]
fn every_format_agrees_on_tensor_parallel_ranks() {
    check_ranks(false);
}

#[test]
#[ignore = "needs the output of scripts/make_quantised_models.py in ASCEND_LLM_QUANTISED_MODELS"]
fn every_format_agrees_on_expert_parallel_ranks() {
    check_ranks(true);
}

#[test]
#[ignore = "needs the output of scripts/make_quantised_models.py in ASCEND_LLM_QUANTISED_MODELS"]
fn every_format_gives_the_same_tokens_from_graphs_as_eagerly() {
    for_each_model(|dir, name| {
        let [(replayed, replays), (eager, _)] = [false, true].map(|eager| {
            let device = common::cpu_device(common::strict_options().profile(Profile::Current));
            let engine = Engine::builder(dir).on_device(device.clone()).kv_blocks(8).eager(eager).build().unwrap();
            // The batch shrinks from three to one, and a sequence crosses into a second block.
            let generations = [(3, 6), (40, 10), (120, 16)].map(|(prompt, new): (u32, usize)| {
                let ids: Vec<u32> = (0..prompt).map(|at| (at * at * 31 + prompt) % 512).collect();
                engine.submit(Request::ids(ids).temperature(0.0).ignore_eos(true).max_tokens(new)).unwrap()
            });
            let tokens = generations.map(|generation| generation.wait().unwrap().token_ids);
            (tokens, device.cpu.as_ref().unwrap().counters().graph_replays)
        });
        assert_eq!(replayed, eager, "{name}");
        assert!(replays >= 10, "{name}: {replays} replays");
    });
}
