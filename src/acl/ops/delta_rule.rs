//! The gated delta rule of linear attention. Both operators take BF16 alone, and normalise nothing.

use crate::acl::launch::{Arg, launch};
use crate::acl::{Operator, Result, Tensor};

/// The most tokens that a sequence may bring to the recurrent operator. A card overruns a buffer with more.
pub(crate) const MAX_RECURRENT_TOKENS: usize = 8;

/// For each value head, with a state `S` of `[Dv, Dk]`: `S = exp(g) S`, `S += beta (v - S k) k^T`, `out = scale S q`.
pub(crate) struct DeltaRule<'a> {
    /// `[T, Nk, Dk]`.
    pub query: &'a Tensor,
    pub key: &'a Tensor,
    /// `[T, Nv, Dv]`, as `out` is.
    pub value: &'a Tensor,
    /// `[T, Nv]`.
    pub beta: &'a Tensor,
    /// `[T, Nv]`, of f32.
    pub g: &'a Tensor,
    /// The tokens of each sequence: `[B]`, of i32.
    pub lengths: &'a Tensor,
    pub scale: f64,
    pub out: &'a Tensor,
}

impl DeltaRule<'_> {
    /// Updates `states`, `[slots, Nv, Dv, Dk]`, in place. `slots` (`[T]`, of i32) names the one that receives the state
    /// after each token, and a sequence starts from that of its first.
    pub fn recurrent(&self, states: &Tensor, slots: &Tensor) -> Result<()> {
        launch(
            Operator::RecurrentGatedDeltaRule,
            &[
                ("query", Arg::input(self.query)),
                ("key", Arg::input(self.key)),
                ("value", Arg::input(self.value)),
                ("beta", Arg::input(self.beta)),
                ("stateRef", Arg::in_place(states)),
                ("actualSeqLengths", Arg::input(self.lengths)),
                ("ssmStateIndices", Arg::input(slots)),
                ("g", Arg::input(self.g)),
                ("gk", Arg::optional(None)),
                ("numAcceptedTokens", Arg::optional(None)),
                ("scaleValue", Arg::Float(self.scale)),
                ("out", Arg::output(self.out)),
            ],
        )
    }

    /// Takes sequences of any length from their `initial` states, `[B, Nv, Dv, Dk]`, and returns their final ones.
    pub fn chunked(&self, initial: &Tensor) -> Result<Tensor> {
        let last = initial.output(initial.shape(), initial.dtype())?;
        launch(
            Operator::ChunkGatedDeltaRule,
            &[
                ("query", Arg::input(self.query)),
                ("key", Arg::input(self.key)),
                ("value", Arg::input(self.value)),
                ("beta", Arg::input(self.beta)),
                ("initialState", Arg::input(initial)),
                ("actualSeqLengths", Arg::input(self.lengths)),
                ("g", Arg::input(self.g)),
                ("scaleValue", Arg::Float(self.scale)),
                ("out", Arg::output(self.out)),
                ("finalState", Arg::output(&last)),
            ],
        )?;
        Ok(last)
    }
}
