//! A whole model in each quantised format, against transformers running the dequantised weights.

use std::path::{Path, PathBuf};

use ascend_llm::checkpoint::Checkpoint;

use crate::{accuracy, common, deepseek, sharding};

/// Runs `check` on every folder that `scripts/make_quantised_models.py` wrote, and names all that fail.
fn for_each_model(check: impl Fn(&Path, &str) + std::panic::RefUnwindSafe) {
    let models: Vec<PathBuf> = common::folders_in("ASCEND_LLM_QUANTISED_MODELS");
    assert!(models.len() >= 15, "{models:?}");
    let names = models.iter().map(|dir| (dir, dir.file_name().unwrap().to_str().unwrap()));
    let failed = names.filter(|&(dir, name)| std::panic::catch_unwind(|| check(dir, name)).is_err());
    assert_eq!(failed.map(|(_, name)| name).collect::<Vec<_>>(), [""; 0], "these models failed");
}

#[test]
#[ignore = "needs the output of scripts/make_quantised_models.py in ASCEND_LLM_QUANTISED_MODELS"]
fn every_format_agrees_with_transformers() {
    for_each_model(|dir, name| accuracy::check_on_every_profile(dir, &dir.join("reference.json"), name));
}

fn check_ranks(expert_parallel: bool) {
    for_each_model(|dir, _| {
        // Four ranks cut inside scale groups, which is the same in a hybrid.
        let is_hybrid = Checkpoint::open(dir).unwrap().config().linear.is_some();
        for ranks in [2, 4].into_iter().filter(|&ranks| ranks == 2 || !is_hybrid) {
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
    for_each_model(|dir, _| deepseek::check_graph_replay(dir, 512));
}
