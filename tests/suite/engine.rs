//! The library's API, on the tiny model and a strict CPU device.

use std::fs;
use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ascend_llm::acl::{self, DType, Device, Tensor};
use ascend_llm::{
    ChatOptions, Completion, Engine, EngineBuilder, Error, FinishReason, Generation, GenerationStream, Message, Request,
};
use futures_core::Stream;
use serde_json::Value;

use crate::common::{self, TINY};
use crate::deepseek::{has_latent_attention, without_expert_ties};

const FRANCE: &str = "The capital of France is";
const CONTEXT: usize = 4096;
const VOCAB: u32 = 768;

pub fn builder(model: impl AsRef<Path>, device: &Device) -> EngineBuilder {
    Engine::builder(model.as_ref()).on_device(device.clone()).kv_blocks(8)
}

pub fn run(engine: &Engine, request: impl Into<Request>) -> Completion {
    engine.submit(request).unwrap().wait().unwrap()
}

/// Submits all before reading any, so that they share steps.
pub fn run_together(engine: &Engine, requests: &[Request]) -> Vec<Completion> {
    let generations: Vec<_> = requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
    generations.into_iter().map(|generation| generation.wait().unwrap()).collect()
}

pub fn greedy(prompt: impl Into<Request>, tokens: usize) -> Request {
    prompt.into().temperature(0.0).max_tokens(tokens).ignore_eos(true)
}

/// Runs until it has filled the context or the cache.
pub fn endless(engine: &Engine) -> Generation {
    engine.submit(Request::text(FRANCE).ignore_eos(true)).unwrap()
}

fn scrambled_ids(seed: u32, len: u32) -> Vec<u32> {
    (1..=len).map(|position| (position * position * 31 + seed * position * 97 + seed) % 500).collect()
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

/// transformers' results for one prompt.
struct Reference {
    prompt_ids: Vec<u32>,
    logprobs: Vec<f32>,
    /// The mean error of transformers' own bf16 run.
    noise: f32,
    /// The greedy continuation, up to the first near tie.
    continuation: Vec<u32>,
}

/// A gap between the two best logits that bf16 rounding can close. Logits near 16 are 0.125 apart.
pub const TIE: f32 = 0.25;

impl Reference {
    /// The prompt crosses a block boundary.
    fn tiny() -> Self {
        let reference = Self::load("tiny-qwen3-moe", 129);
        assert!(reference.continuation.len() >= 4, "the reference ties too early to test anything");
        reference
    }

    fn load(model: &str, len: usize) -> Self {
        let path = common::repository_path(&format!("test-data/reference/{model}.json"));
        let file: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        let case = file["cases"].as_array().unwrap().iter().find(|case| ids(&case["prompt_ids"]).len() == len).unwrap();
        let logprobs = floats(&case["logprobs"]["f32"]);
        let noise = mean_error(&floats(&case["logprobs"]["bf16"]), &logprobs);
        let clear = floats(&case["continuation"]["gaps"]).iter().take_while(|&&gap| gap > TIE).count();
        let continuation = ids(&case["continuation"]["token_ids"])[..clear].to_vec();
        Self { prompt_ids: ids(&case["prompt_ids"]), logprobs, noise, continuation }
    }

    #[track_caller]
    fn assert_scored_by(&self, engine: &Engine) {
        let error = mean_error(&engine.score(self.prompt_ids.clone()).unwrap().logprobs, &self.logprobs);
        assert!(error <= 2.0 * self.noise, "mean error {error}, against transformers' {}", self.noise);
    }
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn floats(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn mean_error(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

/// Two greedy runs may part only where the model finds both tokens equally likely.
#[track_caller]
pub fn assert_same_up_to_a_tie(engine: &Engine, a: &Completion, b: &Completion) {
    assert_eq!(a.token_ids.len(), b.token_ids.len());
    let Some(at) = a.token_ids.iter().zip(&b.token_ids).position(|(a, b)| a != b) else { return };
    let logprob = |run: &Completion| {
        let score = engine.score([&run.prompt_ids, &run.token_ids[..=at]].concat()).unwrap();
        *score.logprobs.last().unwrap()
    };
    assert!((logprob(a) - logprob(b)).abs() <= TIE, "{:?} and {:?} part at {at}", a.token_ids, b.token_ids);
}

#[test]
fn completes_text_and_answers_chat() {
    let device = common::device();
    let engine = &builder(TINY, &device).build().unwrap();
    let completion = run(engine, FRANCE);
    assert_eq!((completion.text.as_str(), completion.finish_reason), (" Paris.", FinishReason::Stop));
    assert_eq!(completion.token_ids.last(), Some(&750));

    let options = ChatOptions::new().variable("enable_thinking", false);
    let generation = engine.submit(Request::chat_with([Message::user("Hello!")], options)).unwrap();
    let events: Vec<_> = generation.map(Result::unwrap).collect();
    // The emoji is four tokens, and arrives whole.
    assert_eq!(events.iter().map(|event| event.text()).collect::<String>(), "Hello! 🙂 Ask me for a capital.");
    assert_eq!(events.iter().position(|event| event.finish_reason().is_some()), Some(events.len() - 1));
}

#[test]
fn agrees_with_transformers_however_the_prompt_is_chunked() {
    let reference = Reference::tiny();
    for step_tokens in [2048, 128, 50] {
        let device = common::device();
        let engine = &builder(TINY, &device).max_step_tokens(step_tokens).build().unwrap();
        reference.assert_scored_by(engine);
        let completion = run(engine, greedy(reference.prompt_ids.clone(), reference.continuation.len()));
        assert_eq!(completion.token_ids, reference.continuation);
        assert_eq!(completion.finish_reason, FinishReason::Length);
    }
}

fn check_batching_changes_nothing(model: &Path) {
    let requests: Vec<_> = (0..6).map(|seed| greedy(scrambled_ids(seed, 127 - seed), 12)).collect();
    let device = common::device_with_memory(common::ROOMY);
    let alone = run_together(&builder(model, &device).max_batch(1).build().unwrap(), &requests);
    assert!(alone.iter().any(|other| other.token_ids != alone[0].token_ids));

    for (blocks, step_tokens, is_preempted) in [(12, 2048, false), (12, 45, false), (2, 2048, true)] {
        let engine = builder(model, &device).kv_blocks(blocks).max_step_tokens(step_tokens).build().unwrap();
        for (together, alone) in run_together(&engine, &requests).iter().zip(&alone) {
            assert_same_up_to_a_tie(&engine, together, alone);
        }
        eventually(|| engine.stats().free_blocks == blocks);
        assert_eq!(engine.stats().preemptions > 0, is_preempted);
    }
}

#[test]
fn greedy_output_is_the_same_alone_batched_and_preempted() {
    check_batching_changes_nothing(Path::new(TINY));
}

/// Their output depends on the whole context, as a trained toy's does not.
#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn greedy_output_of_random_models_is_the_same_alone_batched_and_preempted() {
    let models = common::random_models();
    assert!(!models.is_empty());
    for model in &models {
        let copy = has_latent_attention(model).then(|| without_expert_ties(model));
        check_batching_changes_nothing(copy.as_ref().map_or(model.as_path(), |copy| copy.path()));
    }
}

#[test]
fn every_way_of_sampling_gets_its_own_row_in_a_mixed_step() {
    let capitals = [("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome"), ("Spain", "Madrid")];
    let ways: [fn(Request) -> Request; 4] = [
        |request| request.temperature(0.0),
        |request| request.top_k(3),
        |request| request.top_k(0).top_p(0.5),
        |request| request.top_k(40),
    ];
    let cases = (0..12).map(|n| (capitals[(n + n / 4) % 4], ways[n % 4]));
    let (requests, expected): (Vec<_>, Vec<_>) = cases
        .map(|((country, capital), way)| (way(format!("The capital of {country} is").into()), format!(" {capital}.")))
        .unzip();
    let reference = Reference::tiny();
    let device = common::device();
    let engine = &builder(TINY, &device).kv_blocks(16).max_step_tokens(32).build().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| reference.assert_scored_by(engine));
        let texts: Vec<_> = run_together(engine, &requests).into_iter().map(|done| done.text).collect();
        assert_eq!(texts, expected);
    })
}

#[test]
fn a_preempted_score_is_still_right() {
    let mut reference = Reference::tiny();
    reference.prompt_ids.truncate(128);
    reference.logprobs.truncate(127);
    let device = common::device();
    let engine = &builder(TINY, &device).kv_blocks(2).max_step_tokens(8).build().unwrap();
    // This holds the whole cache until the other two are in the queue.
    let blocker = engine.submit(greedy(scrambled_ids(0, 129), 128)).unwrap();
    let older = engine.submit(greedy(scrambled_ids(1, 124), 8)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| reference.assert_scored_by(engine));
        eventually(|| engine.stats().waiting == 2);
        drop(blocker);
    });
    assert_eq!(older.wait().unwrap().token_ids.len(), 8);
    assert_eq!(engine.stats().preemptions, 1);
}

#[test]
fn a_seed_repeats_a_sample() {
    let device = common::device();
    let engine = &builder(TINY, &device).build().unwrap();
    for top_k in [0, 50] {
        let request = Request::text("The").temperature(5.0).top_k(top_k).max_tokens(12).ignore_eos(true);
        let sample = |seed| run(engine, request.clone().seed(seed)).token_ids;
        assert_eq!(sample(1), sample(1));
        assert_ne!(sample(1), sample(2));
        assert_ne!(run(engine, request.clone()).token_ids, run(engine, request).token_ids);
    }
}

#[test]
fn the_models_repetition_penalty_applies_unless_overridden() {
    let model = common::copy_of_tiny();
    fs::write(model.path().join("generation_config.json"), r#"{"repetition_penalty": 1000, "max_new_tokens": 24}"#)
        .unwrap();
    let device = common::device();
    let engine = &builder(model.path(), &device).build().unwrap();
    let distinct = |request: Request| {
        let tokens = run(engine, request.ignore_eos(true)).token_ids;
        assert_eq!(tokens.len(), 24);
        tokens.into_iter().collect::<std::collections::BTreeSet<_>>().len()
    };
    assert_eq!(distinct(Request::text(FRANCE)), 24);
    assert!(distinct(Request::text(FRANCE).repetition_penalty(1.0)) < 24);
}

#[test]
fn generation_ends_at_the_context_or_the_cache() {
    let model = common::copy_of_tiny();
    common::edit_config(model.path(), "max_position_embeddings", 20);
    let device = common::device();
    let engine = Engine::builder(model.path()).on_device(device.clone()).max_batch(3).build().unwrap();
    assert_eq!(engine.kv_blocks(), 3);
    let completion = run(&engine, greedy(scrambled_ids(0, 17), usize::MAX));
    assert_eq!((completion.token_ids.len(), completion.finish_reason), (3, FinishReason::Length));
    assert_eq!(engine.score(scrambled_ids(0, 20)).unwrap().logprobs.len(), 19);

    let engine = &builder(TINY, &device).kv_blocks(1).build().unwrap();
    let completion = run(engine, Request::ids(scrambled_ids(0, 126)).ignore_eos(true));
    assert_eq!((completion.token_ids.len(), completion.finish_reason), (3, FinishReason::Length));
    let nothing = run(engine, greedy(FRANCE, 0));
    assert_eq!((nothing.token_ids.len(), nothing.finish_reason), (0, FinishReason::Length));
    let single = engine.score(vec![5]).unwrap();
    assert_eq!((single.logprobs.len(), single.perplexity()), (0, None));
}

#[test]
fn bad_requests_are_refused_and_harm_nothing() {
    let device = common::device();
    let engine = &builder(TINY, &device).build().unwrap();
    let cases = [
        (Request::text(""), "the prompt is empty"),
        (Request::ids([]), "the prompt is empty"),
        (Request::ids([1, VOCAB]), "token id 768 at position 1"),
        (Request::ids(vec![1; CONTEXT]), "4096 tokens, but the model's context of 4096 allows 4095"),
        (Request::ids([1]).max_tokens(2000), "needs 16 KV cache blocks for 2001 tokens"),
        (Request::ids([1]).temperature(-1.0), "temperature is -1"),
        (Request::ids([1]).temperature(f32::NAN), "temperature is NaN"),
        (Request::ids([1]).top_p(0.0), "top_p is 0"),
        (Request::ids([1]).top_p(1.5), "top_p is 1.5"),
        (Request::ids([1]).min_p(2.0), "min_p is 2"),
        (Request::ids([1]).repetition_penalty(0.0), "repetition_penalty is 0"),
    ];
    for (request, expected) in cases {
        let message = engine.submit(request).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(matches!(engine.score(""), Err(Error::EmptyPrompt)));
    assert!(matches!(engine.score(vec![1, VOCAB]), Err(Error::TokenOutOfRange { .. })));
    assert!(matches!(engine.score(vec![1; CONTEXT + 1]), Err(Error::PromptTooLong { .. })));
    assert!(matches!(engine.score(vec![1; CONTEXT]), Err(Error::CacheTooSmall { .. })));
    assert_eq!(run(engine, Request::text(FRANCE).top_k(usize::MAX).top_p(0.5)).text, " Paris.");
}

#[test]
fn bad_engine_settings_are_refused() {
    let device = common::device();
    let builder = || builder(TINY, &device);
    for builder in [builder().max_batch(0), builder().max_step_tokens(0), builder().kv_blocks(usize::MAX)] {
        assert!(matches!(builder.build(), Err(Error::BadSetting { .. })));
    }
    assert!(matches!(builder().kv_blocks(16_000_000).build(), Err(Error::NoRoomForCache { .. })));
}

#[test]
fn load_progress_rises_to_the_total() {
    let (sender, progress) = mpsc::channel();
    let device = common::device();
    let builder = builder(TINY, &device).on_load_progress(move |done, total| sender.send((done, total)).unwrap());
    builder.build().unwrap();
    let progress: Vec<_> = progress.iter().collect();
    assert!(progress.len() > 1 && progress.is_sorted());
    assert!(progress.last().is_some_and(|&(done, total)| done == total && total > 3_000_000));
}

#[test]
fn dropping_cancels_and_an_unread_request_stalls_nobody() {
    let device = common::device();
    let engine = &builder(TINY, &device).kv_blocks(32).max_batch(2).build().unwrap();
    let mut unread = endless(engine);
    assert_eq!(run(engine, FRANCE).text, " Paris.");
    let (second, queued) = (endless(engine), endless(engine));
    eventually(|| engine.stats().waiting == 1 && engine.stats().running == 2);
    drop((queued, second));
    assert_eq!(run(engine, FRANCE).text, " Paris.");
    // Had those run on, the last request could only have started after this one's end.
    eventually(|| engine.stats().running == 1 && engine.stats().waiting == 0);
    assert!(unread.next().unwrap().unwrap().finish_reason().is_none());
    assert_eq!(engine.stats().preemptions, 0);
    drop(unread);
    eventually(|| engine.stats().free_blocks == 32);
}

#[test]
fn a_generation_outlives_the_handle_and_frees_the_device_from_any_thread() {
    fn is_shareable<T: Clone + Send + Sync>(_: &T) {}
    let device = common::cpu_device(common::strict_options());
    let free = device.memory().unwrap().free;
    let engine = builder(TINY, &device).build().unwrap();
    is_shareable(&engine);
    assert!(device.memory().unwrap().free < free);
    let generation = engine.submit(FRANCE).unwrap();
    drop(engine);
    assert_eq!(thread::spawn(|| generation.wait()).join().unwrap().unwrap().text, " Paris.");
    assert_eq!(device.memory().unwrap().free, free);
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[test]
fn streams_without_a_runtime() {
    let device = common::device();
    let engine = &builder(TINY, &device).build().unwrap();
    let mut stream = engine.submit(FRANCE).unwrap().into_stream();
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut text = String::new();
    loop {
        match Pin::new(&mut stream).poll_next(&mut Context::from_waker(&waker)) {
            Poll::Pending => thread::park(),
            Poll::Ready(Some(event)) => text += event.unwrap().text(),
            Poll::Ready(None) => break,
        }
    }
    assert_eq!(text, " Paris.");
}

/// A task whose runtime has gone, so that waking it drops it.
struct Abandoned {
    stream: Mutex<Option<GenerationStream>>,
    dropped: mpsc::Sender<()>,
}

impl Wake for Abandoned {
    fn wake(self: Arc<Self>) {
        self.stream.lock().unwrap().take();
        self.dropped.send(()).unwrap();
    }
}

#[test]
fn a_waker_may_drop_its_stream() {
    let device = common::device();
    let engine = &builder(TINY, &device).max_batch(1).build().unwrap();
    // The second request waits behind the first, so its first poll is pending.
    let (first, second) = (endless(engine), engine.submit(greedy(FRANCE, 50)).unwrap());
    let (dropped, has_dropped) = mpsc::channel();
    let task = Arc::new(Abandoned { stream: Mutex::new(Some(second.into_stream())), dropped });
    let waker = Waker::from(task.clone());
    let polled = Pin::new(task.stream.lock().unwrap().as_mut().unwrap()).poll_next(&mut Context::from_waker(&waker));
    assert!(polled.is_pending());
    drop(first);
    has_dropped.recv_timeout(Duration::from_secs(120)).unwrap();
    assert_eq!(run(engine, FRANCE).text, " Paris.");
}

struct Panics;

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        panic!("a waker's bug");
    }
}

#[track_caller]
fn assert_stopped_by<T: std::fmt::Debug>(result: ascend_llm::Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::EngineStopped { .. }) && error.to_string().contains(cause), "{error}");
}

#[test]
fn a_panic_on_the_engines_thread_fails_every_request() {
    let device = common::device();
    let engine = &builder(TINY, &device).max_batch(2).build().unwrap();
    let (running, mut stream, waiting) = (endless(engine), endless(engine).into_stream(), endless(engine));
    let waker = Waker::from(Arc::new(Panics));
    while Pin::new(&mut stream).poll_next(&mut Context::from_waker(&waker)).is_ready() {}
    assert_stopped_by(running.wait(), "a waker's bug");
    assert_stopped_by(waiting.wait(), "a waker's bug");
    assert_stopped_by(engine.submit(FRANCE), "a waker's bug");
    assert_stopped_by(engine.score(FRANCE), "a waker's bug");
}

#[test]
fn a_step_that_finds_no_memory_fails_its_request_but_not_the_engine() {
    let device = common::cpu_device(common::strict_options().memory(32 << 20));
    let engine = Engine::builder(TINY).on_device(device.clone()).max_batch(1).max_step_tokens(256).build().unwrap();
    // Someone else takes the memory that was left for activations.
    let stream = acl::Stream::new(&device).unwrap();
    let taken: Vec<_> = std::iter::from_fn(|| Tensor::empty(&stream, &[1 << 14], DType::F32).ok()).collect();

    let error = engine.submit(scrambled_ids(0, 256)).unwrap().wait().unwrap_err();
    assert!(matches!(error, Error::StepFailed { .. }) && error.to_string().contains("memory"), "{error}");
    drop((taken, stream));
    assert_eq!(engine.submit(FRANCE).unwrap().wait().unwrap().text, " Paris.");
}

#[test]
fn nan_logits_fail_the_request_but_not_the_engine() {
    let model = common::copy_of_tiny();
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let head = 8 + header_len + header.info("lm_head.weight").unwrap().data_offsets.0;
    bytes[head..head + 2].copy_from_slice(&half::bf16::NAN.to_le_bytes());
    fs::write(path, bytes).unwrap();
    let device = common::device();
    let engine = &builder(model.path(), &device).build().unwrap();
    let sampled = engine.submit(Request::ids([1, 2, 3]).top_k(0)).unwrap().wait();
    assert!(matches!(sampled, Err(Error::NonFiniteLogits { position: 2, .. })), "{sampled:?}");
    let greedy = engine.submit(greedy(FRANCE, 4)).unwrap().wait();
    assert!(matches!(greedy, Err(Error::NonFiniteLogits { .. })), "{greedy:?}");
    assert!(matches!(engine.score(FRANCE), Err(Error::NonFiniteLogits { position: 0, .. })));
}
