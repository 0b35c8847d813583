//! Holds the device's sampler to the host's, on rows of the model's own width that take every route.

use super::{Adjustment, Choice, Chooser, Mask, Penalties, Unseen, host};
use crate::acl::{self, DType, Stream, Tensor};
use crate::executor::Order;
use crate::group::Group;
use crate::layers::Backdrop;
use crate::weights::Share;
use crate::{Error, Result};

/// The logits of a few tokens, spread evenly over the vocabulary. All others are too unlikely to move a boundary. Top-p
/// cuts through those that tie and top-k does not, since the order of Topk's ties is not promised.
const PEAKS: [f32; 12] = [1.0, -0.5, 2.0, 1.0, 0.25, 1.0, -1.0, 2.5, 1.0, 1.5, 0.5, -2.0];
const OTHERS: f32 = -40.0;
/// Far enough from every boundary for any rounding.
const NUMBERS: [f64; 2] = [0.42, 0.83];

impl Chooser {
    /// For the model of `backdrop`. Unless every rank of `group` passes the check, all choose on the host.
    pub fn new(backdrop: &Backdrop, group: &Group<Order>) -> Result<Self> {
        let (stream, vocab, dtype) = (backdrop.stream(), backdrop.shares().vocab, backdrop.dtype());
        let mut chooser = Self::unchecked(stream, vocab, backdrop.communicator())?;
        if !stream.device().computes() {
            return Ok(chooser);
        }
        // Each rank tries alone first, since one that was refused a call would leave the others in a collective.
        let mut problem = match Self::try_alone(stream.device(), vocab.whole, dtype) {
            Err(error @ Error::Device(acl::Error::Operator { .. } | acl::Error::Missing { .. })) => Some(error),
            wrong => wrong?.map(Error::WrongResult),
        };
        chooser.is_on_device = group.all(problem.is_none())?;
        // A validation of some layers loads a stand-in for the output head, whose shares do not make up the vocabulary.
        let is_shared = chooser.communicator.as_ref().is_some_and(|all| all.ranks() * vocab.len >= vocab.whole);
        if chooser.is_on_device && is_shared && !stream.has_hook() {
            problem = chooser.disagreement(stream, dtype)?.map(Error::WrongResult);
            chooser.is_on_device = group.all(problem.is_none())?;
            stream.release_cached_memory()?;
        }
        if let Some(problem) = problem {
            tracing::warn!("tokens are chosen on the host, which is much slower: {problem}");
            if let Error::WrongResult(result) = problem {
                chooser.wrong_result = Some(result);
            }
        }
        Ok(chooser)
    }

    /// Why the host chooses, if that is because the device computed wrongly and not because it refused.
    pub fn wrong_result(&self) -> Option<&str> {
        self.wrong_result.as_deref()
    }

    /// The first row for which `device`, holding the whole vocabulary, chooses another token than the host.
    pub fn try_alone(device: &acl::Device, vocab_size: usize, dtype: DType) -> Result<Option<String>> {
        let stream = Stream::new(device)?;
        Self::unchecked(&stream, Share::all(vocab_size), None)?.disagreement(&stream, dtype)
    }

    pub(super) fn disagreement(&self, stream: &Stream, dtype: DType) -> Result<Option<String>> {
        let (sound, earlier, trials) = trials(self.vocab.whole);
        let on_device = Tensor::from_slice(stream, &earlier, &[earlier.len()])?;
        let mut broken = sound.clone();
        broken[self.vocab.whole / 2] = f32::NAN;
        let mut first = None;
        // Greedy rows take other operators when they are alone. A rank goes on after a difference, as the others do.
        for trials in [&trials[..1], &trials[..]] {
            let rows: Vec<_> = trials.iter().map(|trial| (trial, &sound)).chain([(&trials[0], &broken)]).collect();
            let mut logits = vec![0.0; rows.len() * self.vocab.len];
            for (own, (_, row)) in logits.chunks_mut(self.vocab.len).zip(&rows) {
                own[..self.vocab.range().len()].copy_from_slice(&row[self.vocab.range()]);
            }
            let logits = Tensor::from_f32(stream, &logits, &[rows.len(), self.vocab.len], dtype)?;
            let choices: Vec<_> = rows.iter().map(|((_, choice), _)| choice).collect();
            let tokens = self.choose(&logits, &choices, Some(&on_device))?.download()?()?;
            for (((name, choice), row), got) in rows.into_iter().zip(tokens) {
                let expected = host::choose(row, choice, &earlier);
                if got != expected {
                    let [got, expected] = [got, expected].map(|it| it.map_or("none".into(), |id| id.to_string()));
                    first.get_or_insert(format!("sampling ({name}) on the device chose token {got}, not {expected}"));
                }
            }
        }
        Ok(first)
    }
}

/// A row of logits, the earlier tokens, and the named choices from that row.
pub(super) fn trials(vocab_size: usize) -> (Vec<f32>, [i32; 2], Vec<(&'static str, Choice)>) {
    let peak = |index: usize| ((index + 1) * vocab_size).div_ceil(PEAKS.len()) as u32 - 1;
    let mut logits = vec![OTHERS; vocab_size];
    PEAKS.iter().enumerate().for_each(|(index, &logit)| logits[peak(index) as usize] = logit);

    let token = |index| Adjustment { id: peak(index), ..Adjustment::default() };
    let mut adjustments = vec![
        Adjustment { bias: 3.75, is_in_prompt: true, ..token(1) },
        Adjustment { times_output: 1, ..token(2) },
        Adjustment { is_barred: true, ..token(9) },
    ];
    adjustments.dedup_by_key(|token| token.id);
    let penalised = Choice {
        adjustments,
        unseen: vec![Unseen::OnDevice(1), Unseen::Known(peak(7)), Unseen::OnDevice(0)],
        penalties: Penalties { repetition: 1.25, frequency: 0.5, presence: 0.25 },
        ..Choice::GREEDY
    };
    let plain = Choice { temperature: 1.0, ..Choice::GREEDY };
    let mask = Mask::from_fn(vocab_size, |id| id != peak(7) || id == 0);
    let drawn = [
        ("top-k", Choice { temperature: 0.7, top_k: Some(3), ..Choice::GREEDY }),
        ("top-k with top-p", Choice { top_k: Some(9), top_p: 0.8, ..plain.clone() }),
        ("top-p", Choice { top_p: 0.72, ..plain.clone() }),
        ("min-p with a mask", Choice { min_p: 0.2, mask: Some(mask), ..plain }),
        ("top-k with penalties", Choice { temperature: 1.5, top_k: Some(PEAKS.len()), ..penalised.clone() }),
    ];
    let drawn = NUMBERS.into_iter().flat_map(|number| drawn.clone().map(|(name, it)| (name, Choice { number, ..it })));
    let trials = [("greedy", Choice::GREEDY), ("greedy with penalties", penalised)].into_iter().chain(drawn).collect();
    (logits, [peak(7) as i32, peak(2) as i32], trials)
}
