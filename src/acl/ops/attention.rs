//! FusedInferAttentionScore, and the rotary embedding that precedes it.

use smallvec::SmallVec;

use super::with_last;
use crate::acl::error::require;
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Stream, Tensor, Writer};

/// Rotates `query` (`[T, Nq, D]`) and `key` (`[T, Nkv, D]`) in place, pairing element `j` with `j + D/2`. `cos` and
/// `sin` are `[T, D]`. All four are contiguous and of one dtype.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn apply_rotary_pos_emb(query: &Tensor, key: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<()> {
    // The one layout that every release takes.
    const BSND: i64 = 1;
    let heads = |x: &Tensor| x.dims().and_then(|[tokens, heads, dim]| x.reshape(&[1, tokens, heads, dim]));
    let table = |x: &Tensor| x.dims().and_then(|[tokens, dim]| x.reshape(&[1, tokens, 1, dim]));
    launch(
        Operator::ApplyRotaryPosEmb,
        &[
            ("queryRef", Arg::in_place(&heads(query)?)),
            ("keyRef", Arg::in_place(&heads(key)?)),
            ("cos", Arg::input(&table(cos)?)),
            ("sin", Arg::input(&table(sin)?)),
            ("layout", Arg::Int(BSND)),
        ],
    )
}

/// The constant that attention needs for causal masking, whatever the sequence length. It takes 4 MiB.
#[derive(Clone, Debug)]
pub struct CausalMask(pub(in crate::acl) Tensor);

impl CausalMask {
    pub(in crate::acl) const SIDE: usize = 2048;
    pub(crate) const BYTES: usize = Self::SIDE * Self::SIDE;

    /// Uploads the mask.
    ///
    /// # Errors
    /// If the device is out of memory, or the upload fails.
    pub fn new(stream: &Stream) -> Result<Self> {
        let mask = Tensor::resident(stream, &[Self::SIDE; 2], DType::Bool)?;
        if !stream.plans_only() {
            // 1 hides a key. Each row is a window on this ramp.
            let ramp = [[0; Self::SIDE], [1; Self::SIDE]].concat();
            let mut writer = Writer::new(&mask)?;
            (0..Self::SIDE).try_for_each(|row| writer.put(&ramp[Self::SIDE - 1 - row..][..Self::SIDE]))?;
            writer.finish()?;
        }
        Ok(Self(mask))
    }
}

/// How queries, results and unpaged keys and values are laid out, for `B` sequences of up to `S` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttentionLayout {
    /// `[B, S, N * D]`
    Bsh,
    /// `[B, S, N, D]`
    Bsnd,
    /// `[B, N, S, D]`
    Bnsd,
    /// `[T, N, D]`: sequences of any lengths, one after another.
    Tnd,
}

/// The results of [`Attend`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attended {
    /// Shaped like the query, but with heads as wide as the values'.
    pub output: Tensor,
    /// If asked for: the log-sum-exp of each row's scores, f32 `[B, N, S, 1]` or, for TND, `[T, N, 1]`.
    pub log_sum_exp: Option<Tensor>,
}

/// A call of FusedInferAttentionScore: `softmax(scale * Q Kᵀ) V`, in f16 or bf16.
///
/// Lengths are always given per sequence. Which lists CANN wants as running sums depends on layout and paging, and is
/// taken care of here.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let tokens = |values: &[f32]| Tensor::from_f32(&stream, values, &[1, 2, 1, 128], DType::Bf16);
/// let (zeros, values) = (tokens(&[0.0; 256])?, tokens(&[[2.0; 128], [4.0; 128]].concat())?);
/// let mask = ops::CausalMask::new(&stream)?;
/// let call = ops::Attend::new(ops::AttentionLayout::Bsnd, &zeros, &zeros, &values, 1, 1.0).causal(&mask);
/// // All scores are equal, so each token gets the mean of the values that it sees.
/// assert_eq!(call.launch_v1()?.output.to_f32()?, [[2.0; 128], [3.0; 128]].concat());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attend<'a> {
    layout: AttentionLayout,
    query: &'a Tensor,
    key: &'a Tensor,
    value: &'a Tensor,
    heads: usize,
    kv_heads: usize,
    scale: f64,
    query_lengths: &'a [usize],
    kv_lengths: &'a [usize],
    mask: Option<&'a CausalMask>,
    block_table: Option<&'a Tensor>,
    rotary: Option<[&'a Tensor; 2]>,
    log_sum_exp: bool,
    output: Option<&'a Tensor>,
}

impl<'a> Attend<'a> {
    /// Attention of `heads` query heads over as many key and value heads, unmasked and unpaged.
    pub fn new(
        layout: AttentionLayout,
        query: &'a Tensor,
        key: &'a Tensor,
        value: &'a Tensor,
        heads: usize,
        scale: f64,
    ) -> Self {
        Self {
            layout,
            query,
            key,
            value,
            heads,
            kv_heads: heads,
            scale,
            query_lengths: &[],
            kv_lengths: &[],
            mask: None,
            block_table: None,
            rotary: None,
            log_sum_exp: false,
            output: None,
        }
    }

    /// Shares each key and value head between `heads / kv_heads` neighbouring query heads.
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { kv_heads, ..self }
    }

    /// Each sequence's number of query tokens, and of keys including those of the query tokens. TND and paging need
    /// them; otherwise the default is the whole axis.
    pub fn lengths(self, query_lengths: &'a [usize], kv_lengths: &'a [usize]) -> Self {
        Self { query_lengths, kv_lengths, ..self }
    }

    /// Lets each query token, taken as one of its sequence's last, see only the keys up to its own.
    pub fn causal(self, mask: &'a CausalMask) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Reads keys and values as caches of `[blocks, block size, Nkv * D]`. Row `b` of `block_table` (i32) lists
    /// sequence `b`'s blocks.
    pub fn paged(self, block_table: &'a Tensor) -> Self {
        Self { block_table: Some(block_table), ..self }
    }

    /// Adds the product of a second query and key to each score, as latent attention does. They are laid out like the
    /// first ones, with heads of 64. Only V4 takes them.
    pub fn rotary(self, query: &'a Tensor, key: &'a Tensor) -> Self {
        Self { rotary: Some([query, key]), ..self }
    }

    /// Also returns [`Attended::log_sum_exp`].
    pub fn with_log_sum_exp(self) -> Self {
        Self { log_sum_exp: true, ..self }
    }

    /// Writes the result into `output`, which is contiguous and overlaps no input, instead of a new tensor.
    pub fn output(self, output: &'a Tensor) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Queues the first version of the operator, the one in CANN 8.1.
    ///
    /// # Errors
    /// As [every operator](crate::acl::ops#errors).
    pub fn launch_v1(self) -> Result<Attended> {
        self.launch(Operator::FusedInferAttentionScore)
    }

    /// Queues FusedInferAttentionScoreV4.
    ///
    /// # Errors
    /// As [every operator](crate::acl::ops#errors).
    pub fn launch_v4(self) -> Result<Attended> {
        self.launch(Operator::FusedInferAttentionScoreV4)
    }

    pub(crate) fn launch(self, operator: Operator) -> Result<Attended> {
        const NO_MASK: i64 = 0;
        const CAUSAL_FROM_BOTTOM_RIGHT: i64 = 3;
        const UNLIMITED: i64 = i32::MAX as i64;
        let query = self.query;
        let packed = self.layout == AttentionLayout::Tnd;
        let (layout, batch, tokens) = match self.layout {
            AttentionLayout::Bsh => query.dims().map(|[batch, tokens, _]| (c"BSH", batch, tokens)),
            AttentionLayout::Bsnd => query.dims().map(|[batch, tokens, _, _]| (c"BSND", batch, tokens)),
            AttentionLayout::Bnsd => query.dims().map(|[batch, _, tokens, _]| (c"BNSD", batch, tokens)),
            AttentionLayout::Tnd => query.dims().map(|[tokens, _, _]| (c"TND", 1, tokens)),
        }?;
        // Outside TND, single tokens go to another kernel, which would misread the mask. They need none.
        let decodes = !packed && tokens == 1;
        let mask = self.mask.filter(|_| !decodes).map(|mask| &mask.0);
        let query_lengths = length_list(if decodes { &[] } else { self.query_lengths }, packed);
        let kv_lengths = length_list(self.kv_lengths, packed && self.block_table.is_none());
        let block_size = if self.block_table.is_some() { self.key.dims::<3>()?[1] } else { 0 };

        let output = self.output.map_or_else(|| self.new_output(), |output| Ok(output.clone()))?;
        let [query_rope, key_rope] = self.rotary.map_or([None; 2], |pair| pair.map(Some));
        require!(
            self.rotary.is_none() || operator == Operator::FusedInferAttentionScoreV4,
            "{operator} takes no rotary parts; use V4"
        );
        let inputs = [Some(query), Some(self.key), Some(self.value), self.block_table, query_rope, key_rope];
        require!(
            output.is_contiguous() && !inputs.into_iter().flatten().any(|input| output.overlaps(input)),
            "attention's output {output} must be contiguous and overlap no input"
        );
        let lse_shape: &[usize] = if packed { &[tokens, self.heads, 1] } else { &[batch, self.heads, tokens, 1] };
        let log_sum_exp = self.log_sum_exp.then(|| query.output(lse_shape, DType::F32)).transpose()?;

        let ints = |list| if <[i64]>::is_empty(list) { Arg::None } else { Arg::Ints(list) };
        launch(
            operator,
            &[
                ("query", Arg::input(query)),
                ("key", Arg::input_list(self.key)),
                ("value", Arg::input_list(self.value)),
                ("attenMask", Arg::optional(mask)),
                ("actualSeqLengths", ints(&query_lengths)),
                ("actualSeqLengthsKv", ints(&kv_lengths)),
                ("blockTable", Arg::optional(self.block_table)),
                ("queryRope", Arg::optional(query_rope)),
                ("keyRope", Arg::optional(key_rope)),
                ("numHeads", Arg::size(self.heads)),
                ("scaleValue", Arg::Float(self.scale)),
                ("preTokens", Arg::Int(UNLIMITED)),
                ("nextTokens", Arg::Int(UNLIMITED)),
                ("inputLayout", Arg::Str(layout)),
                ("numKeyValueHeads", Arg::size(self.kv_heads)),
                ("sparseMode", Arg::Int(if mask.is_some() { CAUSAL_FROM_BOTTOM_RIGHT } else { NO_MASK })),
                ("blockSize", Arg::size(block_size)),
                ("softmaxLseFlag", Arg::Bool(self.log_sum_exp)),
                ("attentionOut", Arg::output(&output)),
                ("softmaxLse", log_sum_exp.as_ref().map_or(Arg::None, Arg::output)),
            ],
        )?;
        Ok(Attended { output, log_sum_exp })
    }

    fn new_output(&self) -> Result<Tensor> {
        let last = |x: &Tensor| x.shape().last().copied().unwrap_or(0);
        // In every layout the last axes of keys and values hold equally many heads.
        let width = last(self.query).saturating_mul(last(self.value)) / last(self.key).max(1);
        self.query.output(&with_last(self.query, width)?, self.query.dtype())
    }
}

pub(in crate::acl) fn length_list(lengths: &[usize], running_sums: bool) -> SmallVec<[i64; 32]> {
    let mut total = 0i64;
    let entry = |&length: &usize| {
        let length = i64::try_from(length).unwrap_or(i64::MAX);
        total = total.saturating_add(length);
        if running_sums { total } else { length }
    };
    lengths.iter().map(entry).collect()
}
