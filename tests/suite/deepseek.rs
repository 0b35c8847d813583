//! A whole DeepSeek-V3 model, whose weights come from a formula. `test-data/README.md` describes its references.

use std::path::{Path, PathBuf};

use acl_cpu::Profile;
use ascend_llm::acl::Stream;
use ascend_llm::checkpoint::{Checkpoint, Router};
use ascend_llm::model::{BLOCK_SIZE, Model};
use half::bf16;

use crate::checkpoint_fixture::Folder;
use crate::engine::{assert_same_up_to_a_tie, builder, greedy, run, run_together};
use crate::random_model::random_ids;
use crate::{accuracy, common, scheduling, seeded, sharding};

const VOCAB: u32 = 128;

pub fn data(name: &str) -> PathBuf {
    common::repository_path("test-data/seeded-deepseek").join(name)
}

pub fn model() -> Folder {
    model_with(|_, _| {})
}

/// `edit` is given each tensor's name and values.
pub fn model_with(edit: impl Fn(&str, &mut [f32])) -> Folder {
    seeded::write(&data("model.json"), edit)
}

pub fn has_latent_attention(model: &Path) -> bool {
    Checkpoint::open(model).unwrap().config().latent.is_some()
}

/// A copy of `model` in which every token takes every expert.
///
/// Short and long steps round differently, most of all in latent attention. This can flip a near-tie between experts,
/// which moves the logits by far more than rounding does, so greedy runs of two schedules could part where no two tokens
/// tie.
pub fn without_expert_ties(model: &Path) -> tempfile::TempDir {
    let copy = common::copy_of(model);
    if let Some(moe) = Checkpoint::open(model).unwrap().config().moe.as_ref() {
        common::edit_config(copy.path(), "num_experts_per_tok", moe.num_experts);
        if let Router::GroupedSigmoid { groups, .. } = moe.router {
            common::edit_config(copy.path(), "topk_group", groups);
        }
    }
    copy
}

#[test]
fn it_agrees_with_transformers() {
    accuracy::check_on_every_profile(model().path(), &data("reference.json"), "seeded DeepSeek");
}

#[test]
fn it_agrees_with_transformers_on_2_ranks() {
    for expert_parallel in [false, true] {
        let options = common::strict_options().profile(Profile::Current);
        sharding::check(model().path(), &data("reference.json"), usize::MAX, 2, expert_parallel, options);
    }
}

#[test]
fn the_cache_takes_576_values_per_token_per_layer_on_every_rank() {
    let (folder, block_bytes) = (model(), 2 * BLOCK_SIZE * 576 * size_of::<bf16>());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(checkpoint.config().num_layers, 2);
    let options = || common::strict_options().profile(Profile::Current);

    let device = common::cpu_device(options());
    let model = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
    let in_use = || {
        let used = device.cpu.as_ref().unwrap().memory_use()[0];
        used.bytes_in_use - used.padding_bytes
    };
    let (before, _cache) = (in_use(), model.new_cache(64).unwrap());
    assert_eq!(in_use() - before, 64 * block_bytes);
    assert_eq!(model.cache_block_bytes(), block_bytes);

    let on_ranks = common::with_cpu_devices(options(), 2, |devices, _| {
        sharding::on_ranks(devices, |stream, ranks| sharding::load(stream, &checkpoint, ranks).cache_block_bytes())
    });
    assert_eq!(on_ranks, [block_bytes; 2]);
}

#[test]
fn greedy_output_is_the_same_cached_chunked_preempted_and_speculated() {
    scheduling::check_no_schedule_changes_the_output(without_expert_ties(model().path()).path());
}

/// Between them they see more tokens than the cache holds. Some add few enough to attend in latent space.
#[test]
fn many_sharers_of_a_prefix_in_a_small_cache_get_the_tokens_that_they_get_alone() {
    let (device, folder, prefix) = (
        common::device_with_memory(common::ROOMY),
        without_expert_ties(model().path()),
        random_ids(0, 2 * BLOCK_SIZE, VOCAB),
    );
    let requests = [1, 40, 17, 16, 3, 90, 25, 2, 60, 33]
        .map(|own| greedy([prefix.clone(), random_ids(own as u64, own, VOCAB)].concat(), 8));
    let plain = builder(folder.path(), &device).prefix_cache(false).eager(true).build().unwrap();
    let alone = requests.clone().map(|request| run(&plain, request));
    for (blocks, draft) in [(12, 0), (12, 3), (5, 0)] {
        let engine = builder(folder.path(), &device).kv_blocks(blocks).speculate(draft).build().unwrap();
        run(&engine, requests[0].clone());
        for (alone, shared) in alone.iter().zip(run_together(&engine, &requests)) {
            assert_eq!(shared.cached_tokens, prefix.len());
            assert_same_up_to_a_tie(&plain, alone, &shared);
        }
    }
}

#[test]
fn graphs_give_the_same_tokens_as_eager_steps() {
    check_graph_replay(model().path(), VOCAB);
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn graphs_of_the_random_models_give_the_same_tokens_as_eager_steps() {
    let models = Vec::from_iter(common::random_models().into_iter().filter(|dir| has_latent_attention(dir)));
    assert!(models.len() >= 3, "{models:?}");
    models.iter().for_each(|dir| check_graph_replay(dir, 512));
}

pub fn check_graph_replay(dir: &Path, vocab: u32) {
    let [(replayed, replays), (eager, _)] = [false, true].map(|eager| {
        let device = common::cpu_device(common::strict_options().profile(Profile::Current).memory(common::ROOMY));
        let engine = builder(dir, &device).eager(eager).build().unwrap();
        // The batch shrinks from three to one, and a sequence crosses into a second block.
        let requests = [(3, 6), (40, 10), (120, 16)].map(|(prompt, new): (u32, usize)| {
            greedy(Vec::from_iter((0..prompt).map(|at| (at * at * 31 + prompt) % vocab)), new)
        });
        let tokens = Vec::from_iter(run_together(&engine, &requests).into_iter().map(|done| done.token_ids));
        (tokens, device.cpu.as_ref().unwrap().counters().graph_replays)
    });
    assert_eq!(replayed, eager, "{}", dir.display());
    assert!(replays >= 10, "{}: {replays} replays", dir.display());
}
