//! What the loop launches, counted step by step. A worker that the test drives takes the same steps in every run.

use std::collections::HashMap;

use acl_cpu::{Fault, Instance, Options};

use super::Worker;
use crate::acl::{Device, Stream};
use crate::checkpoint::{Checkpoint, DraftMethod, Overrides};
use crate::model::{Batch, Model};
use crate::{Completion, Engine, EngineBuilder, Generation, Message, Request};

const TINY: &str = "test-data/tiny-qwen3-moe";
const HEAD: &str = "test-data/tiny-eagle3";

type Configure = fn(EngineBuilder) -> EngineBuilder;

struct Driven {
    engine: Engine,
    worker: Worker,
    instance: Instance,
}

/// What some steps came to, on rank 0.
#[derive(Debug, Default)]
struct Counts {
    steps: u64,
    ahead: u64,
    /// Steps with a prompt or a draft.
    mixed: u64,
    /// Forward passes of the model and of its head: in all, and in those steps.
    passes: u64,
    mixed_passes: u64,
    replays: u64,
    synchronizations: u64,
}

impl Driven {
    fn new(ranks: usize, configure: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Self {
        let instance = Instance::new(Options::default().strict(true).threads(1).devices(ranks).memory(ranks << 28));
        let devices = (0..ranks).map(|index| Device::on_cpu_index(&instance, index).unwrap());
        let builder = Engine::builder(TINY).on_devices(devices).max_model_len(512).max_batch(16).kv_blocks(24);
        let (engine, worker) = configure(builder.deterministic(true)).load(Stream::new).unwrap();
        Self { engine, worker, instance }
    }

    /// Submits `at_once` of the `requests` before each step, and runs until all are over.
    fn run(
        &mut self,
        requests: Vec<Request>,
        at_once: usize,
        mut see: impl FnMut(&Worker),
    ) -> (Vec<Completion>, Counts) {
        let (mut requests, mut generations) = (requests.into_iter(), Vec::<Generation>::new());
        let (mut counts, before) = (Counts::default(), self.engine.device().counters());
        loop {
            generations.extend(requests.by_ref().take(at_once).map(|request| self.engine.submit(request).unwrap()));
            let has_head = self.worker.executor.has_draft_head();
            let step = self.worker.step().unwrap();
            let Some(depth) = step.chunks.iter().map(|chunk| chunk.draft.len() as u64).max() else { break };
            counts.steps += 1;
            counts.ahead += u64::from(step.is_ahead);
            let is_mixed = depth > 0 || step.chunks.iter().any(|chunk| chunk.is_prompt());
            let passes = if has_head { 1 + depth.max(1) } else { 1 };
            counts.passes += passes;
            counts.mixed += u64::from(is_mixed);
            counts.mixed_passes += u64::from(is_mixed) * passes;
            see(&self.worker);
        }
        let spent = self.engine.device().counters() - before;
        (counts.replays, counts.synchronizations) = (spent.graph_replays, spent.synchronizations);
        assert_eq!(self.instance.violations(), [""; 0]);
        (generations.into_iter().map(|generation| generation.wait().unwrap()).collect(), counts)
    }
}

fn ids(seed: u32, len: u32) -> Request {
    Request::ids(Vec::from_iter((1..=len).map(|at| (at * at * 31 + seed * 97) % 750))).ignore_eos(true).temperature(0.0)
}

fn tokens(completions: &[Completion]) -> Vec<&[u32]> {
    completions.iter().map(|completion| &completion.token_ids[..]).collect()
}

#[test]
fn decode_steps_are_launched_ahead_under_every_setting() {
    let settings: [fn(Request) -> Request; _] = [
        |request| request.temperature(0.0),
        |request| request.top_k(20),
        |request| request.top_p(0.9),
        |request| request,
        |request| request.min_p(0.05).logprobs(2),
        |request| request.logit_bias([(7, 3.0), (600, -2.0)]).min_tokens(5),
        |request| request.repetition_penalty(1.2).presence_penalty(0.5).frequency_penalty(-0.1),
        #[cfg(feature = "json-schema")]
        |request| request.ignore_eos(false).json_schema(serde_json::json!({"type": "string", "minLength": 200})),
    ];
    for ranks in [1, 2] {
        let mut driven = Driven::new(ranks, |builder| builder);
        let request = |seed| ids(seed, 3).temperature(0.8).top_k(0).top_p(1.0).seed(seed.into()).max_tokens(6);
        driven.run((0..16).map(request).collect(), 16, |_| {});
        for (index, setting) in settings.iter().enumerate() {
            let (_, counts) = driven.run((0..16).map(request).map(setting).collect(), 16, |_| {});
            let Counts { steps, ahead, replays, synchronizations, .. } = counts;
            assert_eq!([steps, ahead, replays, synchronizations], [6, 5, 6, 6], "setting {index} on {ranks} rank(s)");
        }
    }
}

/// Rows change places as requests come and go, and the tokens cross the ranks' shares of the embedding.
#[test]
fn a_token_that_stays_on_the_device_is_the_one_that_the_host_hears_of() {
    let request = |seed| ids(seed, 2 + seed % 5).temperature(1.5).top_k(0).top_p(1.0).seed(seed.into());
    let requests = || (0..12).map(|seed| request(seed).max_tokens(4 + seed as usize * 7 % 9).logprobs(0)).collect();
    for (ranks, eager) in [(1, false), (2, false), (2, true)] {
        let mut driven = Driven::new(ranks, |builder| builder.eager(eager));
        let (completions, counts) = driven.run(requests(), 1, |_| {});
        assert!(counts.ahead > 0 && completions.iter().any(|it| it.token_ids.iter().any(|&token| token > 384)));
        let as_prompt = |it: &Completion| Request::ids([&it.prompt_ids[..], &it.token_ids].concat());
        let scoring = completions.iter().map(|it| as_prompt(it).prompt_logprobs(0).max_tokens(0));
        let (scored, _) = driven.run(scoring.collect(), 16, |_| {});
        for (generated, scored) in completions.iter().zip(scored) {
            let expected = &scored.prompt_logprobs[generated.prompt_ids.len() - 1..];
            for (got, expected) in generated.logprobs.iter().zip(expected) {
                assert!((got.logprob - expected.logprob).abs() < 0.3, "{got:?} for {expected:?} on {ranks} rank(s)");
            }
        }
    }
}

#[test]
fn a_stop_that_is_learnt_a_step_late_shows_nothing() {
    let mut driven = Driven::new(1, |builder| builder);
    // The second token's position is the last of a block.
    let request = || ids(1, 126).temperature(2.0).top_k(0).top_p(1.0).seed(5).max_tokens(8);
    let (unstopped, _) = driven.run(vec![request().cache_salt("another")], 1, |_| {});
    let Completion { prompt_ids, token_ids, .. } = &unstopped[0];
    assert_ne!(token_ids[0], token_ids[1]);

    let (stopped, counts) = driven.run(vec![request().stop_tokens([token_ids[1]])], 1, |_| {});
    assert_eq!((tokens(&stopped), counts.steps), (vec![&token_ids[..2]], 3), "the third step is the one too many");
    assert_eq!(driven.worker.scheduler.stats().used_blocks, 0);
    let (longer, _) = driven.run(vec![Request::ids([&prompt_ids[..], token_ids].concat()).max_tokens(1)], 1, |_| {});
    assert_eq!(longer[0].cached_tokens, 0);
}

#[test]
fn mixed_and_speculative_steps_are_replayed_with_one_wait_each() {
    let drafters: [Configure; 3] =
        [|builder| builder, |builder| builder.speculate(3), |builder| builder.draft_model(HEAD).speculate(3)];
    for (ranks, (index, drafter)) in
        [1, 2].into_iter().flat_map(|ranks| drafters.iter().enumerate().map(move |it| (ranks, it)))
    {
        let mut driven = Driven::new(ranks, |builder| drafter(builder).prefix_cache(false).max_step_tokens(48));
        // A loop, for the lookup to find.
        let request =
            |seed| ids(seed, 5 + seed * 11 % 40).logit_bias([(seed, 100.0)]).max_tokens(6 + seed as usize % 7);
        let mut round = |seeds: std::ops::Range<u32>| driven.run(seeds.map(request).collect(), 1, |_| {}).1;
        [0..30, 30..60, 60..62].into_iter().for_each(|warm_up| _ = round(warm_up));
        let counts = round(100..130);
        let what = format!("drafter {index} on {ranks} rank(s): {counts:?}");
        assert!(counts.mixed >= 25 && 20 * (counts.passes - counts.replays) <= counts.mixed_passes, "{what}");
        assert!(counts.synchronizations <= counts.steps + 4 * (counts.passes - counts.replays), "{what}");
        assert_eq!(driven.engine.stats().drafted_tokens > 0, index > 0);
    }
}

#[test]
fn a_refused_update_leaves_mixed_steps_eager_and_decoding_replayed() {
    for ranks in [1, 2] {
        let mut driven = Driven::new(ranks, |builder| builder.prefix_cache(false));
        let round = |driven: &mut Driven| driven.run(vec![ids(1, 20).max_tokens(4)], 1, |_| {});
        let [_, (expected, counts)] = [(); 2].map(|()| round(&mut driven));
        assert_eq!(counts.replays, 4);
        let refusal = driven.instance.inject(Fault::call("aclmdlRICaptureTaskUpdateEnd").on_device(ranks - 1)).unwrap();
        for _ in 0..2 {
            let (completions, counts) = round(&mut driven);
            assert_eq!((tokens(&completions), counts.replays, refusal.failures()), (tokens(&expected), 3, 1));
        }
    }
}

/// The head's guesses after `context`, worked out from nothing.
fn guesses(model: &Model, context: &[u32], count: usize) -> Vec<u32> {
    let (mut cache, rows) = (model.new_cache(4).unwrap(), context.len() - 1);
    let batch = |tokens: &[u32], past| {
        let mut batch = Batch::new();
        batch.push(tokens, past, &[0, 1, 2, 3], 1);
        batch
    };
    let step = model.backdrop().step(&batch(&context[..rows], 0)).unwrap();
    let (_, mut features) = model.run_tapped(&step, &mut cache).unwrap();
    let (mut next, mut guesses) = (batch(&context[1..], 0), Vec::new());
    for past in rows..rows + count {
        features = model.draft(&model.draft_backdrop().step(&next).unwrap(), &features, &mut cache).unwrap();
        guesses.push(model.draft_tokens(&features).unwrap().to_vec::<i32>().unwrap()[0] as u32);
        next = batch(&guesses[guesses.len() - 1..], past);
    }
    guesses
}

/// No output shows a head that is fed wrongly, or whose cache has a hole.
#[test]
fn a_heads_drafts_are_the_same_whatever_the_schedule() {
    let overrides = Overrides::new().draft_method(DraftMethod::Eagle3(HEAD.into()));
    let stream = Stream::new(&Device::on_cpu(&Instance::new(Options::default().threads(1))).unwrap()).unwrap();
    let model = Model::load(&stream, &Checkpoint::open_with(TINY, &overrides).unwrap(), &mut |_, _| {}).unwrap();
    let requests = || {
        let question = |country| Request::chat([Message::user(format!("What is the capital of {country}?"))]);
        let long = |tail| Request::text(format!("{}{tail}", "The capital of France is Paris. ".repeat(17)));
        let all = [long("The capital of"), question("Italy"), ids(3, 120), long("Hello"), question("Egypt"), ids(4, 1)];
        all.map(|request| request.temperature(0.0).ignore_eos(true).max_tokens(20)).to_vec()
    };
    let schedules: [(usize, Configure); 4] = [
        (1, |builder| builder),
        (1, |builder| builder.eager(true).max_step_tokens(13)),
        (1, |builder| builder.kv_blocks(3)),
        (2, |builder| builder.expert_parallel(true).max_step_tokens(50)),
    ];
    let mut expected = HashMap::new();
    for (index, (ranks, schedule)) in schedules.into_iter().enumerate() {
        let mut driven = Driven::new(ranks, |builder| schedule(builder.draft_model(HEAD).speculate(3)));
        let (mut drafts, mut wrong) = (0, 0);
        let mut compare = |worker: &Worker| {
            for chunk in worker.steps.finished.chunks.iter().filter(|chunk| !chunk.draft.is_empty()) {
                let Some(sequence) = worker.scheduler.get(chunk) else { continue };
                let context = sequence.tokens[..chunk.positions.end].to_vec();
                let right = expected.entry(context).or_insert_with_key(|context| guesses(&model, context, 3));
                drafts += 1;
                wrong += usize::from(!right.starts_with(&chunk.draft));
            }
        };
        (0..2).for_each(|_| drop(driven.run(requests(), 1, &mut compare)));
        let stats = driven.engine.stats();
        // Rounding decides a few guesses.
        assert!(drafts > 50 && 16 * wrong <= drafts, "{wrong} of {drafts} drafts under schedule {index}");
        assert!(stats.accepted_tokens > 30 && stats.prefix_hit_tokens > 0, "{stats:?}");
        assert_eq!(stats.preemptions > 0, index == 2, "{stats:?}");
    }
}
