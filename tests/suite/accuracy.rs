//! Whole models against transformers. `test-data/README.md` describes the references.

use std::path::Path;

use acl_cpu::Profile;
use ascend_llm::acl::{DType, Device, Stream, ops};
use ascend_llm::checkpoint::{self, Checkpoint};
use ascend_llm::model::{BLOCK_SIZE, Batch, Model};
use ascend_llm::{Completion, Engine, Request};
use serde::Deserialize;

use crate::checkpoint_fixture::assert_refused;
use crate::common;
use crate::engine::{TIE, greedy, run_together};

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
    /// The continuations hold only so many of the vocabulary's first tokens, or any if this is 0.
    #[serde(default)]
    among: u32,
}

#[derive(Deserialize)]
struct Case {
    prompt_ids: Vec<u32>,
    logprobs: Runs,
    continuation: Continuation,
}

#[derive(Deserialize)]
struct Continuation {
    token_ids: Vec<u32>,
    logprobs: Runs,
    /// Between the two best logits.
    gaps: Vec<f32>,
}

#[derive(Deserialize)]
struct Runs {
    f32: Vec<f32>,
    bf16: Vec<f32>,
}

/// Absolute errors against transformers in f32, summed: ours, and those of its own bf16 run.
#[derive(Default)]
struct Errors {
    ours: f32,
    noise: f32,
    count: usize,
}

impl Errors {
    fn add(&mut self, ours: &[f32], runs: &Runs) {
        assert_eq!(ours.len(), runs.f32.len());
        let distance = |run: &[f32]| run.iter().zip(&runs.f32).map(|(a, b)| (a - b).abs()).sum::<f32>();
        self.ours += distance(ours);
        self.noise += distance(&runs.bf16);
        self.count += ours.len();
    }

    fn assert_within_twice_the_noise(&self, what: &str) {
        let (ours, noise) = (self.ours / self.count as f32, self.noise / self.count as f32);
        println!("{what}: off by {ours:.4} on average, {:.2} times transformers' bf16 run", ours / noise);
        assert!(ours <= 2.0 * noise, "{what}: off by {ours} on average, but transformers' bf16 run only by {noise}");
    }
}

pub fn load(device: &Device, dir: impl AsRef<Path>) -> Model {
    Model::load(&Stream::new(device).unwrap(), &Checkpoint::open(dir).unwrap(), &mut |_, _| {}).unwrap()
}

/// The log-probability of each token after the first. `steps` gives the tokens of the first steps, and the rest are
/// run singly.
fn logprobs(model: &Model, tokens: &[u32], steps: &[usize]) -> Vec<f32> {
    let block_count = tokens.len().div_ceil(BLOCK_SIZE);
    let mut cache = model.new_cache(block_count).unwrap();
    let blocks: Vec<u32> = (0..block_count as u32).rev().collect();
    let vocab = model.config().vocab_size;
    let mut result = Vec::new();
    let singly = tokens.len() - 1 - steps.iter().sum::<usize>();
    for &len in steps.iter().chain(&vec![1; singly]) {
        let new = &tokens[result.len()..][..len];
        let mut batch = Batch::new();
        batch.push(new, result.len(), &blocks, new.len());
        let hidden = model.forward(&batch, &mut cache).unwrap();
        for start in (0..new.len()).step_by(64) {
            let logits = model.logits(&hidden.narrow(0, start, 64.min(new.len() - start)).unwrap()).unwrap();
            let rows = ops::log_softmax(&ops::cast(&logits, DType::F32).unwrap()).unwrap().to_vec::<f32>().unwrap();
            rows.chunks(vocab).for_each(|row| result.push(row[tokens[result.len() + 1] as usize]));
        }
    }
    result
}

/// Steps that add up to `tokens`, on either side of the 16 that latent attention takes without gathering.
fn chunks(mut tokens: usize) -> Vec<usize> {
    let lengths = [3, 40, 16, 2, 17, 5, 30, 4, 9, 7, 1000].into_iter().cycle().map(|len: usize| {
        let len = len.min(tokens);
        tokens -= len;
        len
    });
    lengths.take_while(|&len| len > 0).collect()
}

pub fn check_against_transformers(device: &Device, dir: impl AsRef<Path>, reference: impl AsRef<Path>, label: &str) {
    check_model(&load(device, dir), reference, usize::MAX, label);
}

/// CANN 8.1 must refuse latent and linear attention, and run everything else.
pub fn check_on_every_profile(dir: &Path, reference: &Path, label: &str) {
    check_against_transformers(&common::device(), dir, reference, label);
    for profile in [Profile::Cann8_1, Profile::Next] {
        let device = common::cpu_device(common::strict_options().profile(profile).strict(profile == Profile::Cann8_1));
        let checkpoint = Checkpoint::open(dir).unwrap();
        let config = checkpoint.config();
        let lacking = config.latent.map(|_| "latent attention").or(config.linear.map(|_| "GatedDeltaRule"));
        if let Some(lacking) = lacking.filter(|_| profile == Profile::Cann8_1) {
            let loaded = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| {});
            assert_refused(loaded, &[lacking, "install a newer toolkit"]);
        } else {
            check_against_transformers(&device, dir, reference, &format!("{label}, {profile}"));
        }
    }
}

/// Runs the reference's prompts of up to `longest` tokens.
pub fn check_model(model: &Model, reference: impl AsRef<Path>, longest: usize, label: &str) {
    let reference: Reference = serde_json::from_slice(&std::fs::read(reference).unwrap()).unwrap();
    let [mut prefilled, mut chunked, mut decoded] = [(); 3].map(|()| Errors::default());
    for Case { prompt_ids, logprobs: runs, continuation } in &reference.cases {
        if prompt_ids.len() > longest {
            continue;
        }
        let tokens = [&prompt_ids[..], &continuation.token_ids].concat();
        let ours = logprobs(model, &tokens, &[prompt_ids.len()]);
        let (prompt, rest) = ours.split_at(prompt_ids.len() - 1);
        prefilled.add(prompt, runs);
        decoded.add(rest, &continuation.logprobs);
        // The prompt that crosses into a second block is also run token by token.
        if prompt_ids.len() == BLOCK_SIZE + 1 {
            decoded.add(&logprobs(model, prompt_ids, &[]), runs);
        }
        // The same tokens as for the prefill, since a few of them make most of an MoE model's noise.
        chunked.add(&logprobs(model, &tokens, &chunks(prompt_ids.len() + 8))[..prompt_ids.len() - 1], runs);
    }
    prefilled.assert_within_twice_the_noise(&format!("{label}, prefill"));
    chunked.assert_within_twice_the_noise(&format!("{label}, chunks"));
    decoded.assert_within_twice_the_noise(&format!("{label}, decode"));
}

/// Runs the reference's longest prompt token by token.
pub fn check_long_decode(model: &Model, reference: impl AsRef<Path>, label: &str) {
    let Reference { cases, .. } = serde_json::from_slice(&std::fs::read(reference).unwrap()).unwrap();
    let (case, mut decoded) = (cases.iter().max_by_key(|case| case.prompt_ids.len()).unwrap(), Errors::default());
    decoded.add(&logprobs(model, &case.prompt_ids, &[]), &case.logprobs);
    decoded.assert_within_twice_the_noise(&format!("{label}, decode of {} tokens", case.prompt_ids.len()));
}

/// Scores the reference's prompts and continues them greedily, which may part from transformers only at a tie.
pub fn check_engine(engine: &Engine, reference: impl AsRef<Path>, label: &str) {
    let Reference { cases, .. } = serde_json::from_slice(&std::fs::read(&reference).unwrap()).unwrap();
    let mut scored = Errors::default();
    for case in &cases {
        scored.add(&engine.score(case.prompt_ids.clone()).unwrap().logprobs, &case.logprobs);
    }
    scored.assert_within_twice_the_noise(&format!("{label}, score"));
    check_greedy(reference, label, None, |requests| run_together(engine, requests));
}

/// `run` completes a greedy request for each of the reference's prompts. One that parts from transformers at a tie goes
/// on from transformers' token, if there is an engine for `after_ties`.
pub fn check_greedy(
    reference: impl AsRef<Path>,
    label: &str,
    after_ties: Option<&Engine>,
    run: impl FnOnce(&[Request]) -> Vec<Completion>,
) {
    let Reference { cases, among } = serde_json::from_slice(&std::fs::read(reference).unwrap()).unwrap();
    let mut decoded = Errors::default();
    let request = |case: &Case, start: usize| {
        let (given, wanted) = case.continuation.token_ids.split_at(start);
        greedy([&case.prompt_ids, given].concat(), wanted.len())
            .logprobs(1)
            .logit_bias((0..among).map(|token| (token, 100.0)))
    };
    for (case, mut ours) in cases.iter().zip(run(&Vec::from_iter(cases.iter().map(|case| request(case, 0))))) {
        let (Continuation { token_ids, logprobs, gaps }, mut start) = (&case.continuation, 0);
        loop {
            let same = token_ids[start..].iter().zip(&ours.token_ids).take_while(|(a, b)| a == b).count();
            let end = start + same;
            assert!(
                gaps.get(end).is_none_or(|&gap| gap <= TIE),
                "{label}: {:?} parts from {token_ids:?}",
                ours.token_ids
            );
            let runs = Runs { f32: logprobs.f32[start..end].into(), bf16: logprobs.bf16[start..end].into() };
            decoded.add(&Vec::from_iter(ours.logprobs[..same].iter().map(|token| token.logprob)), &runs);
            start = end + 1;
            let Some(engine) = after_ties.filter(|_| start < token_ids.len()) else { break };
            ours = crate::engine::run(engine, request(case, start));
        }
    }
    let total: usize = cases.iter().map(|case| case.continuation.token_ids.len()).sum();
    assert!(2 * decoded.count >= total, "{label}: ties leave only {} of {total} tokens to compare", decoded.count);
    decoded.assert_within_twice_the_noise(&format!("{label}, {} of {total} greedy tokens", decoded.count));
}

fn check_tiny(device: &Device, label: &str) {
    let reference = common::repository_path("test-data/reference/tiny-qwen3-moe.json");
    check_against_transformers(device, common::TINY, reference, label);
}

#[test]
fn tiny_model_agrees_with_transformers() {
    check_tiny(&common::device(), "tiny");
}

#[test]
fn tiny_model_agrees_with_transformers_on_every_profile_and_without_strict_mode() {
    for profile in [Profile::Cann8_1, Profile::Next] {
        check_tiny(&common::cpu_device(common::strict_options().profile(profile)), &format!("tiny, {profile}"));
    }
    check_tiny(&common::cpu_device(common::strict_options().strict(false)), "tiny, not strict");
}

#[test]
fn decoding_token_by_token_agrees_with_one_prefill() {
    let device = common::device();
    let model = load(&device, common::TINY);
    let reference = std::fs::read(common::repository_path("test-data/reference/tiny-qwen3-moe.json")).unwrap();
    let reference: Reference = serde_json::from_slice(&reference).unwrap();
    let case = reference.cases.iter().find(|case| case.prompt_ids.len() == BLOCK_SIZE + 1).unwrap();
    let (prefilled, decoded) =
        (logprobs(&model, &case.prompt_ids, &[BLOCK_SIZE]), logprobs(&model, &case.prompt_ids, &[]));
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>();
    assert!(distance(&prefilled, &decoded) <= distance(&case.logprobs.bf16, &case.logprobs.f32));
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn random_models_agree_with_transformers() {
    let models = common::random_models();
    assert!(models.len() >= 14, "{models:?}");
    for dir in models {
        check_on_every_profile(&dir, &dir.join("reference.json"), &dir.file_name().unwrap().to_string_lossy());
    }
}

#[test]
#[ignore = "downloads HuggingFaceTB/SmolLM2-135M-Instruct"]
fn smollm2_agrees_with_transformers() {
    let dir = checkpoint::locate(common::SMOLLM2).unwrap();
    let reference = common::repository_path("test-data/reference/SmolLM2-135M-Instruct.json");
    check_against_transformers(&common::device_with_memory(2 << 30), dir, reference, "SmolLM2");
}

#[test]
#[ignore = "reads ../shared/checkpoints"]
fn both_expert_layouts_saved_by_transformers_give_its_logits() {
    let shared = common::repository_path("../shared/checkpoints");
    let file = std::fs::read(shared.join("tiny-moe-logits.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&file).unwrap();
    let ids = file.tensor("input_ids").unwrap();
    let tokens: Vec<u32> =
        ids.data().chunks(ids.dtype().bitsize() / 8).map(|id| bytemuck::pod_read_unaligned(&id[..4])).collect();
    let expected: Vec<f32> =
        file.tensor("expect.logits").unwrap().data().chunks(4).map(bytemuck::pod_read_unaligned).collect();
    for name in ["tiny-moe-per-expert", "tiny-moe-fused"] {
        let device = common::device();
        let model = load(&device, shared.join(name));
        let mut batch = Batch::new();
        batch.push(&tokens, 0, &[0], tokens.len());
        let hidden = model.forward(&batch, &mut model.new_cache(1).unwrap()).unwrap();
        let error = common::relative_l2(&model.logits(&hidden).unwrap().to_f32().unwrap(), &expected);
        // transformers' own bf16 run is off by 0.009.
        assert!(error <= 2.0 * 0.009, "{name}: {error}");
    }
}
