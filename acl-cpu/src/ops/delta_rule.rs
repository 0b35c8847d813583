//! The two operators of gated DeltaNet. A card checks none of their lengths and slots, so a bad one is a fault.

use std::ops::Range;

use half::bf16;

use super::Profile;
use super::error::Objection;
use super::index::verify_indices;
use super::plan::Output;
use super::prelude::*;
use crate::kernels::delta_rule::{DeltaRule, Stretch, delta_rule};

/// The tokens of one sequence that the recurrent kernel's on-chip buffers hold.
const MAX_RECURRENT_TOKENS: usize = 8;
/// The chunk kernel rounds the state to BF16 after so many tokens.
const CHUNK: usize = 64;
const CUBE_CORES: usize = 20;

/// What both operators take.
#[derive(Clone, Copy)]
struct Tokens {
    inputs: [Input; 4],
    g: Option<Input>,
    lengths: Input,
    out: Output,
    count: usize,
    sequences: usize,
    key_heads: usize,
    /// `[value heads, value dim, key dim]`.
    state_shape: [usize; 3],
    scale: f32,
}

impl Tokens {
    fn bind(call: &mut Call, max_heads: usize, max_dim: usize) -> Result<Self> {
        let query = call.tensor("query")?.typed(&[Dtype::BF16])?.not_empty()?;
        let [count, key_heads, key_dim] = query.dims("[T, Nk, Dk]")?;
        let key = call.tensor("key")?.like(&query)?;
        let value = call.tensor("value")?.typed(&[Dtype::BF16])?.not_empty()?;
        let [_, value_heads, value_dim] = value.dims("[T, Nv, Dv]")?;
        value.shaped(&[count, value_heads, value_dim])?;
        require!(value_heads % key_heads == 0, "Nv, {value_heads}, must be a multiple of Nk, {key_heads}");
        require!(value_heads <= max_heads, "Nv is {value_heads}, but may be at most {max_heads}");
        require!(key_dim.max(value_dim) <= max_dim, "Dk and Dv are {key_dim} and {value_dim}, over {max_dim}");
        let beta = call.tensor("beta")?.is(Dtype::BF16, &[count, value_heads])?;
        let g = call.optional("g", |g| g.is(Dtype::F32, &[count, value_heads]))?;
        let lengths = call.tensor("actualSeqLengths")?.typed(&[Dtype::I32])?.not_empty()?;
        let [sequences] = lengths.dims("[B]")?;
        let out = call.tensor("out")?.like(&value)?;
        Ok(Self {
            inputs: [query, key, value, beta].map(|input| call.read(input)),
            g: g.map(|g| call.read(g)),
            lengths: call.read(lengths),
            out: call.write(out),
            count,
            sequences,
            key_heads,
            state_shape: [value_heads, value_dim, key_dim],
            scale: call.float("scaleValue") as f32,
        })
    }

    fn states_shape(&self, slots: usize) -> Vec<usize> {
        [&[slots], &self.state_shape[..]].concat()
    }

    /// Each sequence's tokens, of which it may have up to `most`.
    fn sequences(&self, run: &Run, most: usize) -> Result<Vec<Range<usize>>, String> {
        let (mut sequences, mut end) = (Vec::with_capacity(self.sequences), 0);
        for (i, &length) in run.read::<i32>(self.lengths).iter().enumerate() {
            verify!(
                length > 0 && length as usize <= most,
                "actualSeqLengths[{i}] is {length}, but must be in 1..={most}"
            );
            sequences.push(end..end + length as usize);
            end += length as usize;
        }
        verify!(end == self.count, "actualSeqLengths add up to {end}, but there are {} tokens", self.count);
        Ok(sequences)
    }

    fn compute<T: kernels::Element>(
        &self,
        run: &Run,
        stretches: &[Stretch],
        slots: &[Option<usize>],
        states: &mut [T],
    ) {
        let [query, key, value, beta] = self.inputs.map(|input| run.read::<bf16>(input));
        let Self { key_heads, state_shape: [value_heads, value_dim, key_dim], scale, .. } = *self;
        let g = self.g.map(|g| run.read::<f32>(g));
        let rule = DeltaRule { query, key, value, beta, g, key_heads, value_heads, key_dim, value_dim, scale };
        delta_rule(run.pool, &rule, stretches, slots, states, run.write(self.out));
    }
}

pub(super) fn recurrent(call: &mut Call) -> Result<Kernel> {
    let tokens = Tokens::bind(call, 256, 512).map_err(Objection::null_as_invalid)?;
    let state_dtypes: &[Dtype] = match call.profile {
        Profile::Cann9_0 | Profile::Cann9_1 => &[Dtype::BF16],
        _ => &[Dtype::BF16, Dtype::F32],
    };
    let mut required = |name: &str| call.tensor(name).map_err(Objection::null_as_invalid);
    let state = required("stateRef")?.typed(state_dtypes)?.not_empty()?.contiguous()?;
    let [slots, ..] = state.dims::<4>("[slots, Nv, Dv, Dk]")?;
    state.shaped(&tokens.states_shape(slots))?;
    let indices = required("ssmStateIndices")?.is(Dtype::I32, &[tokens.count])?;
    require!(
        slots >= tokens.count || call.profile == Profile::Cann9_0,
        "stateRef has {slots} slots, but must have one for each of the {} tokens",
        tokens.count
    );
    let accepted = call.optional("numAcceptedTokens", |counts| counts.is(Dtype::I32, &[tokens.sequences]))?;

    let dtype = state.dtype;
    let (state, indices, accepted) = (call.update(state), call.read(indices), accepted.map(|counts| call.read(counts)));
    Ok(Box::new(move |run| {
        let indices = run.read::<i32>(indices);
        verify_indices("ssmStateIndices", indices, slots)?;
        let (mut stretches, mut stores) = (Vec::with_capacity(tokens.sequences), Vec::with_capacity(tokens.count));
        for (i, sequence) in tokens.sequences(run, MAX_RECURRENT_TOKENS)?.into_iter().enumerate() {
            let (own, count) = (&indices[sequence.clone()], accepted.map_or(1, |counts| run.read::<i32>(counts)[i]));
            verify!(
                count > 0 && count as usize <= own.len(),
                "numAcceptedTokens[{i}] is {count}, but must be in 1..={}, the sequence's tokens in this call",
                own.len()
            );
            stretches.push(Stretch { tokens: sequence, start_slot: own[count as usize - 1] as usize });
            // A store that a later token overwrites is left out.
            stores.extend((0..own.len()).map(|at| (!own[at + 1..].contains(&own[at])).then_some(own[at] as usize)));
        }
        match dtype {
            Dtype::F32 => tokens.compute::<f32>(run, &stretches, &stores, run.write(state)),
            _ => tokens.compute::<bf16>(run, &stretches, &stores, run.write(state)),
        }
        Ok(())
    }))
}

pub(super) fn chunk(call: &mut Call) -> Result<Kernel> {
    let tokens = Tokens::bind(call, 64, 128)?;
    let initial = call.tensor("initialState")?.typed(&[Dtype::BF16, Dtype::F32])?;
    require!(initial.dtype == Dtype::BF16, "initialState is F32, which only Ascend 950 takes");
    initial.shaped(&tokens.states_shape(tokens.sequences))?;
    let last = call.tensor("finalState")?.like(&initial)?;
    call.card_workspace.always += chunk_workspace(tokens.sequences, tokens.state_shape);

    let (initial, last) = (call.read(initial), call.write(last));
    Ok(Box::new(move |run| {
        let (mut stretches, mut stores) = (Vec::new(), vec![None; tokens.count]);
        for (slot, sequence) in tokens.sequences(run, tokens.count)?.into_iter().enumerate() {
            for start in sequence.clone().step_by(CHUNK) {
                let end = sequence.end.min(start + CHUNK);
                stretches.push(Stretch { tokens: start..end, start_slot: slot });
                stores[end - 1] = Some(slot);
            }
        }
        let states = run.write::<bf16>(last);
        states.copy_from_slice(run.read(initial));
        tokens.compute(run, &stretches, &stores, states);
        Ok(())
    }))
}

/// A card keeps the intermediates of two chunks for each core, and every state in F32.
fn chunk_workspace(sequences: usize, [heads, value_dim, key_dim]: [usize; 3]) -> usize {
    let intermediates = 2 * CUBE_CORES * CHUNK * heads * (4 + 2 * (3 * key_dim + 2 * value_dim + CHUNK));
    let masks_and_stages = 4 * CUBE_CORES * CHUNK * (4 * CHUNK + 2 * (2 * CHUNK + 3 * key_dim + value_dim));
    intermediates + masks_and_stages + 4 * sequences * heads * value_dim * key_dim
}
