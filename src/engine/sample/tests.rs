use super::*;

fn plain() -> Sampling {
    Sampling {
        vocab_size: 5,
        temperature: 1.0,
        top_k: None,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        logit_bias: Vec::new(),
        logprobs: None,
        min_tokens: 0,
        stop_tokens: Vec::new(),
    }
}

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

/// The first token after `prompt`, with `count` seeds.
fn draws(settings: Sampling, logits: &Logits, prompt: &[u32], count: u64) -> Vec<u32> {
    let draw = |seed| Sampler::new(settings.clone(), Some(seed), prompt).sample(logits, prompt, &mut Vec::new());
    (0..count).map(|seed| draw(seed).unwrap()).collect()
}

/// Each token's count must be within four standard deviations of its share of `weights`.
#[track_caller]
fn assert_follows(settings: Sampling, history: &[u32], weights: [f64; 5]) {
    const DRAWS: u64 = 5_000;
    let tokens = draws(settings, &Logits::row(&PROBABILITIES.map(f32::ln)), history, DRAWS);
    for (id, weight) in (0..).zip(weights) {
        let p = weight / weights.iter().sum::<f64>();
        let (count, expected) = (tokens.iter().filter(|&&token| token == id).count() as f64, p * DRAWS as f64);
        assert!((count - expected).abs() <= 4.0 * (expected * (1.0 - p)).sqrt(), "{id}: {count}, not {expected}");
    }
}

#[test]
fn draws_follow_each_setting() {
    assert_follows(plain(), &[0], [0.1, 0.4, 0.05, 0.3, 0.15]);
    assert_follows(Sampling { temperature: 0.5, ..plain() }, &[0], [0.01, 0.16, 0.0025, 0.09, 0.0225]);
    assert_follows(Sampling { top_k: Some(2), ..plain() }, &[0], [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_follows(Sampling { top_p: 0.75, ..plain() }, &[0], [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_follows(Sampling { min_p: 0.2, ..plain() }, &[0], [0.1, 0.4, 0.0, 0.3, 0.15]);
    // Doubling a negative logit squares the probability, once for a token seen twice.
    assert_follows(Sampling { repetition_penalty: 2.0, ..plain() }, &[1, 1, 3], [0.1, 0.16, 0.05, 0.09, 0.15]);
}

#[test]
fn top_p_sees_the_distribution_after_temperature_and_top_k() {
    assert_follows(Sampling { top_k: Some(3), top_p: 0.75, ..plain() }, &[0], [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_follows(Sampling { temperature: 0.5, top_p: 0.75, ..plain() }, &[0], [0.0, 0.16, 0.0, 0.09, 0.0]);
}

#[test]
fn extreme_settings_pick_the_likeliest() {
    let tiny = f32::MIN_POSITIVE;
    for settings in [Sampling { temperature: tiny, ..plain() }, Sampling { top_p: tiny, ..plain() }] {
        assert_follows(settings, &[0], [0.0, 1.0, 0.0, 0.0, 0.0]);
    }
    assert_follows(Sampling { min_p: 1.0, ..plain() }, &[0], [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn the_penalty_divides_positive_logits_also_when_greedy() {
    let settings = Sampling { temperature: 0.0, repetition_penalty: 1.5, ..plain() };
    assert_eq!(draws(settings, &Logits::row(&[3.0, 2.5, 1.0]), &[0], 1), [1]);
}

#[test]
fn a_wider_top_k_with_ties_in_another_order_draws_the_same() {
    let settings = Sampling { top_k: Some(3), ..plain() };
    let top = &Logits::Top { tokens: vec![(4, 2.0), (3, 1.0), (0, 1.0), (1, 0.5)], best_logprob: None };
    assert_eq!(
        draws(settings.clone(), top, &[0], 100),
        draws(settings, &Logits::row(&[1.0, 0.5, 0.0, 1.0, 2.0]), &[0], 100)
    );
}

#[test]
fn logits_that_are_no_distribution_are_an_error() {
    for row in [[1.0, f32::NAN], [1.0, -f32::NAN], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
        let result = Sampler::new(plain(), None, &[0, 1]).sample(&Logits::row(&row), &[0, 1], &mut Vec::new());
        assert!(matches!(result, Err(Error::NonFiniteLogits { position: 1 })), "{row:?}");
    }
    assert_eq!(draws(plain(), &Logits::row(&[f32::NEG_INFINITY, 0.0]), &[0], 10), [1; 10]);
}

#[test]
fn common_settings_do_not_need_the_whole_row() {
    let qwen3 = || Sampling { vocab_size: 151_936, temperature: 0.6, top_k: Some(20), top_p: 0.95, ..plain() };
    let top = |k, normalised| Read::Top { k, normalised };
    let read = |settings| Sampler::new(settings, None, &[7, 8, 7]).read(0);
    assert_eq!(read(qwen3()), top(20, false));
    assert_eq!(read(Sampling { temperature: 0.0, ..qwen3() }), Read::Best);
    assert_eq!(read(Sampling { temperature: 0.0, logprobs: Some(0), ..qwen3() }), top(1, true));
    assert_eq!(read(Sampling { logprobs: Some(30), ..qwen3() }), top(30, true));
    assert_eq!(read(Sampling { presence_penalty: 1.5, ..qwen3() }), top(20, false));
    assert_eq!(read(Sampling { repetition_penalty: 1.05, ..qwen3() }), top(22, false));
    assert_eq!(read(Sampling { logit_bias: vec![(1, -100.0)], ..qwen3() }), top(21, false));
    assert_eq!(read(Sampling { logit_bias: vec![(1, 1.0)], ..qwen3() }), Read::Row);
    assert_eq!(read(Sampling { top_k: None, ..qwen3() }), Read::Row);
}

/// Steps of up to four tokens, as speculation takes them, from one row so that the penalties bite.
#[test]
fn what_is_needed_gives_the_same_tokens_and_logprobs_as_the_whole_row() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let mut partial_steps = 0;
    for seed in 0..400 {
        let mut pick = |values: &[f32]| values[random.random_range(0..values.len())];
        let settings = Sampling {
            vocab_size: 100,
            temperature: pick(&[0.0, 0.7, 2.0]),
            top_k: Some(pick(&[2.0, 5.0]) as usize),
            top_p: pick(&[1.0, 0.8]),
            min_p: pick(&[0.0, 0.1]),
            repetition_penalty: pick(&[1.0, 1.0, 1.0, 1.5, 1.5, 0.5]),
            presence_penalty: pick(&[0.0, 0.0, 1.5, 1.5, -1.5]),
            frequency_penalty: pick(&[0.0, 0.0, 0.5, 0.5, -0.5]),
            logit_bias: if seed % 3 == 0 { vec![(3, pick(&[-100.0, -1.0, 5.0]))] } else { Vec::new() },
            logprobs: (seed % 2 == 0).then_some(3),
            ..plain()
        };
        let row: Vec<f32> = (0..100).map(|_| random.random_range(-4.0..4.0)).collect();
        let mut ids: Vec<i64> = (0..100).collect();
        ids.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        let values: Vec<f32> = ids.iter().map(|&id| row[id as usize]).collect();
        let best_logprob = values[0] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();

        let (prompt, scratch) = ([ids[0] as u32, 9], &mut Vec::new());
        let mut frugal = Sampler::new(settings.clone(), Some(seed), &prompt);
        let mut whole = Sampler::new(settings, Some(seed), &prompt);
        for ahead in [3, 0, 2, 0, 1, 3] {
            let top = |k| ids.iter().map(|&id| id as u32).zip(values.iter().copied()).take(k).collect();
            let logits = &match frugal.read(ahead) {
                Read::Best => Logits::Best(ids[0] as u32),
                Read::Top { k, normalised } => {
                    Logits::Top { tokens: top(k), best_logprob: normalised.then_some(best_logprob) }
                }
                _ => continue,
            };
            partial_steps += 1;
            for _ in 0..=ahead {
                let token = frugal.sample(logits, &prompt, scratch).unwrap();
                assert_eq!(token, whole.sample(&Logits::row(&row), &prompt, scratch).unwrap(), "{frugal:?}");
                let expected = whole.logprobs(&Logits::row(&row), token, scratch);
                if let Some((got, expected)) = frugal.logprobs(logits, token, scratch).zip(expected) {
                    assert!((got.logprob - expected.logprob).abs() < 1e-5);
                    assert!(got.top.iter().map(|top| top.0).eq(expected.top.iter().map(|top| top.0)));
                }
            }
        }
    }
    assert!(partial_steps > 1000, "{partial_steps}");
}

#[test]
fn top_p_by_selection_keeps_what_sorting_keeps() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    for (count, p) in [(1, 0.5), (2, 0.5), (7, 0.3), (1000, 0.001), (1000, 0.999), (151_936, 0.95)] {
        // Whole numbers, so that sums are exact and ties common.
        let mut kept: Vec<_> =
            (0..count).map(|id| Candidate { id, score: random.random_range(1..50) as f32 }).collect();
        let mut sorted = kept.clone();
        sorted.sort_by(likeliest_first);
        sorted.truncate(first_past(&sorted, (p * total(&sorted)).next_down()).unwrap() + 1);
        sorted.sort_by_key(|candidate| candidate.id);
        keep_top_p(&mut kept, p);
        assert!(kept.iter().map(|kept| kept.id).eq(sorted.iter().map(|sorted| sorted.id)), "{count} at {p}");
    }
}
