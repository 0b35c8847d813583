//! The ways from a rank's logits to tokens. Each takes rows that need the same operators.

use super::adjust::{self, adjusted, masked};
use super::draw::draw;
use super::{Choice, Chooser, Tokens, select_rows};
use crate::acl::ops::{self, Order, at_least, gather, where_cond};
use crate::acl::{DType, Result, Tensor};
use crate::layers::{joined_rows, whole_rows};
use crate::weights::Share;

/// Up to here Topk's time hardly depends on `k`, so all such rows share the widest one's call.
const SMALL_TOP_K: usize = 1024;
/// The most memory that a route takes for a logit that it looks at: its weight, the sorted weights, and their order in
/// i64 and in f32.
pub(super) const BYTES_A_LOGIT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    /// Each rank finds the largest logits of its share, and only those are gathered. Greedy rows have a list of one.
    Shortlist { is_long: bool },
    /// Every logit is gathered, and the ranks divide the rows among them. Only top-p sorts them.
    Whole { is_sorted: bool },
}

impl Route {
    pub fn of(choice: &Choice) -> Self {
        match choice.kept() {
            Some(k) => Self::Shortlist { is_long: k > SMALL_TOP_K },
            None => Self::Whole { is_sorted: choice.top_p < 1.0 },
        }
    }
}

/// The most that any of some rows asks of the calls that they share.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    rows: usize,
    kept: usize,
    adjustments: usize,
    unseen: usize,
    is_masked: bool,
}

impl Demand {
    fn of(choices: &[&Choice]) -> Self {
        choices.iter().fold(Self::default(), |demand, choice| demand.and(choice))
    }

    pub fn and(self, choice: &Choice) -> Self {
        Self {
            rows: self.rows + 1,
            kept: self.kept.max(choice.kept().unwrap_or(0)),
            adjustments: self.adjustments + choice.adjustments.len(),
            unseen: self.unseen.max(choice.unseen.len()),
            is_masked: self.is_masked || choice.mask.is_some(),
        }
    }

    fn is_adjusted(self) -> bool {
        self.adjustments + self.unseen > 0
    }

    /// About the memory that `route` takes for these rows.
    pub fn bytes(self, route: Route, vocab: Share) -> usize {
        let copies = 4 * usize::from(self.is_adjusted() || self.is_masked) + 5 * usize::from(self.is_masked);
        let listed = adjust::working_bytes(self.adjustments.div_ceil(self.rows), self.unseen);
        let ranks = vocab.whole.div_ceil(vocab.len);
        match route {
            Route::Shortlist { .. } => {
                let gathered = self.kept.min(vocab.len) * ranks;
                self.rows * (listed + copies * vocab.len + 2 * BYTES_A_LOGIT * gathered)
            }
            Route::Whole { is_sorted } => {
                let (own, gathered) = (self.rows.div_ceil(ranks), if ranks > 1 { 2 * self.rows } else { 0 });
                let each = if is_sorted { BYTES_A_LOGIT } else { BYTES_A_LOGIT / 2 };
                self.rows * listed + (own * each + gathered) * vocab.whole
            }
        }
    }
}

impl Chooser {
    pub(super) fn along(
        &self,
        route: Route,
        logits: Tensor,
        choices: &[&Choice],
        earlier: Option<&Tensor>,
    ) -> Result<Tokens> {
        let (Route::Whole { .. }, Some(communicator)) = (route, &self.communicator) else {
            return self.pick(route, logits, self.vocab, choices, earlier);
        };
        // All ranks take equally many rows, so the last ones overlap.
        let (rows, width) = (choices.len(), self.vocab.whole);
        let each = rows.div_ceil(communicator.ranks());
        let start_of = |rank: usize| (rank * each).min(rows - each);
        let start = start_of(communicator.rank());
        let scores = joined_rows(&communicator.all_gather(&logits)?.narrow(1, start, each)?, width)?;
        let own = self.pick(route, scores, Share::all(width), &choices[start..start + each], earlier)?;
        let places: Vec<_> = (0..rows).map(|row| row / each * each + row - start_of(row / each)).collect();
        let of_all =
            |own| select_rows(&communicator.all_gather(own)?.reshape(&[communicator.ranks() * each])?, &places);
        Ok(Tokens { ids: of_all(&own.ids)?, checks: of_all(&own.checks)? })
    }

    /// `scores` are the `vocab` share of the logits.
    fn pick(
        &self,
        route: Route,
        mut scores: Tensor,
        vocab: Share,
        choices: &[&Choice],
        earlier: Option<&Tensor>,
    ) -> Result<Tokens> {
        let demand = Demand::of(choices);
        if demand.is_adjusted() || demand.is_masked {
            scores = adjusted(&self.constants, &scores, vocab, choices, earlier)?;
        }
        // A selection hides NaNs, and a sum keeps them.
        let sums = ops::reduce_sum(&scores)?;
        if demand.is_masked {
            scores = masked(&self.constants, &scores, vocab, choices)?;
        }

        let (ids, best) = match route {
            Route::Shortlist { .. } if demand.kept == 1 && self.communicator.is_none() => {
                return Ok(Tokens { ids: ops::arg_max(&scores)?, checks: sums.reshape(&[choices.len()])? });
            }
            Route::Shortlist { .. } => {
                let (values, ids) = self.shortlist(scores, &sums, demand.kept.min(vocab.whole))?;
                let best = ops::contiguous(&values.narrow(1, 0, 1)?)?;
                let ids = if values.shape()[1] == 1 { ids } else { self.draw_from(values, &ids, &best, choices)? };
                (ops::cast(&ids, DType::I32)?, best)
            }
            Route::Whole { .. } => {
                scores = in_f32(scores)?;
                let (best, _) = self.largest(&scores, &sums, 1)?;
                (draw(&self.constants, scores, &best, choices)?, best)
            }
        };
        Ok(Tokens { ids: ids.reshape(&[choices.len()])?, checks: ops::sub(&best, &best)?.reshape(&[choices.len()])? })
    }

    /// Each row's `k` largest scores in f32, and their positions. They are infinite for a row whose sum is NaN.
    fn largest(&self, scores: &Tensor, sums: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
        let (values, positions) = ops::top_k(scores, k)?;
        Ok((where_cond(&at_least(sums, sums)?, &in_f32(values)?, &self.constants.infinity)?, positions))
    }

    /// The `k` largest scores over all ranks, largest first, and their ids. Both are in f32, which the AI Cores can sort.
    fn shortlist(&self, scores: Tensor, sums: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
        let [rows, width] = scores.dims()?;
        let (values, positions) = self.largest(&scores, sums, k.min(width))?;
        let positions = in_f32(positions)?;
        let Some(communicator) = &self.communicator else { return Ok((values, positions)) };
        let own = ops::concat(&[values, ops::add(&positions, &self.constants.first_id)?], 0)?;
        let all = whole_rows(own, usize::MAX, Some(communicator))?;
        let (values, places) = ops::top_k(&all.narrow(0, 0, rows)?, k)?;
        Ok((values, gather(&all.narrow(0, rows, rows)?, &places)?))
    }

    /// One of each row's `ids`, among as many of the first as its choice keeps.
    fn draw_from(&self, mut values: Tensor, ids: &Tensor, best: &Tensor, choices: &[&Choice]) -> Result<Tensor> {
        let [rows, width] = values.dims()?;
        let kept: Vec<_> = choices.iter().map(|choice| choice.kept().unwrap_or(width) as f32).collect();
        if kept.iter().any(|&k| k < width as f32) {
            let kept = Tensor::from_slice(values.stream(), &kept, &[rows, 1])?;
            let is_beyond = at_least(&self.constants.positions(&values)?, &kept)?;
            values = where_cond(&is_beyond, &self.constants.minus_infinity, &values)?;
        }
        let (ids, order) = ops::sort(ids, Order::Ascending)?;
        gather(&ids, &draw(&self.constants, gather(&values, &order)?, best, choices)?)
    }
}

pub(super) fn in_f32(tensor: Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F32 { Ok(tensor) } else { ops::cast(&tensor, DType::F32) }
}
