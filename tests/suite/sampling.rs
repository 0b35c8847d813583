//! Sampling settings, stops, log-probabilities and context overrides, through the library.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ascend_llm::acl::Device;
use ascend_llm::{Completion, Engine, EngineBuilder, FinishReason, Request};
use serde_json::{Value, json};

use crate::common::{self, TINY};

const FRANCE: &str = "The capital of France is";
const VOCAB: usize = 768;

fn builder(model: impl AsRef<Path>, device: &Device) -> EngineBuilder {
    Engine::builder(model.as_ref()).on_device(device.clone()).kv_blocks(32)
}

fn run(engine: &Engine, request: Request) -> Completion {
    engine.submit(request).unwrap().wait().unwrap()
}

fn greedy(prompt: &str, tokens: usize) -> Request {
    Request::text(prompt).temperature(0.0).max_tokens(tokens).ignore_eos(true)
}

/// The settings' definitions, applied by sorting: `logits` after bias and penalties, to probabilities by token.
fn distribution(logits: &[f64], temperature: f64, top_k: usize, top_p: f64, min_p: f64) -> BTreeMap<u32, f64> {
    let mut tokens: Vec<_> = (0..).zip(logits).map(|(id, logit)| (id, (logit / temperature).exp())).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens.truncate(top_k);
    let (mut before, all, best) = (0.0, tokens.iter().map(|token| token.1).sum::<f64>(), tokens[0].1);
    tokens.retain(|&(_, weight)| {
        before += weight;
        (before - weight) / all < top_p && weight >= min_p * best
    });
    let all: f64 = tokens.iter().map(|token| token.1).sum();
    tokens.into_iter().map(|(id, weight)| (id, weight / all)).collect()
}

/// Pearson's test, with rare tokens pooled, at five standard deviations by Wilson and Hilferty's approximation.
#[track_caller]
fn assert_follows(draws: &[u32], expected: &BTreeMap<u32, f64>) {
    assert!(draws.iter().all(|id| expected.contains_key(id)), "a token that the settings exclude was drawn");
    let mut bins = vec![(0.0, 0.0)];
    for (id, p) in expected {
        if bins.last().unwrap().1 >= 25.0 {
            bins.push((0.0, 0.0));
        }
        let bin = bins.last_mut().unwrap();
        *bin = (bin.0 + draws.iter().filter(|&drawn| drawn == id).count() as f64, bin.1 + p * draws.len() as f64);
    }
    assert!(bins.len() >= 4, "too narrow a distribution to test: {expected:?}");
    let chi_squared: f64 = bins.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    let freedom = (bins.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    assert!(chi_squared < freedom * (1.0 - variance + 5.0 * variance.sqrt()).powi(3), "{chi_squared} in {bins:?}");
}

#[test]
fn draws_follow_the_distribution_that_scoring_implies() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let prompt = engine.tokenizer().unwrap().encode("The").unwrap();
    // Scoring shares no code with the sampler.
    let score = |id| *engine.score([&prompt[..], &[id]].concat()).unwrap().logprobs.last().unwrap();
    let mut logits: Vec<f64> = (0..VOCAB as u32).map(|id| score(id).into()).collect();
    let draws = |request: Request| -> Vec<u32> {
        let submit = |seed| engine.submit(request.clone().seed(seed).max_tokens(1)).unwrap();
        let generations: Vec<_> = (0..1500).map(submit).collect();
        generations.into_iter().map(|generation| generation.wait().unwrap().token_ids[0]).collect()
    };
    let request = || Request::ids(prompt.clone());
    assert_follows(&draws(request().temperature(3.0).top_k(12).top_p(0.9)), &distribution(&logits, 3.0, 12, 0.9, 0.0));

    let best = (0..VOCAB).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
    logits[best] -= 2.0;
    logits[767] += 9.0;
    let biased = request().logit_bias([(best as u32, -2.0), (767, 9.0)]).temperature(2.0).top_k(0).top_p(0.95);
    assert_follows(&draws(biased.min_p(0.01)), &distribution(&logits, 2.0, VOCAB, 0.95, 0.01));
}

#[test]
fn presence_and_frequency_count_the_output_and_not_the_prompt() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let prompt = "The capital of France is Paris. The capital of France is";
    for (presence, frequency) in [(2.0, 0.0), (0.0, 2.0), (-2.0, 0.5), (1.0, -2.0)] {
        let request = greedy(prompt, 60).presence_penalty(presence).frequency_penalty(frequency);
        let output = run(&engine, request.clone().logprobs(VOCAB));
        let mut changed = 0;
        for (position, logprobs) in output.logprobs.iter().enumerate() {
            let penalised = |&(id, logprob): &(u32, f32)| {
                let count = output.token_ids[..position].iter().filter(|&&earlier| earlier == id).count() as f32;
                logprob - frequency * count - presence * count.min(1.0)
            };
            let best = logprobs.top.iter().map(penalised).fold(f32::MIN, f32::max);
            assert!(best - penalised(&(output.token_ids[position], logprobs.logprob)) < 1e-4, "at {position}");
            changed += usize::from(logprobs.logprob < logprobs.top[0].1);
        }
        assert!(changed > 0, "{presence} and {frequency} changed nothing");
        assert_eq!(run(&engine, request).token_ids, output.token_ids, "without log-probabilities");
    }
}

#[test]
fn logprobs_are_the_models_own_whatever_is_downloaded() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let hot = || greedy("The", 1).temperature(5.0).seed(3);
    let requests =
        [greedy("The", 1).logprobs(4), hot(), hot().logprobs(4), hot().top_k(0).logprobs(4), hot().logprobs(0)];
    let together = requests.map(|request| engine.submit(request).unwrap());
    let outputs = together.map(|generation| generation.wait().unwrap());
    assert_eq!(
        outputs.each_ref().map(|output| output.logprobs.first().map(|token| token.top.len())),
        [Some(4), None, Some(4), Some(4), Some(0)]
    );
    assert_eq!(outputs[1].token_ids, outputs[2].token_ids);
    assert_eq!(outputs[0].token_ids[0], outputs[0].logprobs[0].top[0].0);
    for output in &outputs {
        for logprobs in &output.logprobs {
            assert!(logprobs.top.is_sorted_by(|a, b| a.1 >= b.1));
            for &(id, logprob) in logprobs.top.iter().chain([&(output.token_ids[0], logprobs.logprob)]) {
                let scored = engine.score([&output.prompt_ids[..], &[id]].concat()).unwrap();
                approx::assert_abs_diff_eq!(logprob, *scored.logprobs.last().unwrap(), epsilon = 1e-4);
            }
        }
    }
}

/// One request for each way of choosing a token, of six tokens each.
fn every_setting() -> Vec<Request> {
    let hot =
        || greedy("The capital of France is Paris. The capital of", 6).temperature(1.5).top_k(0).top_p(1.0).seed(2);
    vec![
        hot().temperature(0.0),
        hot().top_k(20).top_p(0.95),
        hot().top_p(0.9),
        hot(),
        hot().min_p(0.05),
        hot().top_k(20).logit_bias([(5, 8.0), (700, -100.0)]),
        hot().repetition_penalty(1.3).presence_penalty(1.0).frequency_penalty(-0.5),
        hot().stop_tokens([9, 600]).min_tokens(6),
        hot().logprobs(20),
        #[cfg(feature = "json-schema")]
        hot().ignore_eos(false).json_schema(json!({"type": "string", "minLength": 40})),
    ]
}

/// A row of this model's logits has 1,536 bytes. The sampler's own tests count at Qwen3's vocabulary.
#[test]
fn a_token_downloads_eight_bytes_and_its_logprobs_also_on_two_ranks() {
    for ranks in [1, 2] {
        common::with_cpu_devices(common::strict_options(), ranks, |devices, _| {
            let engine = Engine::builder(TINY).on_devices(devices.to_vec()).max_batch(1).kv_blocks(2).build().unwrap();
            let downloaded = || devices.iter().map(|device| device.counters().download_bytes).sum::<u64>();
            for request in every_setting() {
                let (before, limit) = (downloaded(), if request.wants_logprobs() { 12 + 20 * 12 } else { 8 });
                let tokens = run(&engine, request.clone()).token_ids.len() as u64;
                assert!((tokens..=tokens * limit).contains(&(downloaded() - before)), "{request:?} on {ranks}");
            }
        });
    }
}

#[test]
fn a_seed_gives_the_same_tokens_alone_in_a_mixed_batch_and_with_drafts() {
    let device = common::device();
    // The bias makes the output repeat, so that drafts are accepted until the penalty ends that.
    let repeating = greedy("a a a a", 24).temperature(0.7).seed(1).logit_bias([(7, 40.0)]).frequency_penalty(2.0);
    let requests = [every_setting(), vec![repeating.clone().top_k(0), repeating.top_k(5)]].concat();
    let engine = builder(TINY, &device).build().unwrap();
    let alone: Vec<_> = requests.iter().map(|request| run(&engine, request.clone()).token_ids).collect();
    assert!(alone.last().is_some_and(|ids| ids[..8] == [7; 8] && ids.iter().any(|&id| id != 7)), "{alone:?}");
    drop(engine);
    let engine = builder(TINY, &device).max_batch(16).speculate(3).build().unwrap();
    let together: Vec<_> = requests.into_iter().map(|request| engine.submit(request).unwrap()).collect();
    assert_eq!(Vec::from_iter(together.into_iter().map(|generation| generation.wait().unwrap().token_ids)), alone);
}

#[test]
fn a_stop_string_is_cut_wherever_it_starts_and_never_leaks() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let whole = run(&engine, greedy("The capital of", 8));
    let characters: Vec<_> = whole.text.chars().collect();
    assert!(characters.len() > 12, "{}", whole.text);
    for stop in characters.windows(5).map(String::from_iter) {
        let cut = run(&engine, greedy("The capital of", 8).stop_strings([&stop, "never"]));
        assert_eq!((&cut.text[..], cut.finish_reason), (whole.text.split(&stop).next().unwrap(), FinishReason::Stop));
        assert!(whole.token_ids.starts_with(&cut.token_ids));
    }

    // All of the text is the start of a stop string, so it waits for the end, whichever that is.
    for (request, reason) in
        [(greedy(FRANCE, 2), FinishReason::Length), (greedy(FRANCE, 9).ignore_eos(false), FinishReason::Stop)]
    {
        let expected = run(&engine, request.clone()).text;
        let events: Vec<_> = engine.submit(request.stop_strings([" Paris.!"])).unwrap().map(Result::unwrap).collect();
        let (last, earlier) = events.split_last().unwrap();
        assert!(!earlier.is_empty() && earlier.iter().all(|event| event.text().is_empty()));
        assert_eq!((last.text(), last.finish_reason()), (&expected[..], Some(reason)));
    }
}

#[test]
fn a_stop_token_ends_it_even_when_the_models_are_ignored() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let dot = engine.tokenizer().unwrap().encode(".").unwrap()[0];
    let output = run(&engine, greedy(FRANCE, 9).stop_tokens([700, dot, 1]));
    assert_eq!((&output.text[..], output.finish_reason), (" Paris", FinishReason::Stop));
    assert_eq!(output.token_ids.last(), Some(&dot));
}

#[test]
fn ids_past_the_tokenizers_last_have_no_text() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    assert!(engine.tokenizer().unwrap().vocab_size() < VOCAB);
    let request = Request::ids([5, 767]).max_tokens(3).logit_bias([(767, 100.0)]).stop_strings(["a"]).logprobs(2);
    let output = run(&engine, request.repetition_penalty(1.1));
    assert_eq!((&output.token_ids[..], &output.text[..], output.logprobs.len()), (&[767; 3][..], "", 3));
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let request = || Request::text(FRANCE);
    for (request, expected) in [
        (request().presence_penalty(2.5), "presence_penalty is 2.5"),
        (request().frequency_penalty(f32::NAN), "frequency_penalty is NaN"),
        (request().logit_bias([(1, 101.0)]), "logit_bias is 101"),
        (request().logit_bias([(768, 1.0)]), "token id 768 in logit_bias"),
        (request().stop_tokens([768]), "token id 768 in stop_token_ids"),
        (request().stop_strings([""]), "stop is given a string of 0 bytes"),
        (request().stop_strings(["a"; 257]), "stop is a list of 257 strings"),
        (request().logprobs(1025), "logprobs is 1025"),
    ] {
        let error = engine.submit(request).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn rope_scaling_equals_the_same_setting_in_the_config_and_keeps_theta() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048 });
    let mut yarn_with_theta = yarn.clone();
    yarn_with_theta["rope_theta"] = 5e4.into();
    let device = common::device();
    let model = common::copy_of_tiny();
    let load = |parameters: Value, scaling: Option<&Value>| {
        common::edit_config(model.path(), "rope_parameters", parameters);
        let builder = scaling.cloned().into_iter().fold(builder(&model, &device), EngineBuilder::rope_scaling);
        let engine = builder.build().unwrap();
        (engine.config().clone(), engine.score(FRANCE).unwrap())
    };
    let edited = load(yarn_with_theta.clone(), None);
    assert_eq!((edited.0.max_context, edited.0.rope.theta), (8192, 5e4));
    assert_eq!(load(json!({ "rope_theta": 5e4 }), Some(&yarn)), edited);

    let plain = load(json!({ "rope_theta": 5e4 }), None);
    assert_ne!(plain.1, edited.1);
    assert_eq!(load(yarn_with_theta, Some(&json!({ "rope_type": "default" }))), plain);

    common::edit_config(model.path(), "rope_theta", 5e4);
    assert_eq!(load(Value::Null, Some(&yarn)), edited, "with theta where transformers 4 has it");

    let error = builder(TINY, &device).rope_scaling(json!({ "rope_type": "yarn" })).build().unwrap_err();
    assert!(error.to_string().starts_with("`factor` in --rope-scaling is absent"), "{error}");
}

#[test]
fn max_model_len_limits_requests_and_shrinks_the_rope_tables() {
    let device = common::device();
    let short = builder(TINY, &device).max_model_len(16).build().unwrap();
    let output = run(&short, greedy(FRANCE, 100));
    assert_eq!(output.prompt_ids.len() + output.token_ids.len(), 16);
    assert!(short.submit(vec![1; 16]).unwrap_err().to_string().contains("context of 16"));
    drop(short);
    let error = builder(TINY, &device).max_model_len(4097).build().unwrap_err().to_string();
    assert!(error.contains("4096 tokens, not 4097") && error.contains("--rope-scaling"), "{error}");

    // The whole context's tables would be 8 GB.
    let model = common::copy_of_tiny();
    common::edit_config(model.path(), "max_position_embeddings", 1 << 24);
    let engine = builder(&model, &device).max_model_len(256).build().unwrap();
    assert!(run(&engine, greedy(FRANCE, 4)).text.starts_with(" Paris."));
}

#[test]
fn a_damaged_tokenizer_fails_only_what_needs_it() {
    let device = common::device();
    let model = common::copy_of_tiny();
    fs::write(model.path().join("tokenizer.json"), "{").unwrap();
    let error = builder(&model, &device).require_tokenizer(true).build().unwrap_err();
    assert!(error.to_string().contains("not a valid tokenizer"), "{error}");
    let engine = builder(&model, &device).build().unwrap();
    assert_eq!(run(&engine, Request::ids([5]).max_tokens(2).ignore_eos(true)).token_ids.len(), 2);
    assert!(engine.submit(FRANCE).unwrap_err().to_string().contains("not a valid tokenizer"));
    assert!(engine.submit(Request::ids([5]).stop_strings(["a"])).unwrap_err().to_string().contains("tokenizer.json"));
}
