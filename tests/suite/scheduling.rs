//! The prefix cache, speculation and the queue change how soon a request ends, and nothing else.

use std::path::Path;
use std::thread;

use acl_cpu::Profile;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::{Completion, Engine, Error, FinishReason, Request};

use crate::checkpoint_fixture::assert_refused;
use crate::common::{self, TINY};
use crate::deepseek::without_expert_ties;
use crate::engine::{assert_same_up_to_a_tie, builder, endless, eventually, greedy, run, run_together};
use crate::random_model::{random_ids, random_model};

/// So few that every pair of tokens soon repeats, which makes for many drafts, right and wrong.
const VOCAB: u32 = 8;

pub fn check_no_schedule_changes_the_output(model: &Path) {
    let device = common::device_with_memory(common::ROOMY);
    let plain = builder(model, &device).prefix_cache(false).build().unwrap();
    let [a, b, c] = [1, 2, 3].map(|seed| random_ids(seed, 128, VOCAB));
    let prompts = [
        [&a[..], &b].concat(),
        [&c[..], &b, &a[..5]].concat(),
        [&a[..], &b, &c[..120]].concat(),
        a[..120].to_vec(),
        [&a[..], &c[..118]].concat(),
    ];
    let requests = prompts.map(|prompt| greedy(prompt, 24));
    let alone = requests.clone().map(|request| run(&plain, request));
    assert!(alone.iter().all(|completion| completion.cached_tokens == 0));
    let check = |completions: &[Completion]| {
        alone.iter().zip(completions).for_each(|(alone, other)| assert_same_up_to_a_tie(&plain, alone, other));
    };

    let cached = builder(model, &device).kv_blocks(16).build().unwrap();
    for expected in [[0, 0, 256, 0, 128], [128, 256, 256, 0, 128]] {
        let completions = requests.clone().map(|request| run(&cached, request));
        check(&completions);
        assert_eq!(completions.map(|completion| completion.cached_tokens), expected);
    }
    eventually(|| cached.stats().used_blocks == 0);
    assert_eq!((cached.stats().prefix_queried_tokens, cached.stats().prefix_hit_tokens), (2 * 1259, 1152));

    for (blocks, step_tokens, draft) in [(16, 2048, 4), (16, 50, 0), (4, 2048, 0), (4, 90, 7)] {
        let engine = builder(model, &device).kv_blocks(blocks).max_step_tokens(step_tokens).speculate(draft);
        let engine = engine.build().unwrap();
        (0..2).for_each(|_| check(&run_together(&engine, &requests)));
        eventually(|| engine.stats().free_blocks == blocks);
        assert_eq!(engine.stats().preemptions > 0, blocks == 4);
    }
}

#[test]
fn greedy_output_is_the_same_cached_chunked_preempted_and_speculated() {
    check_no_schedule_changes_the_output(random_model(VOCAB as usize, 3.0).path());
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn greedy_output_of_every_architecture_is_the_same_cached_chunked_preempted_and_speculated() {
    // A hybrid's prefix hits end at its snapshots and not at blocks, so `recurrent_state.rs` has these tests for it.
    common::random_models()
        .iter()
        .filter(|model| Checkpoint::open(model).unwrap().config().linear.is_none())
        .for_each(|model| check_no_schedule_changes_the_output(without_expert_ties(model).path()));
}

#[test]
fn a_score_covers_a_cached_prompt_and_feeds_the_cache() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let prompt = random_ids(0, 300, 500);
    let first = engine.score(prompt.clone()).unwrap();
    assert_eq!(run(&engine, greedy(prompt.clone(), 1)).cached_tokens, 256);
    assert_eq!(engine.score(prompt).unwrap(), first);
}

#[test]
fn sharers_of_a_prefix_compute_it_once_and_stay_within_the_block_count_of_older_cann() {
    let device = common::cpu_device(common::strict_options().profile(Profile::Cann8_1));
    // All five would fit in 7 blocks, but they count as 15.
    let engine = builder(TINY, &device).kv_blocks(8).build().unwrap();
    let completions = run_together(&engine, &vec![greedy(random_ids(0, 260, 500), 8); 5]);
    assert_eq!(Vec::from_iter(completions.iter().map(|completion| completion.cached_tokens)), [0, 256, 256, 256, 256]);
}

#[test]
fn a_stop_token_ends_a_request_in_the_middle_of_a_right_draft() {
    let device = common::device();
    let engine = builder(TINY, &device).speculate(4).build().unwrap();
    let once = run(&engine, greedy("The capital of France is", 3).allow_speculation(false));
    let request = greedy([&once.prompt_ids[..], &once.token_ids, &once.prompt_ids].concat(), 20);
    let unstopped = run(&engine, request.clone().allow_speculation(false));
    assert_eq!(unstopped.token_ids[..3], once.token_ids, "the draft would not be right past the stop");

    let stopped = run(&engine, request.stop_tokens([once.token_ids[1]]));
    assert_eq!((&stopped.token_ids[..], stopped.finish_reason), (&once.token_ids[..2], FinishReason::Stop));
    eventually(|| engine.stats().used_blocks == 0);
    assert_eq!((engine.stats().drafted_tokens, engine.stats().accepted_tokens), (4, 2));
}

#[test]
fn speculation_keeps_the_tokens_of_a_seed_under_every_penalty() {
    let (device, model) = (common::device(), random_model(VOCAB as usize, 1.0));
    let engine = builder(model.path(), &device).speculate(4).deterministic(true).build().unwrap();
    let requests = (0..8).flat_map(|seed| {
        let request = Request::ids(random_ids(seed, 100, VOCAB)).max_tokens(40).seed(seed).temperature(0.7);
        [
            request.clone().top_k(2).presence_penalty(1.5).logprobs(1),
            request.clone().temperature(0.0).frequency_penalty(0.3),
            request.top_p(0.8).repetition_penalty(1.3),
        ]
    });
    for request in requests {
        assert_eq!(run(&engine, request.clone()).token_ids, run(&engine, request.allow_speculation(false)).token_ids);
    }
    let stats = engine.stats();
    assert!(stats.accepted_tokens > 20 && stats.drafted_tokens > stats.accepted_tokens + 20, "{stats:?}");
}

/// Three tokens of a vocabulary of four, against the joint probabilities that scoring gives.
#[test]
fn samples_follow_the_models_distribution_with_and_without_speculation() {
    const SAMPLES: u64 = 3000;
    /// Chi-squared with 63 degrees of freedom exceeds this once in 1,000 times.
    const BOUND: f64 = 103.4;
    let (device, model) = (common::cpu_device(common::strict_options().strict(false)), random_model(4, 0.4));
    let prompt = [0, 1, 2, 3, 0, 1];
    for draft in [0, 2] {
        let engine = builder(model.path(), &device).kv_blocks(64).speculate(draft).deterministic(true).build().unwrap();
        let request = |seed| Request::ids(prompt).temperature(1.0).top_k(0).max_tokens(3).seed(seed);
        let samples = run_together(&engine, &Vec::from_iter((0..SAMPLES).map(request)));
        let deviation = |outcome: u32| {
            let tokens = [outcome / 16, outcome / 4 % 4, outcome % 4];
            let logprobs = engine.score([&prompt[..], &tokens].concat()).unwrap().logprobs;
            let expected = f64::from(logprobs[prompt.len() - 1..].iter().sum::<f32>()).exp() * SAMPLES as f64;
            assert!(expected >= 5.0, "{tokens:?} is too rare for the test");
            (samples.iter().filter(|sample| sample.token_ids == tokens).count() as f64 - expected).powi(2) / expected
        };
        let chi_squared: f64 = (0..64).map(deviation).sum();
        assert!(chi_squared < BOUND, "chi-squared is {chi_squared} with drafts of {draft}");
        assert_eq!(engine.stats().accepted_tokens > SAMPLES / 10, draft > 0);
    }
}

#[test]
fn a_full_queue_refuses_or_blocks_until_a_request_ends() {
    let device = common::device();
    let engine = builder(TINY, &device).kv_blocks(32).max_batch(1).max_queue(1).build().unwrap();
    assert_eq!(engine.capacity(), 2);
    let open = [endless(&engine), endless(&engine)];
    assert!(matches!(engine.submit("Hi"), Err(Error::QueueFull { max_batch: 1, max_queue: 1, .. })));
    engine.health().unwrap();
    thread::scope(|scope| {
        let submit_all = scope.spawn(|| Vec::from_iter((0..9).map(|_| engine.submit_blocking(greedy("Hi", 2)))));
        drop(open);
        for generation in submit_all.join().unwrap() {
            assert_eq!(generation.unwrap().wait().unwrap().token_ids.len(), 2);
        }
    });
    // Reading a last event makes room at once.
    (0..50).for_each(|_| drop(run_together(&engine, &[greedy("Hi", 1), greedy("Hi", 1)])));
}

#[test]
fn engines_on_one_device_and_on_another_work_side_by_side() {
    let (shared, other, model) = (common::device(), common::device(), random_model(VOCAB as usize, 3.0));
    let request = greedy(random_ids(0, 140, VOCAB), 16);
    let expected = run(&builder(model.path(), &shared).build().unwrap(), request.clone());
    thread::scope(|scope| {
        for device in [&*shared, &*shared, &*other] {
            let engine = builder(model.path(), device).build().unwrap();
            let (request, expected) = (request.clone(), &expected);
            scope.spawn(move || assert_eq!(&run(&engine, request), expected));
        }
    });
}

#[test]
fn settings_out_of_range_are_refused() {
    for share in [0.0, 1.1, f64::NAN] {
        assert_refused(Engine::builder(TINY).memory_utilization(share).build(), &["memory_utilization", "at most 1"]);
    }
    assert_refused(Engine::builder(TINY).speculate(65).build(), &["speculate is 65"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_large_cache_costs_nothing_until_used_and_10_000_requests_leave_memory_flat() {
    // Resident memory is the whole process's, so the test runs again in one of its own.
    if std::env::var_os("ASCEND_LLM_TEST_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.arg("10_000_requests_leave_memory_flat").env("ASCEND_LLM_TEST_ALONE", "1");
        let output = alone.env("MALLOC_ARENA_MAX", "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains(" 1 passed"), "{report}");
    }
    let resident_kb = || -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let device = common::cpu_device(common::strict_options().strict(false).memory(1 << 30));
    let model = random_model(VOCAB as usize, 1.0);
    let large = Engine::builder(model.path()).on_device(device.clone()).build().unwrap();
    run(&large, greedy(vec![1, 2], 2));
    assert!(large.kv_blocks() * 128 > 700 << 10, "{} blocks of 128 KB", large.kv_blocks());
    assert!(resident_kb() < 64 << 10, "{} KB are resident", resident_kb());
    drop(large);

    let engine = builder(model.path(), &device).kv_blocks(32).max_step_tokens(64).speculate(2).build().unwrap();
    // Which sizes of step the rounds come to depends on timing, and each gets a graph.
    (2..=64).for_each(|tokens| drop(run(&engine, greedy(random_ids(0, tokens, VOCAB), 1))));
    let shrinking_batch = (0..32).map(|index| greedy(vec![1], 60 + 2 * index).allow_speculation(false));
    run_together(&engine, &Vec::from_iter(shrinking_batch));
    let memory_after = |rounds: std::ops::Range<u64>| {
        for round in rounds {
            let request = |index| {
                let prompt = random_ids(round * 50 + index, if index == 0 { 130 } else { 3 }, VOCAB);
                Request::ids(prompt).max_tokens(2).seed(index)
            };
            drop(engine.submit(request(1).max_tokens(1000)).unwrap());
            run_together(&engine, &Vec::from_iter((0..50).map(request)));
        }
        eventually(|| engine.stats().used_blocks == 0);
        (resident_kb(), device.cpu.as_ref().unwrap().counters().bytes_in_use)
    };
    let (warm, end) = (memory_after(0..40), memory_after(40..240));
    // The margins are 50 bytes a request on the host, and a few buffers for step sizes first seen late on the device.
    assert!(end.0 <= warm.0 + 500 && end.1 <= warm.1 + 100_000, "from {warm:?} to {end:?}");
}
