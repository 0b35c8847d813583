//! What a layer of linear attention keeps of each sequence, and the two operations that move it on.

use std::ops::Range;

use super::passes::{Array, Copies, MAX_CHUNKED_SEQUENCES, Pass, Passes, RESERVED_SLOTS, Windows};
use super::{Backdrop, LayerCache, Step};
use crate::acl::ops::{self, DeltaRule, MAX_RECURRENT_TOKENS};
use crate::acl::{DType, Tensor, allocated_bytes, pooled_bytes};
use crate::checkpoint::LinearConfig;
use crate::error::ensure;
use crate::{Error, Result};

/// One layer's slots.
#[derive(Debug)]
pub(super) struct RecurrentState {
    /// `[slots * 2 * conv_width, channels]`: each slot's latest inputs to the convolution, as [`Windows`] lays them out.
    inputs: Tensor,
    /// `[slots, value_heads, value_dim, key_dim]`.
    states: Tensor,
    /// How many tokens each slot has seen, to refuse a batch that rewinds one. `None` where leases see to that.
    lengths: Option<Vec<usize>>,
}

/// The sizes of a [`RecurrentState`] on one rank.
#[derive(Clone, Copy)]
pub(crate) struct StateShape {
    inputs: [usize; 2],
    state: [usize; 3],
    state_dtype: DType,
}

impl StateShape {
    /// `None` for a model without linear attention.
    pub fn of(backdrop: &Backdrop) -> Option<Self> {
        let LinearConfig { key_dim, value_dim, conv_width, .. } = backdrop.config().linear?;
        let (key_heads, heads) = (backdrop.shares().linear_key_heads.len, backdrop.shares().linear_value_heads.len);
        Some(Self {
            inputs: [2 * conv_width, 2 * key_heads * key_dim + heads * value_dim],
            state: [heads, value_dim, key_dim],
            state_dtype: backdrop.kernels.recurrent.state_dtype(),
        })
    }

    /// The device memory of one layer's `slots`, in whole pages.
    pub fn bytes(self, slots: usize) -> usize {
        let per_slot =
            [self.inputs[0] * self.inputs[1] * DType::Bf16.size(), self.elements() * self.state_dtype.size()];
        per_slot.map(|bytes| allocated_bytes(bytes.saturating_mul(slots_on_device(slots)))).iter().sum()
    }

    /// The widths of a layer's tensors that have a row for each token, at their most.
    pub fn row_widths(self) -> Vec<usize> {
        let ([ring_pair, channels], [heads, value_dim, _]) = (self.inputs, self.state);
        // The convolution's windows and their products; its inputs as projected, cut out and joined; its sums and
        // results; and the gate and the heads' outputs. What follows reuses the windows' memory.
        [&[ring_pair / 2 * channels; 2][..], &[channels; 5], &[heads * value_dim; 3]].concat()
    }

    /// What a step of so many `sequences` needs for the states that it moves between slots.
    pub fn moved_bytes(self, sequences: usize) -> usize {
        // A call of the chunk operator has its states gathered, narrowed, returned, widened and in its workspace.
        let chunked = [4, 2, 2, 4, 4].map(|size| sequences.min(MAX_CHUNKED_SEQUENCES) * size * self.elements());
        let copied = sequences * self.elements() * self.state_dtype.size();
        chunked.into_iter().chain([copied]).map(pooled_bytes).sum()
    }

    fn elements(self) -> usize {
        self.state.iter().product()
    }
}

/// From CANN 9.1 on, the recurrent operator wants a slot for each of its tokens, used or not.
fn slots_on_device(slots: usize) -> usize {
    (slots + RESERVED_SLOTS).max(MAX_RECURRENT_TOKENS)
}

impl Passes {
    /// Whether a graph that has its numbers of sequences and tokens serves it, on a cache of `slots` slots.
    ///
    /// More tokens than slots take several calls, but a graph's sequences are equally long and so always divide alike.
    pub(super) fn is_replayable(&self, slots: usize) -> bool {
        self.is_regular && self.slots_needed <= slots_on_device(slots)
    }
}

impl RecurrentState {
    pub fn new(backdrop: &Backdrop, shape: StateShape, slots: usize, is_leased: bool) -> Result<Self> {
        ensure!(slots > 0, "a cache of recurrent states needs at least one slot");
        let (stream, StateShape { inputs: [rows, channels], state, state_dtype }) = (backdrop.stream(), shape);
        let on_device = slots_on_device(slots);
        let inputs = Tensor::resident(stream, &[on_device * rows, channels], DType::Bf16)?;
        let states = Tensor::resident(stream, &[&[on_device], &state[..]].concat(), state_dtype)?;
        inputs.zero()?;
        states.zero()?;
        Ok(Self { inputs, states, lengths: (!is_leased).then(|| vec![0; on_device]) })
    }

    fn slots(&self) -> usize {
        self.states.shape()[0]
    }

    /// A card checks no slot, and would go on from a state that has seen other tokens than the batch believes.
    fn admit(&mut self, passes: &Passes) -> Result<()> {
        ensure!(
            passes.slots_needed <= self.slots(),
            "a sequence starts with block {}, but the cache has recurrent states only for first blocks below {}",
            passes.slots_needed - 1 - RESERVED_SLOTS,
            self.slots() - RESERVED_SLOTS
        );
        let Some(lengths) = &mut self.lengths else { return Ok(()) };
        for &(slot, Range { start: past, .. }) in &passes.sequences {
            ensure!(
                past == 0 || past == lengths[slot],
                "the sequence that starts with block {} goes on after {past} tokens, but its recurrent state has seen \
                 {} and can neither skip nor go back; run it again from its first token",
                slot - RESERVED_SLOTS,
                lengths[slot]
            );
        }
        passes.sequences.iter().for_each(|(slot, positions)| lengths[*slot] = positions.end);
        Ok(())
    }
}

impl LayerCache {
    /// The causal convolution of each sequence's `rows`, `[tokens, channels]`, and then SiLU. `weight` is
    /// `[conv_width, channels]`, from the oldest token to the newest.
    pub(in crate::layers) fn convolve(&mut self, step: &Step, rows: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let (cache, passes) = (self.recurrent.as_mut().ok_or_else(no_state)?, step.passes()?);
        cache.admit(passes)?;
        let windows = match &passes.windows {
            Windows::InPlace { written, windows } => {
                ops::scatter_rows(&cache.inputs, &step.array(written)?, rows)?;
                step.gather(&cache.inputs, windows)?
            }
            Windows::Joined { earlier, windows, stored } => {
                let joined = ops::concat(&[&step.gather(&cache.inputs, earlier)?, rows], 0)?;
                step.copy(stored, &joined, &cache.inputs)?;
                step.gather(&joined, windows)?
            }
        };
        let ([width, channels], [tokens, _]) = (weight.dims()?, rows.dims()?);
        let terms = ops::mul(&windows.reshape(&[width, tokens, channels])?, &weight.reshape(&[width, 1, channels])?)?;
        Ok(ops::silu(&ops::sum_first_axis(&terms)?)?)
    }

    /// Runs the gated delta rule, after [`convolve`](Self::convolve) on the same step. Queries and keys have unit length,
    /// and the result is shaped like the values, `[tokens, value_heads, value_dim]`.
    pub(in crate::layers) fn delta_rule(
        &mut self,
        step: &Step,
        [query, key, value]: [&Tensor; 3],
        beta: &Tensor,
        log_decay: &Tensor,
    ) -> Result<Tensor> {
        let (cache, Passes { order, passes, .. }) = (self.recurrent.as_ref().ok_or_else(no_state)?, step.passes()?);
        let (states, scale) = (&cache.states, (query.dims::<3>()?[2] as f64).sqrt().recip());
        let ordered = |x: &Tensor| order.as_ref().map_or_else(|| Ok(x.clone()), |[rows, _]| step.gather(x, rows));
        let inputs = [ordered(query)?, ordered(key)?, ordered(value)?, ordered(beta)?, ordered(log_decay)?];
        let out = Tensor::empty(value.stream(), value.shape(), value.dtype())?;
        let call = |rows: &Range<usize>, lengths: &Array, launch: &dyn Fn(DeltaRule) -> Result<()>| {
            let part = |x: &Tensor| x.narrow(0, rows.start, rows.len());
            let [query, key, value, beta, g] = inputs.each_ref().map(part);
            let (lengths, out) = (&step.array(lengths)?, &part(&out)?);
            launch(DeltaRule { query: &query?, key: &key?, value: &value?, beta: &beta?, g: &g?, lengths, scale, out })
        };
        for pass in passes {
            match pass {
                Pass::Copy(copies) => step.copy(copies, states, states)?,
                Pass::Recurrent { rows, lengths, slots } => {
                    for (tokens, sequences) in groups(&step.packed.indices[lengths.clone()], cache.slots()) {
                        let slots = step.array(&within(slots, &tokens))?;
                        let launch = |rule: DeltaRule| Ok(rule.recurrent(states, &slots)?);
                        call(&within(rows, &tokens), &within(lengths, &sequences), &launch)?;
                    }
                }
                Pass::Chunked { rows, lengths, slots } => call(rows, lengths, &|rule| {
                    let last = rule.chunked(&as_dtype(step.gather(states, slots)?, DType::Bf16)?)?;
                    Ok(ops::scatter_rows(states, &step.array(slots)?, &as_dtype(last, states.dtype())?)?)
                })?,
            }
        }
        order.as_ref().map_or_else(|| Ok(out.clone()), |[_, reverse]| step.gather(&out, reverse))
    }

    /// The state of the step's `sequence`, `[value_heads, value_dim, key_dim]`, in f32 or bf16. It is the cache's own
    /// memory, which later steps change.
    pub(crate) fn recurrent_state(&self, step: &Step, sequence: usize) -> Result<Tensor> {
        let (states, slot) =
            (&self.recurrent.as_ref().ok_or_else(no_state)?.states, step.passes()?.sequences[sequence].0);
        Ok(states.narrow(0, slot, 1)?.reshape(&states.shape()[1..])?)
    }
}

impl Step<'_> {
    fn passes(&self) -> Result<&Passes> {
        self.packed.passes.as_ref().ok_or_else(no_state)
    }

    fn array(&self, array: &Array) -> Result<Tensor> {
        Ok(self.indices.narrow(0, array.start, array.len())?)
    }

    fn gather(&self, x: &Tensor, rows: &Array) -> Result<Tensor> {
        Ok(ops::index_select(x, 0, &self.array(rows)?)?)
    }

    pub(super) fn copy(&self, Copies { from, to }: &Copies, source: &Tensor, target: &Tensor) -> Result<()> {
        Ok(ops::scatter_rows(target, &self.array(to)?, &self.gather(source, from)?)?)
    }
}

/// Runs of sequences of these `lengths` with up to `most` tokens each, as their tokens and their sequences.
fn groups(lengths: &[i32], most: usize) -> Vec<(Range<usize>, Range<usize>)> {
    let (mut groups, mut end) = (Vec::<(Range<usize>, Range<usize>)>::new(), 0);
    for (sequence, &length) in lengths.iter().enumerate() {
        let start = end;
        end += length as usize;
        match groups.last_mut() {
            Some((tokens, sequences)) if end - tokens.start <= most => {
                (tokens.end, sequences.end) = (end, sequence + 1)
            }
            _ => groups.push((start..end, sequence..sequence + 1)),
        }
    }
    groups
}

fn within(whole: &Range<usize>, part: &Range<usize>) -> Range<usize> {
    whole.start + part.start..whole.start + part.end
}

fn as_dtype(x: Tensor, dtype: DType) -> Result<Tensor> {
    Ok(if x.dtype() == dtype { x } else { ops::cast(&x, dtype)? })
}

fn no_state() -> Error {
    Error::InvalidInput("the cache or the step was made for a layer without linear attention".into())
}
