//! A draft head changes how soon a request ends, and nothing else.

use std::collections::HashMap;
use std::path::Path;

use ascend_llm::checkpoint::IntType;
use ascend_llm::{Completion, Engine, EngineBuilder, Message, Request};

use crate::common::{self, TINY};
use crate::deepseek::{self, without_expert_ties};
use crate::engine::{assert_same_up_to_a_tie, eventually, greedy, run, run_together};
use crate::hybrid_fixture::{self, Kind};
use crate::random_head::{TINY_HEAD, hybrid_with_repeating_mtp, random_head, with_mtp};
use crate::random_model::{random_ids, random_model, random_model_with_experts};

type Configure = fn(EngineBuilder) -> EngineBuilder;

/// A name, the ranks and the settings. Each has a batch and the prefix cache.
const CONDITIONS: [(&str, usize, Configure); 6] = [
    ("batched", 1, |builder| builder),
    ("chunked", 1, |builder| builder.max_step_tokens(23)),
    ("preempted", 1, |builder| builder.kv_blocks(3)),
    ("split", 2, |builder| builder),
    ("expert parallel", 2, |builder| builder.expert_parallel(true)),
    ("quantised", 1, |builder| builder.quantize(IntType::Int8)),
];

/// Gives `check` an engine without a head and one with. They are deterministic, so that no clock shortens their drafts.
fn with_and_without(
    model: &Path,
    (ranks, configure): (usize, Configure),
    head: impl Fn(EngineBuilder) -> EngineBuilder,
    check: impl FnOnce(&Engine, &Engine),
) {
    let options = common::strict_options().devices(ranks).memory(ranks * common::ROOMY).threads(1);
    let instance = acl_cpu::Instance::new(options);
    let devices =
        Vec::from_iter((0..ranks).map(|index| ascend_llm::acl::Device::on_cpu_index(&instance, index).unwrap()));
    let builder = || {
        let builder = Engine::builder(model).on_devices(devices.clone()).deterministic(true);
        configure(builder.max_model_len(256).max_batch(8).kv_blocks(24))
    };
    check(&builder().build().unwrap(), &head(builder()).build().unwrap());
    assert_eq!(instance.violations(), [""; 0]);
}

/// Two that share a block, and two that grow into a second.
fn crowd(vocab: u32) -> Vec<Request> {
    let shared = random_ids(0, 131, vocab);
    let prompts =
        [random_ids(1, 122, vocab), random_ids(2, 120, vocab), shared.clone(), [&shared[..], &[1, 2]].concat()];
    prompts.map(|prompt| greedy(prompt, 14)).into()
}

fn check_greedy(name: &str, plain: &Engine, drafting: &Engine, requests: &[Request]) -> Vec<Completion> {
    let (expected, completions) = (run_together(plain, requests), run_together(drafting, requests));
    expected.iter().zip(&completions).for_each(|(expected, got)| assert_same_up_to_a_tie(plain, expected, got));
    eventually(|| drafting.stats().used_blocks == 0);
    let stats = drafting.stats();
    assert_eq!(completions.iter().map(|it| it.accepted_tokens as u64).sum::<u64>(), stats.accepted_tokens, "{name}");
    assert!(stats.drafted_tokens > stats.accepted_tokens && stats.prefix_hit_tokens > 0, "{name}: {stats:?}");
    completions
}

fn question(country: &str) -> Request {
    Request::chat([Message::user(format!("What is the capital of {country}?"))]).temperature(0.0).max_tokens(40)
}

#[test]
fn greedy_output_is_that_without_a_head() {
    let requests = [crowd(750), ["Italy", "Norway", "Egypt"].map(question).into()].concat();
    for (name, ranks, configure) in CONDITIONS {
        let head = |builder: EngineBuilder| builder.draft_model(TINY_HEAD).speculate(3);
        with_and_without(Path::new(TINY), (ranks, configure), head, |plain, drafting| {
            for answer in &check_greedy(name, plain, drafting, &requests)[4..] {
                let (tokens, steps) = (answer.token_ids.len(), answer.token_ids.len() - answer.accepted_tokens);
                assert!(10 * tokens >= 15 * steps, "{name}: {tokens} tokens in {steps} steps");
            }
        });
    }
}

#[test]
fn greedy_output_is_that_without_the_checkpoints_own_layer() {
    let (latent, hybrid) = (deepseek::model(), hybrid_fixture::write(Kind::Moe));
    for model in [with_mtp(without_expert_ties(latent.path())), with_mtp(hybrid.path())] {
        for (name, ranks, configure) in [CONDITIONS[1], CONDITIONS[2], CONDITIONS[4]] {
            with_and_without(
                model.path(),
                (ranks, configure),
                |builder| builder.speculate(2),
                |plain, drafting| {
                    check_greedy(name, plain, drafting, &crowd(64));
                },
            );
        }
    }
}

#[test]
fn a_seed_gives_the_same_tokens_under_every_penalty() {
    let model = random_model(8, 1.0);
    let head = random_head(model.path(), 1);
    let head = |builder: EngineBuilder| builder.draft_model(head.path()).speculate(3);
    with_and_without(model.path(), (1, |builder| builder), head, |plain, drafting| {
        for seed in 0..4 {
            let request = Request::ids(random_ids(seed, 20, 8)).max_tokens(30).seed(seed).temperature(0.7);
            for request in [
                request.clone().top_k(2).presence_penalty(1.5).logprobs(1),
                request.clone().temperature(0.0).frequency_penalty(0.3).prompt_logprobs(0),
                request.top_p(0.8).repetition_penalty(1.3).stop_tokens([2]).min_tokens(9),
            ] {
                assert_eq!(run(drafting, request.clone()).token_ids, run(plain, request).token_ids);
            }
        }
        eventually(|| drafting.stats().used_blocks == 0);
        assert!(drafting.stats().accepted_tokens > 15, "{:?}", drafting.stats());
    });
}

/// The second and third tokens, of a vocabulary of four, against the probabilities that scoring gives without a head. The
/// first comes with the prompt, before any draft.
#[test]
fn samples_follow_the_models_distribution() {
    const SAMPLES: u64 = 400;
    /// Chi-squared with 15 degrees of freedom exceeds this once in 10,000 times.
    const BOUND: f64 = 44.3;
    let model = random_model_with_experts(4, 0.4, 2);
    let head = random_head(model.path(), 1);
    for (name, ranks, configure) in CONDITIONS {
        // The one is cached, and the other soon needs a second block.
        let prompt = random_ids(0, if name == "preempted" { 126 } else { 130 }, 4);
        let head = |builder: EngineBuilder| builder.draft_model(head.path()).speculate(2);
        with_and_without(model.path(), (ranks, configure), head, |plain, drafting| {
            let request = |seed| Request::ids(prompt.clone()).temperature(1.0).top_k(0).max_tokens(4).seed(seed);
            let mut counts = HashMap::<_, f64>::new();
            for sample in run_together(drafting, &Vec::from_iter((0..SAMPLES).map(request))) {
                *counts.entry([sample.token_ids[1], sample.token_ids[2]]).or_default() += 1.0;
            }
            let probability = |tokens: [u32; 3]| {
                let logprobs = plain.score([&prompt[..], &tokens].concat()).unwrap().logprobs;
                f64::from(logprobs[prompt.len() - 1..].iter().sum::<f32>()).exp()
            };
            let deviation = |outcome: u32| {
                let pair = [outcome / 4, outcome % 4];
                let expected = (0..4).map(|first| probability([first, pair[0], pair[1]])).sum::<f64>() * SAMPLES as f64;
                assert!(expected >= 5.0, "{pair:?} is too rare for the test");
                (counts.get(&pair).unwrap_or(&0.0) - expected).powi(2) / expected
            };
            let chi_squared: f64 = (0..16).map(deviation).sum();
            assert!(chi_squared < BOUND, "chi-squared is {chi_squared} when {name}");
            assert!(drafting.stats().accepted_tokens > SAMPLES / 10, "{name}: {:?}", drafting.stats());
        });
    }
}

/// The first three tokens, which a bias holds to two ids. Bit `i` of an outcome says which of them token `i` is.
#[test]
fn samples_follow_the_models_distribution_with_the_checkpoints_own_layer() {
    const SAMPLES: u64 = 100;
    /// Chi-squared with 7 degrees of freedom exceeds this once in 10,000 times.
    const BOUND: f64 = 29.9;
    const IDS: [u32; 2] = [3, 7];
    /// At 1 the model nearly always repeats itself, and few drafts would be rejected.
    const TEMPERATURE: f32 = 4.0;
    let model = hybrid_with_repeating_mtp();
    let tokens = |outcome: usize| [0, 1, 2].map(|place: usize| IDS[(outcome >> place) & 1]);
    for (name, ranks, configure) in [CONDITIONS[1], CONDITIONS[2], CONDITIONS[3], CONDITIONS[5]] {
        let prompt = random_ids(0, if name == "preempted" { 126 } else { 5 }, 64);
        let head = |builder: EngineBuilder| builder.speculate(2);
        with_and_without(model.path(), (ranks, configure), head, |plain, drafting| {
            let request =
                Request::ids(prompt.clone()).temperature(TEMPERATURE).top_k(0).logit_bias(IDS.map(|id| (id, 100.0)));
            let requests = Vec::from_iter((0..SAMPLES).map(|seed| request.clone().max_tokens(4).seed(seed)));
            let samples = run_together(drafting, &requests);
            let score = |outcome: usize| plain.score([&prompt[..], &tokens(outcome)].concat()).unwrap().logprobs;
            let logprobs = Vec::from_iter((0..8).map(|outcome| score(outcome).split_off(prompt.len() - 1)));
            let deviation = |outcome: usize| {
                let odds_against = |place: usize| {
                    f64::from((logprobs[outcome ^ (1 << place)][place] - logprobs[outcome][place]) / TEMPERATURE).exp()
                };
                let expected = SAMPLES as f64 / (0..3).map(|place| 1.0 + odds_against(place)).product::<f64>();
                let count = samples.iter().filter(|sample| sample.token_ids[..3] == tokens(outcome)).count();
                // The bound does not hold for rarer outcomes.
                (count as f64 - expected).powi(2) / expected.max(5.0)
            };
            let chi_squared: f64 = (0..8).map(deviation).sum();
            let stats = drafting.stats();
            assert!(chi_squared < BOUND, "chi-squared is {chi_squared} when {name}");
            let rejected = stats.drafted_tokens - stats.accepted_tokens;
            assert!(stats.accepted_tokens.min(rejected) > SAMPLES / 4, "{name}: {stats:?}");
        });
    }
}
