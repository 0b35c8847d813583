//! The kernels that a step is made of, and the settings that follow from the device.

use std::path::Path;

use acl_cpu::{Options, Profile};
use ascend_llm::acl::{Device, Stream};
use ascend_llm::bench::Bench;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::{BLOCK_SIZE, Batch, Model};
use ascend_llm::{Engine, EngineBuilder, Request};

use crate::common::{self, TINY};

/// Older releases lack the fused operators.
fn current() -> Options {
    common::strict_options().profile(Profile::Current)
}

fn builder(model: &Path, devices: &[Device]) -> EngineBuilder {
    Engine::builder(model).on_devices(devices.to_vec())
}

#[test]
fn a_moe_layer_of_a_batch_takes_17_kernels_on_one_rank_and_on_two() {
    let two_layers = common::tiny_with_two_layers();
    for (ranks, eager) in [(1, true), (1, false), (2, true), (2, false)] {
        let [of_four, of_two] = [Path::new(TINY), two_layers.path()].map(|model| {
            common::with_cpu_devices(current(), ranks, |devices, instance| {
                let bench = Bench::new().prompt_tokens(1).new_tokens(3).batch(16);
                let step = bench.run(builder(model, devices).eager(eager)).unwrap().per_decode_step.unwrap();
                let seen = instance.counters();
                assert_eq!(seen.aiv_collective_calls, seen.collective_calls);
                assert_eq!(seen.collective_calls > 0, ranks > 1);
                step.kernels
            })
        });
        assert_eq!((of_four - of_two) / 2.0, 17.0, "{ranks} rank(s), eager: {eager}");
    }
}

/// Scoring is a prefill, which takes neither decode kernel.
#[test]
fn a_sequence_that_grows_long_changes_graphs_and_keeps_its_probabilities() {
    const NEW: usize = 12;
    let device = common::cpu_device(current());
    let model = common::tiny_with_two_layers();
    let engine = builder(model.path(), std::slice::from_ref(&device)).kv_blocks(9).build().unwrap();
    let prompt: Vec<u32> = (0..1019).map(|at| at * 37 % 700).collect();
    let request = Request::ids(prompt.clone()).temperature(0.0).ignore_eos(true).max_tokens(NEW).logprobs(0);
    let generated = engine.submit(request).unwrap().wait().unwrap();
    // One step is the prompt's, and one captures each of the two graphs.
    assert_eq!(device.counters().graph_replays as usize, NEW - 3);

    let scored = engine.score(Request::ids([prompt, generated.token_ids].concat())).unwrap().logprobs;
    for (generated, scored) in generated.logprobs.iter().zip(&scored[scored.len() - NEW..]) {
        assert!((generated.logprob - scored).abs() < 0.05, "{generated:?} against {scored}");
    }
}

#[test]
fn long_sequences_may_share_more_blocks_than_the_cache_has() {
    let device = common::cpu_device(current());
    let checkpoint = Checkpoint::open(TINY).unwrap();
    let model = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {}).unwrap();
    let mut batch = Batch::new();
    for own in [8, 9] {
        batch.push(&[7], 8 * BLOCK_SIZE, &[0, 1, 2, 3, 4, 5, 6, 7, own], 1);
    }
    let [tight, roomy] =
        [10, 18].map(|blocks| model.forward(&batch, &mut model.new_cache(blocks).unwrap()).unwrap().to_f32().unwrap());
    assert!(common::relative_l2(&tight, &roomy) < 1e-2);
}

#[test]
fn steps_grow_only_where_that_costs_little_of_the_cache() {
    let build = |megabytes: usize, adjust: fn(EngineBuilder) -> EngineBuilder| {
        let device = common::cpu_device(current().dry_run(true).memory(megabytes << 20));
        let engine = adjust(builder(Path::new(TINY), std::slice::from_ref(&device))).build().unwrap();
        (engine.max_step_tokens(), engine.kv_blocks())
    };
    let mut sizes = Vec::new();
    for megabytes in [768, 1024, 1536, 2048, 4096] {
        let (tokens, blocks) = build(megabytes, |builder| builder);
        let (asked, with_small_steps) = build(megabytes, |builder| builder.max_step_tokens(2048));
        assert!(asked == 2048 && 10 * blocks >= 9 * with_small_steps, "{blocks} of {with_small_steps} blocks");
        sizes.push(tokens);
    }
    assert!(sizes.is_sorted() && (sizes[0], sizes[4]) == (2048, 8192), "{sizes:?}");
    assert_eq!(build(1024, |builder| builder.kv_blocks(4)), (8192, 4));

    // Those dry runs stand for a card.
    let device = common::cpu_device(current().memory(1024 << 20));
    let engine = builder(Path::new(TINY), std::slice::from_ref(&device)).kv_blocks(4).build().unwrap();
    assert_eq!(engine.max_step_tokens(), 2048);
}
