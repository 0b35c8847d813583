//! What a decode step asks of the device, counted on both sides of the ABI, and the benchmark that reports it.

use acl_cpu::{Instance, Profile};
use ascend_llm::acl::{self, DType, Stream, Tensor, ops};
use ascend_llm::bench::{Bench, Phase, Report};
use ascend_llm::{Engine, EngineBuilder, Request};
use serde_json::Value;

use crate::common::{self, TINY, TestDevice};

const LAYERS: u64 = 4;

/// The targets are for a current release. Older ones lack some fused operators.
fn device() -> TestDevice {
    common::cpu_device(common::strict_options().profile(Profile::Current))
}

fn builder(device: &TestDevice) -> EngineBuilder {
    Engine::builder(TINY).on_device((**device).clone())
}

fn small() -> Bench {
    Bench::new().prompt_tokens(9).new_tokens(4)
}

/// Operator calls, replays, synchronisations and allocations, as the CPU device has seen them.
fn seen_by(instance: &Instance) -> [u64; 4] {
    let seen = instance.counters();
    [seen.operator_launches, seen.graph_replays, seen.synchronizations, seen.device_allocations]
}

/// The operator calls of a report's trace, in order.
fn traced_calls(report: &Report) -> Vec<Value> {
    let mut trace = Vec::new();
    report.profile.as_ref().unwrap().write_trace(&mut trace).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    events.filter(|event| event["name"].as_str().unwrap().starts_with("aclnn")).cloned().collect()
}

#[test]
fn an_eager_step_keeps_to_its_budget_of_operator_calls() {
    for (batch, budget) in [(1, 16), (2, 17), (13, 17)] {
        let device = device();
        let report = small().batch(batch).profile(true).run(builder(&device)).unwrap();
        let whole = report.per_decode_step.unwrap().operator_calls as usize;
        // A layer has as many calls as there are from one layer's activation to the next's.
        let calls = traced_calls(&report);
        let marks: Vec<_> =
            (calls.len() - whole..calls.len()).filter(|&at| calls[at]["name"] == "aclnnSwiGlu").collect();
        assert_eq!(marks.len() as u64, LAYERS);
        let per_layer = marks[1] - marks[0];
        assert!(per_layer <= budget, "{per_layer} calls per layer at batch {batch}");
        assert!(whole - marks.len() * per_layer <= 10, "{whole} calls in all at batch {batch}");
        assert_eq!(device.cpu.as_ref().unwrap().counters().hidden_copies, 0);
    }
}

#[test]
fn a_steady_step_waits_once_allocates_nothing_and_replays_one_graph() {
    for (batch, eager) in [(1, false), (3, false), (13, false), (1, true), (13, true)] {
        let device = device();
        let step = small().batch(batch).run(builder(&device).eager(eager)).unwrap().per_decode_step.unwrap();
        let counts = (step.synchronizations, step.device_allocations, step.graph_replays);
        assert_eq!(counts, (1.0, 0.0, if eager { 0.0 } else { 1.0 }), "batch {batch}");
        // A copy of the last tokens and an attention update per layer. Then the head, the argmax, and three calls that find
        // NaNs and keep their id in range.
        assert!(eager || step.operator_calls <= (LAYERS + 6) as f64, "{step:?}");
        assert!(step.host_microseconds > 0.0 && step.engine_microseconds.unwrap() > 0.0);
    }
}

#[test]
fn a_replay_counts_the_kernels_that_it_holds() {
    let step = |eager| small().batch(3).run(builder(&device()).eager(eager)).unwrap().per_decode_step.unwrap();
    let (eager, replayed) = (step(true), step(false));
    assert_eq!((eager.kernels, replayed.kernels), (eager.operator_calls, eager.operator_calls));
    assert!(replayed.operator_calls < replayed.kernels / 4.0, "{replayed:?}");
}

#[test]
fn a_batch_that_needs_padding_is_replayed() {
    let step = small().batch(17).run(builder(&device())).unwrap().per_decode_step.unwrap();
    assert_eq!(step.graph_replays, 1.0);
}

#[test]
fn hidden_copies_and_downloads_are_counted_as_the_device_sees_them() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_f32(&stream, &[1.0; 1024], &[32, 32], DType::Bf16).unwrap();
    let (columns, transposed) = (x.narrow(1, 0, 16).unwrap(), x.transpose(0, 1).unwrap());
    let calls: [(&dyn Fn() -> acl::Result<Tensor>, u64); 5] = [
        (&|| ops::neg(&x), 1),
        (&|| ops::mul(&columns, &columns), 3),
        (&|| ops::contiguous(&columns), 1),
        (&|| ops::matmul(&x, &transposed), 1),
        (&|| ops::matmul(&x, &columns), 2),
    ];
    for (index, (call, kernels)) in calls.into_iter().enumerate() {
        let theirs = || device.cpu.as_ref().map(Instance::counters).map(|it| it.operator_launches + it.hidden_copies);
        let (ours_before, theirs_before) = (device.counters(), theirs().unwrap());
        call().unwrap();
        let counted = [(device.counters() - ours_before).kernels, theirs().unwrap() - theirs_before];
        assert_eq!(counted, [kernels; 2], "call {index}");
    }
    columns.to_f32().unwrap();
    assert_eq!(device.counters().download_bytes, 32 * 16 * 2);
}

#[test]
fn a_dry_run_needs_only_a_config_and_counts_what_a_real_run_does() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::copy(format!("{TINY}/config.json"), dir.path().join("config.json")).unwrap();
    let bench = small().batch(2).sampling(Request::ids([]).temperature(0.6).top_k(20).top_p(0.95));
    let dry = bench.clone().dry_run(true).run(Engine::builder(dir.path()).tensor_parallel(2)).unwrap();
    let real = bench.run(Engine::builder(TINY).device(ascend_llm::DeviceSpec::Cpu).tensor_parallel(2)).unwrap();
    let counts = |report: &Report| {
        let step = report.per_decode_step.unwrap();
        [step.kernels, step.download_bytes, step.graph_replays, step.launched_ahead]
    };
    assert_eq!(counts(&dry), counts(&real));
    assert!(dry.per_decode_step.unwrap().engine_microseconds.unwrap() > 0.0);
    assert!(!dry.to_string().contains("tokens/s") && serde_json::json!(dry)["decode_tokens_per_second"].is_null());
}

#[test]
fn the_step_that_ran_ahead_of_a_stop_is_not_timed() {
    let run = |stop: &str| {
        let request = Request::ids([]).temperature(0.0).stop_strings([stop]);
        let bench = Bench::new().prompt_tokens(16).new_tokens(8).sampling(request);
        bench.run(builder(&device())).unwrap().per_decode_step.map(|step| (step.kernels, step.graph_replays))
    };
    // The answer's first token has an "e", and its second an "a".
    assert_eq!([run("e"), run("a")], [None, Some(run("never").unwrap())]);
}

#[test]
fn right_drafts_count_as_decoded_tokens() {
    // The same token for ever is what a lookup guesses best.
    let bench = small().new_tokens(40).batch(2).sampling(Request::ids([]).temperature(0.0).logit_bias([(7, 100.0)]));
    let accepted = |drafts| bench.run(builder(&device()).speculate(drafts)).unwrap().accepted_tokens;
    assert_eq!(accepted(0), 0);
    assert!((30..2 * 39).contains(&accepted(3)));
}

/// Ten more tokens are ten more steady steps, whatever the prefill costs.
#[test]
fn both_sides_of_the_abi_count_the_same_whatever_a_step_downloads() {
    let request = || Request::ids([5, 6, 7]).ignore_eos(true).seed(1);
    let requests = [
        request().temperature(0.0),
        request().temperature(0.8).top_k(20),
        request().temperature(0.8).top_k(20).logprobs(3),
        request().temperature(0.8).top_k(0).top_p(0.9),
    ];
    for (request, eager) in requests.iter().flat_map(|request| [(request, false), (request, true)]) {
        let device = device();
        let engine = builder(&device).max_batch(1).kv_blocks(2).eager(eager).build().unwrap();
        let counted = || {
            let ours = device.counters();
            [ours.operator_calls, ours.graph_replays, ours.synchronizations, ours.device_allocations]
        };
        let minus = |a: [u64; 4], b: [u64; 4]| std::array::from_fn::<_, 4, _>(|index| a[index] - b[index]);
        let cost = |tokens| {
            let (ours, theirs) = (counted(), seen_by(device.cpu.as_ref().unwrap()));
            engine.submit(request.clone().max_tokens(tokens)).unwrap().wait().unwrap();
            let ours = minus(counted(), ours);
            assert_eq!(ours, minus(seen_by(device.cpu.as_ref().unwrap()), theirs));
            ours
        };
        let [.., short, long] = [4, 4, 4, 14].map(cost);
        assert_eq!(minus(long, short)[1..], [if eager { 0 } else { 10 }, 10, 0], "{request:?}");
    }
}

#[test]
fn prompts_that_take_several_steps_are_all_done_before_decoding_is_timed() {
    let device = device();
    let bench = Bench::new().prompt_tokens(40).new_tokens(5).batch(4);
    let step = bench.run(builder(&device).max_step_tokens(32)).unwrap().per_decode_step.unwrap();
    assert_eq!((step.graph_replays, step.device_allocations), (1.0, 0.0));
}

#[test]
fn timing_our_side_alone_sends_nothing_to_the_device() {
    let replays = |new_tokens| {
        let device = device();
        small().new_tokens(new_tokens).run(builder(&device)).unwrap();
        device.cpu.as_ref().unwrap().counters().graph_replays
    };
    assert_eq!(replays(16) - replays(6), 10);
}

#[test]
fn a_profile_holds_every_call_and_its_trace_keeps_their_order() {
    let device = device();
    let report = small().profile(true).run(builder(&device)).unwrap();
    let profile = report.profile.as_ref().unwrap();
    let decode = || profile.operators().iter().filter(|row| row.phase == Phase::Decode);
    assert_eq!(decode().map(|row| row.calls).sum::<u64>() as f64, 3.0 * report.per_decode_step.unwrap().operator_calls);
    assert_eq!(decode().find(|row| row.operator == "aclnnSwiGlu").unwrap().calls, 3 * LAYERS);
    assert!(decode().all(|row| row.microseconds > 0.0));

    let calls = traced_calls(&report);
    assert_eq!(calls.len() as u64, profile.operators().iter().map(|row| row.calls).sum::<u64>());
    let ends = calls.iter().map(|call| ["ts", "dur"].map(|key| call[key].as_f64().unwrap()));
    assert!(ends.flat_map(|[start, duration]| [start, start + duration]).is_sorted());
}

#[cfg(feature = "cli")]
mod command {
    use std::path::Path;

    use super::*;
    use crate::cli::{Run, command};

    fn run(model: impl AsRef<Path>, flags: &[&str]) -> Run {
        command("bench", model, flags).output().unwrap().into()
    }

    #[test]
    fn it_needs_no_tokenizer_and_prints_every_figure() {
        let model = common::copy_of_tiny();
        std::fs::remove_file(model.path().join("tokenizer.json")).unwrap();
        let report = run(&model, &["--prompt-tokens", "8", "--new-tokens", "4", "--batch", "2", "--json"]).json();
        for key in ["load_seconds", "prefill_tokens_per_second", "decode_tokens_per_second"] {
            assert!(report[key].as_f64().unwrap() > 0.0, "{key}");
        }
        for key in ["operator_calls", "graph_replays", "synchronizations", "host_microseconds", "engine_microseconds"] {
            assert!(report["per_decode_step"][key].as_f64().unwrap() > 0.0, "{key}");
        }
        assert_eq!(report["per_decode_step"]["device_allocations"], 0.0);
    }

    #[test]
    fn sampling_flags_reach_the_requests() {
        let sizes = ["--prompt-tokens", "8", "--new-tokens", "4", "--json"];
        let step = |flags: &[&str]| run(TINY, &[&sizes, flags].concat()).json()["per_decode_step"].clone();
        let (greedy, sampled) = (step(&[]), step(&["--temperature", "0.8", "--top-k", "20", "--seed", "1"]));
        assert_ne!(greedy["kernels"], sampled["kernels"]);
        assert!(["download_bytes", "launched_ahead"].iter().all(|key| sampled[key].is_f64()), "{sampled}");
    }

    #[test]
    fn one_new_token_is_prefill_alone_and_a_profile_writes_its_trace() {
        let dir = tempfile::tempdir().unwrap();
        let trace = dir.path().join("trace.json");
        let flags = ["--prompt-tokens", "8", "--new-tokens", "1", "--profile", trace.to_str().unwrap()];
        let table = run(TINY, &flags).succeeds().stdout;
        assert!(table.contains("aclnnMatmul") && !table.contains("decode"), "{table}");
        assert!(std::fs::read_to_string(trace).unwrap().contains("aclnnMatmul"));
    }

    #[test]
    fn requests_beyond_the_context_are_refused() {
        let refused = run(TINY, &["--prompt-tokens", "4000"]);
        assert_eq!(refused.status, Some(1));
        assert!(refused.stderr.contains("4128 tokens, but the model's context is 4096"), "{}", refused.stderr);
    }
}
