//! A hybrid model's recurrent state is right however its steps are scheduled, on every release that has the operators.

use acl_cpu::Profile;
use ascend_llm::bench::Bench;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::doctor::{Doctor, Outcome};
use ascend_llm::model::Batch;
use ascend_llm::{ChatOptions, Completion, DraftMethod, Engine, EngineBuilder, Message, Request};

use crate::accuracy::{self, check_greedy};
use crate::checkpoint_fixture::assert_refused;
use crate::common::{self, TestDevice};
use crate::engine::{builder, eventually, greedy, run, run_together};
use crate::hybrid_fixture::{Kind, data, write};
use crate::random_head::hybrid_with_repeating_mtp;
use crate::random_model::random_ids;

/// It has no experts, whose ties would move its results more than rounding does.
const KIND: Kind = Kind::Dense;
const RELEASES: [Profile; 3] = [Profile::Current, Profile::Cann9_1, Profile::Cann9_0];
/// Between two of our runs, rounding moves a log-probability by a few hundredths.
const ROUNDING: f32 = 0.15;

fn device(profile: Profile) -> TestDevice {
    common::cpu_device(common::strict_options().profile(profile))
}

fn engine(device: &TestDevice, settings: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Engine {
    settings(builder(write(KIND).path(), device).kv_blocks(16).max_batch(12)).build().unwrap()
}

fn follows_transformers(engine: &Engine, label: &str, run: impl FnOnce(&[Request]) -> Vec<Completion>) {
    check_greedy(data(KIND, "reference.json"), label, Some(engine), run);
}

/// This reference has so few different tokens that guesses are often right and often wrong.
fn drafts_follow_transformers(engine: &Engine, label: &str) {
    check_greedy(data(KIND, "reference-drafts.json"), label, Some(engine), |requests| {
        let completions = run_together(engine, requests);
        eventually(|| engine.stats().used_blocks == 0);
        let stats = engine.stats();
        println!("{label}: {} of {} guesses were right", stats.accepted_tokens, stats.drafted_tokens);
        assert!(stats.accepted_tokens >= 15 && stats.drafted_tokens >= stats.accepted_tokens + 15, "{stats:?}");
        completions
    });
}

/// Holds a completion's log-probabilities to those of one pass over all its tokens, which starts from no stored state.
#[track_caller]
fn assert_as_in_one_pass(engine: &Engine, completion: &Completion) {
    let scored = engine.score([&completion.prompt_ids[..], &completion.token_ids].concat()).unwrap().logprobs;
    let (expected, got) = (&scored[completion.prompt_ids.len() - 1..], &completion.logprobs);
    assert_eq!(expected.len(), got.len());
    for (at, (expected, got)) in expected.iter().zip(got).enumerate() {
        assert!(
            (expected - got.logprob).abs() <= ROUNDING,
            "token {at}: {} where one pass gives {expected}",
            got.logprob
        );
    }
}

/// Its prompt and output have only three different tokens, so drafts are many, and both right and wrong.
fn repetitive(seed: u64, prompt: usize, new: usize) -> Request {
    let request = Request::ids(random_ids(seed, prompt, 3)).logit_bias((0..3).map(|token| (token, 100.0)));
    request.temperature(2.0).seed(seed).max_tokens(new).logprobs(0)
}

#[test]
fn decoding_follows_transformers_in_chunks_of_50_and_after_a_prefix_hit_on_each_release() {
    for profile in RELEASES {
        let device = device(profile);
        let engine = engine(&device, |builder| builder.max_step_tokens(50));
        for least in [[0, 0, 0], [0, 121, 392]] {
            follows_transformers(&engine, &format!("{profile}, {least:?} cached"), |requests| {
                let completions = run_together(&engine, requests);
                assert!(completions.iter().zip(least).all(|(completion, least)| completion.cached_tokens >= least));
                completions
            });
        }
    }
}

#[test]
fn decoding_follows_transformers_under_preemption() {
    for prefix_cache in [true, false] {
        let device = device(Profile::Current);
        let engine = engine(&device, |builder| builder.kv_blocks(5).prefix_cache(prefix_cache));
        follows_transformers(&engine, &format!("preempted, prefix cache {prefix_cache}"), |requests| {
            // The longest takes four blocks, and loses them to an older request that needs a second after 12 tokens.
            // On a loaded machine it may arrive only after that.
            let pair = [greedy(random_ids(0, 117, 700), 16), requests[2].clone()];
            let mut attempts = (0..20).map(|_| run_together(&engine, &pair).remove(1));
            let preempted = attempts.find(|_| engine.stats().preemptions > 0).expect("it is never preempted");
            [run_together(&engine, &requests[..2]), vec![preempted]].concat()
        });
    }
}

#[test]
fn a_rejected_draft_leaves_no_trace_in_the_state() {
    for (profile, speculate) in [(Profile::Current, 64), (Profile::Cann9_1, 3)] {
        let device = device(profile);
        // Deterministic, so that no clock shortens its drafts.
        let engine = engine(&device, |builder| builder.speculate(speculate).deterministic(true));
        drafts_follow_transformers(&engine, &format!("{profile}, with lookup"));
        let requests = Vec::from_iter((0..3).map(|seed| repetitive(seed, 20 + 45 * seed as usize, 40)));
        run_together(&engine, &requests).iter().for_each(|completion| assert_as_in_one_pass(&engine, completion));
    }
}

#[test]
fn decoding_follows_transformers_with_drafts_of_the_checkpoints_own_layer() {
    let model = hybrid_with_repeating_mtp();
    let device = device(Profile::Current);
    let builder = builder(model.path(), &device).kv_blocks(16).max_batch(12).draft_method(DraftMethod::Mtp);
    drafts_follow_transformers(&builder.speculate(2).deterministic(true).build().unwrap(), "with MTP");
}

/// The batch shrinks through padded and exact graphs, while prompts of all sizes share its first steps.
#[test]
fn sequences_in_mixed_and_padded_steps_keep_their_own_states_on_one_rank_and_two() {
    let requests = Vec::from_iter((0..11).map(|index| repetitive(index, 1 + 3 * index as usize, 4 + index as usize)));
    for (ranks, profile) in [(1, Profile::Current), (2, Profile::Cann9_0)] {
        common::with_cpu_devices(common::strict_options().profile(profile), ranks, |devices, instance| {
            let model = write(KIND);
            let builder = Engine::builder(model.path()).on_devices(devices.to_vec()).kv_blocks(16).max_batch(12);
            let engine = builder.max_step_tokens(128).build().unwrap();
            for _graphs_are_captured_and_then_replayed in 0..2 {
                run_together(&engine, &requests)
                    .iter()
                    .for_each(|completion| assert_as_in_one_pass(&engine, completion));
            }
            assert!(instance.counters().graph_replays >= 10);
        });
    }
}

/// Two ranks capture their graphs at load. 17 sequences are padded to 20, and a tiny share of the memory has one slot.
#[test]
fn two_ranks_run_with_fewer_slots_than_a_graph_has_rows() {
    let requests = Vec::from_iter((0..17).map(|seed| repetitive(seed, 2, 12)));
    for (max_batch, share, running) in [(17, 0.9, 17), (40, 1e-6, 2)] {
        common::with_cpu_devices(common::strict_options().profile(Profile::Cann9_1), 2, |devices, instance| {
            let model = write(KIND);
            let builder = Engine::builder(model.path()).on_devices(devices.to_vec()).kv_blocks(40).max_batch(max_batch);
            let engine = builder.max_step_tokens(64).prefix_cache(false).memory_utilization(share).build().unwrap();
            let at_load = instance.counters().graph_replays;
            let completions = run_together(&engine, &requests[..running]);
            // Each rank replays the 11 steps that follow the last prompt.
            assert!(instance.counters().graph_replays - at_load >= 2 * 11);
            completions.iter().step_by(4).for_each(|completion| assert_as_in_one_pass(&engine, completion));
        });
    }
}

#[test]
fn the_second_turn_of_a_short_chat_reuses_the_first() {
    let device = device(Profile::Current);
    let engine = engine(&device, |builder| builder);
    // The template opens each reply with empty thinking, which it leaves out of earlier turns.
    let turn = |messages: &[Message]| {
        let options = ChatOptions::new().variable("enable_thinking", false);
        run(&engine, greedy(Request::chat_with(messages.to_vec(), options), 8).logprobs(0))
    };
    let question = Message::user("What is the capital of France, and what is the capital of Japan?");
    let first = turn(std::slice::from_ref(&question));
    let second = turn(&[question, Message::assistant("Paris and Tokyo."), Message::user("And of Peru?")]);
    assert!(first.prompt_ids.len() < 128 && !second.prompt_ids.starts_with(&first.prompt_ids));
    assert_eq!((first.cached_tokens, second.cached_tokens), (0, first.prompt_ids.len() - 8));
    assert_as_in_one_pass(&engine, &second);
}

/// A stop is learnt while the next step, which runs the stop token, may be under way already.
#[test]
fn a_prompt_that_goes_on_from_a_reply_resumes_at_its_end() {
    let device = device(Profile::Current);
    let engine = engine(&device, |builder| builder);
    for (seed, stops) in [(1, false), (2, true)] {
        let request = repetitive(seed, 110, 30).min_tokens(20).stop_tokens(stops.then_some(1));
        let first = run(&engine, request);
        assert_eq!(first.token_ids.len() < 30, stops);
        eventually(|| engine.stats().used_blocks == 0);
        let said = [first.prompt_ids, first.token_ids].concat();
        let second = run(&engine, greedy([&said[..], &[5, 6, 7]].concat(), 6).logprobs(0));
        assert!((said.len() - 1..=said.len()).contains(&second.cached_tokens), "{}", second.cached_tokens);
        assert_as_in_one_pass(&engine, &second);
    }
}

#[test]
fn several_choices_compute_their_prompt_once() {
    let device = device(Profile::Current);
    let engine = engine(&device, |builder| builder);
    let completions = run_together(&engine, &Vec::from_iter((0..3).map(|seed| repetitive(0, 200, 6).seed(seed))));
    assert_eq!(Vec::from_iter(completions.iter().map(|completion| completion.cached_tokens)), [0, 192, 192]);
    completions.iter().for_each(|completion| assert_as_in_one_pass(&engine, completion));
}

#[test]
fn a_steady_decode_step_is_one_replay_and_no_allocation() {
    for batch in [1, 9] {
        let (model, device) = (write(KIND), device(Profile::Current));
        let bench = Bench::new().prompt_tokens(12).new_tokens(8).batch(batch);
        let step = bench.run(builder(model.path(), &device)).unwrap().per_decode_step.unwrap();
        assert_eq!((step.graph_replays, step.device_allocations), (1.0, 0.0), "batch {batch}");
    }
}

#[test]
fn a_batch_that_would_misuse_a_state_is_refused() {
    let device = device(Profile::Current);
    let model = accuracy::load(&device, write(KIND).path());
    let mut cache = model.new_cache_for(12, 6).unwrap();
    let mut forward = |sequences: &[(usize, &[u32])]| {
        let mut batch = Batch::new();
        sequences.iter().for_each(|&(past, blocks)| batch.push(&[1; 4], past, blocks, 1));
        model.forward(&batch, &mut cache).map(drop)
    };
    forward(&[(0, &[0]), (0, &[5])]).unwrap();
    assert_refused(forward(&[(3, &[0])]), &["goes on after 3 tokens", "has seen 4"]);
    assert_refused(forward(&[(4, &[1])]), &["block 1", "has seen 0"]);
    assert_refused(forward(&[(4, &[0]), (128, &[0, 1])]), &["two sequences that start with block 0"]);
    assert_refused(forward(&[(0, &[6])]), &["block 6", "below 6"]);
    forward(&[(4, &[0]), (0, &[5])]).unwrap();
}

#[test]
fn each_release_gets_the_best_operators_that_it_has_and_one_with_neither_is_refused() {
    let model = write(KIND);
    let config = Checkpoint::open(model.path()).unwrap().config().clone();
    for (profile, state, has_chunks) in
        [(Profile::Current, "f32", true), (Profile::Cann9_1, "bf16", true), (Profile::Cann9_0, "bf16", false)]
    {
        let report = Doctor::new().model("hybrid", config.clone()).run_on(&device(profile));
        let chosen = |name: &str| report.sequences.iter().any(|job| job.chosen.as_deref() == Some(name));
        let passed = |name: &str| {
            report
                .checks
                .iter()
                .any(|case| case.name.starts_with(name) && case.needed && case.outcome == Outcome::Passed)
        };
        assert!(report.passed && passed("aclnnRecurrentGatedDeltaRule."), "{report}");
        assert!(chosen(&format!("aclnnRecurrentGatedDeltaRule, with a state of {state}")), "{report}");
        assert_eq!([chosen("aclnnChunkGatedDeltaRule"), passed("aclnnChunkGatedDeltaRule.")], [has_chunks; 2]);
    }
    let built = builder(model.path(), &device(Profile::Cann8_1)).build();
    assert_refused(built, &["CANN 8.5 or later", "aclnnRecurrentGatedDeltaRule"]);
}
