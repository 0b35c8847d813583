//! The gated delta rule's operators, and their trials.

use std::fmt;

use super::answers::{add_scaled, dot};
use super::trials::Trials;
use super::{Candidate, Kernel};
use crate::acl::ops::DeltaRule;
use crate::acl::{DType, Result, Tensor};
use crate::checkpoint::LinearConfig;
use crate::difference::scattered;

/// The chunk operator's limits.
const MAX_CHUNKED_HEADS: usize = 64;
const MAX_CHUNKED_DIM: usize = 128;

/// The recurrent operator, by the dtype of its state. A BF16 one drifts from the model's, in heads that forget slowly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecurrentKernel {
    F32,
    Bf16,
}

impl RecurrentKernel {
    pub(in crate::layers) fn state_dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::Bf16,
        }
    }
}

impl Candidate for RecurrentKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Recurrent;
    const JOB: &str = "gated delta rule, which needs CANN 8.5 or later";
    const CANDIDATES: &[Self] = &[Self::F32, Self::Bf16];
}

impl fmt::Display for RecurrentKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "aclnnRecurrentGatedDeltaRule, with a state of {}", self.state_dtype())
    }
}

/// One sequence of a trial: the slot that it starts from, and the one that each of its tokens writes.
type Slots = (usize, &'static [usize]);

impl Trials<'_> {
    pub(super) fn exceeds_chunk_limits(&self) -> bool {
        self.config.linear.is_some_and(|LinearConfig { key_dim, value_dim, .. }| {
            self.shares.linear_value_heads.len > MAX_CHUNKED_HEADS || key_dim.max(value_dim) > MAX_CHUNKED_DIM
        })
    }

    /// The second sequence's tokens all name one slot, in which the last write must win.
    pub(super) fn recurrent(&self, kernel: RecurrentKernel, config: LinearConfig) -> Result<f64> {
        self.delta_rule(config, kernel.state_dtype(), &[(3, &[3, 0]), (1, &[1, 1])], 4, |rule, states| {
            rule.recurrent(&states, &Tensor::from_slice(&self.stream, &[3, 0, 1, 1], &[4])?).map(|()| states)
        })
    }

    pub(super) fn chunked(&self, config: LinearConfig) -> Result<f64> {
        self.delta_rule(config, DType::Bf16, &[(0, &[0; 2]), (1, &[1; 4])], 2, |rule, states| rule.chunked(&states))
    }

    /// `run` takes `slots` states and returns what has become of them.
    fn delta_rule(
        &self,
        LinearConfig { key_dim, value_dim, .. }: LinearConfig,
        dtype: DType,
        sequences: &[Slots],
        slots: usize,
        run: impl FnOnce(&DeltaRule, Tensor) -> Result<Tensor>,
    ) -> Result<f64> {
        let (key_heads, heads) = (self.shares.linear_key_heads.len, self.shares.linear_value_heads.len);
        let lengths = Vec::from_iter(sequences.iter().map(|(_, written)| written.len() as i32));
        let (tokens, size) = (lengths.iter().sum::<i32>() as usize, value_dim * key_dim);
        let input = |shape: &[usize], dtype, first: f32, step: f32| match self.compares {
            true => {
                let values = scattered(shape.iter().product(), first, step);
                Tensor::from_f32(&self.stream, &values, shape, dtype).map(|tensor| (tensor, values))
            }
            false => Tensor::empty(&self.stream, shape, dtype).map(|tensor| (tensor, Vec::new())),
        };
        // Keys are about as long as normalised ones, and one token changes a state by about as much as it holds.
        let unit = 1.0 / (8 * key_dim.isqrt().next_power_of_two()) as f32;
        let (query, queries) = input(&[tokens, key_heads, key_dim], DType::Bf16, -7.0 * unit, unit)?;
        let (key, keys) = input(&[tokens, key_heads, key_dim], DType::Bf16, -15.0 * unit, 2.0 * unit)?;
        let (value, values) = input(&[tokens, heads, value_dim], DType::Bf16, -15.0 / 16.0, 0.125)?;
        let (beta, betas) = input(&[tokens, heads], DType::Bf16, 0.5, 1.0 / 32.0)?;
        let (g, log_decays) = input(&[tokens, heads], DType::F32, -1.0, 1.0 / 16.0)?;
        let (states, mut expected_states) = input(&[slots, heads, value_dim, key_dim], dtype, -7.5 * unit, unit)?;
        let (lengths, scale) = (&Tensor::from_slice(&self.stream, &lengths, &[lengths.len()])?, 0.5);
        let out = &Tensor::empty(&self.stream, value.shape(), DType::Bf16)?;
        let rule = DeltaRule { query: &query, key: &key, value: &value, beta: &beta, g: &g, lengths, scale, out };
        let states = run(&rule, states)?;

        self.error(|| {
            let (mut expected_out, mut token) = (Vec::new(), 0);
            for &(start, written) in sequences {
                let mut state = expected_states[start * heads * size..][..heads * size].to_vec();
                for &slot in written {
                    for (index, row) in state.chunks_mut(key_dim).enumerate() {
                        let (head, value) = (index / value_dim, values[token * heads * value_dim + index]);
                        let (gate, at) =
                            (token * heads + head, (token * key_heads + head * key_heads / heads) * key_dim);
                        let decay = log_decays[gate].exp();
                        row.iter_mut().for_each(|element| *element *= decay);
                        let delta = betas[gate] * (value - dot(row, &keys[at..]));
                        add_scaled(row, delta, &keys[at..]);
                        expected_out.push(scale as f32 * dot(row, &queries[at..]));
                    }
                    expected_states[slot * heads * size..][..heads * size].copy_from_slice(&state);
                    token += 1;
                }
            }
            Ok([(out.to_f32()?, expected_out), (states.to_f32()?, expected_states)])
        })
    }
}
