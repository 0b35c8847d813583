use super::*;
use crate::executor::Adjustment;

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

fn choice(sampler: &mut Sampler, unseen: &[Unseen]) -> Choice {
    let Read::Token(choice) = sampler.read(unseen) else { panic!("a sampler reads a token") };
    choice
}

fn accept(sampler: &mut Sampler, token: u32) {
    sampler.accept(Some(&Chosen { token, logprobs: None }), 0).unwrap();
}

#[test]
fn a_tokens_number_is_the_seeds_next_however_often_it_is_read() {
    let mut random = ChaCha8Rng::seed_from_u64(9);
    let expected: [f64; 4] = std::array::from_fn(|_| random.random());
    let (mut sampler, draft) = (Sampler::new(plain(), Some(9), &[0]), [1, 2].map(Unseen::Known));
    for first in 0..2 {
        assert_eq!(
            [2, 0, 1, 0].map(|row| choice(&mut sampler, &draft[..row]).number),
            [2, 0, 1, 0].map(|row| expected[first + row])
        );
        accept(&mut sampler, 3);
    }
}

#[test]
fn a_read_lists_the_bias_the_counts_and_the_stop_tokens_that_come_too_early() {
    let (logit_bias, stop_tokens) = (vec![(4, 2.0)], vec![0, 4, 9]);
    let settings = Sampling { repetition_penalty: 1.5, logit_bias, min_tokens: 3, stop_tokens, ..plain() };
    let mut sampler = Sampler::new(settings, None, &[1, 1]);
    accept(&mut sampler, 1);
    accept(&mut sampler, 1);
    let token = |id| Adjustment { id, ..Adjustment::default() };
    let (biased, seen) =
        (Adjustment { bias: 2.0, ..token(4) }, Adjustment { times_output: 2, is_in_prompt: true, ..token(1) });
    let barred = |token| Adjustment { is_barred: true, ..token };
    assert_eq!(choice(&mut sampler, &[]).adjustments, [barred(biased), seen, barred(token(0))]);
    let later = choice(&mut sampler, &[Unseen::OnDevice(0)]);
    assert_eq!((later.adjustments, later.unseen), (vec![biased, seen], vec![Unseen::OnDevice(0)]));
}

#[test]
fn no_token_or_one_outside_the_vocabulary_is_an_error() {
    for chosen in [None, Some(Chosen { token: 5, logprobs: None })] {
        let result = Sampler::new(plain(), None, &[0, 1]).accept(chosen.as_ref(), 1);
        assert!(matches!(result, Err(Error::NonFiniteLogits { position: 1 })), "{chosen:?}");
    }
}
