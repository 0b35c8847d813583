//! Temperature, top-p, min-p and the draw itself on the device, for whole rows and for shortlists alike.
//!
//! No index that is used here comes from comparing scores, so a row of NaNs reads nothing out of range.

use super::Choice;
use super::inputs::{Arrays, Constants};
use crate::acl::ops::{self, Order, at_least, gather, where_cond};
use crate::acl::{DType, Result, Tensor};

/// A wider row is searched in blocks. One running sum over a vocabulary is slow on a card, and in f32 it would lose the
/// unlikely tokens behind a likely one.
const WIDEST_RUNNING_SUM: usize = 1024;
const BLOCKS: usize = 128;

/// The position (i32, `[rows, 1]`) that each row's number picks. The f32 `scores` are in the order of their ids, and `best`
/// holds each row's largest.
pub(super) fn draw(constants: &Constants, scores: Tensor, best: &Tensor, choices: &[&Choice]) -> Result<Tensor> {
    let mut arrays = Arrays::default();
    let mut column = |value: fn(&Choice) -> f32| arrays.floats(choices.iter().map(|choice| value(choice)));
    let temperatures = column(|choice| choice.temperature.max(f32::MIN_POSITIVE));
    // A token that begins exactly at the share is not needed to reach it.
    let top_ps = column(|choice| if choice.top_p < 1.0 { choice.top_p.next_down() } else { 2.0 });
    let (min_ps, numbers) = (column(|choice| choice.min_p), column(|choice| choice.number as f32));
    let rows = arrays.ints(0..choices.len() as i32);
    let uploaded = arrays.upload(scores.stream())?;
    let search = Search { constants, rows: rows.column_of(&uploaded)? };

    // Probabilities relative to the likeliest token's. Each assignment frees the tensor before it.
    let mut weights = scores;
    weights = ops::sub(&weights, best)?;
    weights = ops::div(&weights, &temperatures.column_of(&uploaded)?)?;
    weights = ops::exp(&weights)?;
    let keep = |weights: &Tensor, least: &Tensor| where_cond(&at_least(weights, least)?, weights, &constants.zero);
    if choices.iter().any(|choice| choice.top_p < 1.0) {
        weights = keep(&weights, &search.nucleus_floor(&weights, &top_ps.column_of(&uploaded)?)?)?;
    }
    if choices.iter().any(|choice| choice.min_p > 0.0) {
        weights = keep(&weights, &min_ps.column_of(&uploaded)?)?;
    }
    search.at_share(&weights, &numbers.column_of(&uploaded)?)
}

struct Search<'a> {
    constants: &'a Constants,
    /// 0, 1, 2 and so on, as a column of i32.
    rows: Tensor,
}

impl Search<'_> {
    /// The weight that each token needs to be among the fewest likeliest that hold `shares` of their row. Of tokens that
    /// tie with the last of those, the lower ids stay.
    fn nucleus_floor(&self, weights: &Tensor, shares: &Tensor) -> Result<Tensor> {
        let (least, last) = {
            let (sorted, mut order) = ops::sort(weights, Order::Descending)?;
            // Gathering i64 can leave the AI Cores.
            order = ops::cast(&order, DType::F32)?;
            let place = self.at_share(&sorted, shares)?;
            (gather(&sorted, &place)?, gather(&order, &place)?)
        };
        let next_up = ops::add(&least.view_as(DType::I32)?, &self.constants.int_one)?.view_as(DType::F32)?;
        where_cond(&at_least(&last, &self.constants.positions(weights)?)?, &least, &next_up)
    }

    /// The position whose stretch holds the point `shares` of the way along each row, with its weights laid end to end.
    fn at_share(&self, weights: &Tensor, shares: &Tensor) -> Result<Tensor> {
        let [rows, width] = weights.dims()?;
        let points = |weights: &Tensor| ops::mul(&ops::reduce_sum(weights)?, shares);
        if width <= WIDEST_RUNNING_SUM {
            return Ok(self.at_point(weights, &points(weights)?)?.0);
        }
        let len = width.div_ceil(BLOCKS);
        let blocks = padded(weights, BLOCKS * len)?.reshape(&[rows * BLOCKS, len])?;
        let sums = ops::reduce_sum(&blocks)?.reshape(&[rows, BLOCKS])?;
        let points = points(&sums)?;
        let (block, starts) = self.at_point(&sums, &points)?;

        let plus_times = |x: &Tensor, y: &Tensor, n: usize| ops::addcmul(x, y, &self.constants.int_one, n as f64);
        let chosen = ops::index_select(&blocks, 0, &plus_times(&block, &self.rows, BLOCKS)?.reshape(&[rows])?)?;
        let (within, _) = self.at_point(&chosen, &ops::sub(&points, &gather(&starts, &block)?)?)?;
        plus_times(&within, &block, len)
    }

    /// The last position that has some weight and starts no later than its row's point, and where every position starts.
    /// However the sums round, a token without weight is never picked.
    fn at_point(&self, weights: &Tensor, points: &Tensor) -> Result<(Tensor, Tensor)> {
        let Constants { zero, minus_one, .. } = self.constants;
        let starts = ops::sub(&ops::cumsum(weights)?, weights)?;
        let weighty = where_cond(&at_least(zero, weights)?, minus_one, &self.constants.positions(weights)?)?;
        let reached = where_cond(&at_least(points, &starts)?, &weighty, minus_one)?;
        Ok((ops::arg_max(&reached)?.reshape(points.shape())?, starts))
    }
}

/// `matrix` with zeros after each row, up to `width`.
fn padded(matrix: &Tensor, width: usize) -> Result<Tensor> {
    let [rows, own] = matrix.dims()?;
    if own == width {
        return Ok(matrix.clone());
    }
    let zeros = Tensor::empty(matrix.stream(), &[rows, width - own], matrix.dtype())?;
    zeros.zero()?;
    ops::concat(&[matrix, &zeros], 1)
}
