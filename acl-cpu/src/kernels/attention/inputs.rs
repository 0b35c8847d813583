//! What an attention call consists of, and where its vectors lie.

use std::ops::Range;

/// Where the vector of one head of one token starts, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    /// Between sequences (0 when they are packed along the token axis), or between the blocks of a paged cache.
    pub outer: usize,
    /// Between tokens.
    pub token: usize,
    /// Between heads.
    pub head: usize,
}

/// An attention input: a contiguous vector of `dim` elements per token and head.
#[derive(Clone, Copy)]
pub struct Heads<'a, T> {
    /// The whole tensor.
    pub data: &'a [T],
    /// The head dimension.
    pub dim: usize,
    /// Where each vector starts.
    pub strides: Strides,
}

/// An attention output, addressed like the query.
pub struct HeadsMut<'a, T> {
    /// The whole tensor. Elements of no sequence are left untouched.
    pub data: &'a mut [T],
    /// Where each vector starts.
    pub strides: Strides,
}

/// One sequence of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// Its first query along the token axis: 0 unless sequences are packed.
    pub query_start: usize,
    /// How many queries it has.
    pub query_len: usize,
    /// Its first key along the token axis: 0 unless sequences are packed and unpaged.
    pub kv_start: usize,
    /// How many keys it has.
    pub kv_len: usize,
}

/// The blocks of a paged cache that each sequence owns.
#[derive(Clone, Copy)]
pub struct BlockTable<'a> {
    /// Row `b` lists sequence `b`'s blocks in order.
    pub blocks: &'a [i32],
    /// The length of a row.
    pub row_len: usize,
    /// Tokens per block.
    pub block_size: usize,
}

/// Which keys `j` query `i` sees.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    /// All.
    None,
    /// `j <= i`.
    CausalTopLeft,
    /// `j <= i + kv_len - query_len`.
    CausalBottomRight,
    /// A band around the bottom-right diagonal.
    Band {
        /// Keys seen before the diagonal.
        before: i64,
        /// Keys seen after it.
        after: i64,
    },
    /// Those where `hidden[b * sequence_stride + i * row_stride + j]` is 0.
    Explicit {
        /// Nonzero hides a key.
        hidden: &'a [u8],
        /// Between sequences; 0 shares one mask.
        sequence_stride: usize,
        /// Between queries.
        row_stride: usize,
    },
}

/// The inputs of [`attention`](super::attention).
#[derive(Clone, Copy)]
pub struct Attention<'a, T> {
    /// The batch.
    pub sequences: &'a [Sequence],
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Queries.
    pub query: Heads<'a, T>,
    /// Keys, as wide as the queries.
    pub key: Heads<'a, T>,
    /// Values, as wide as the output.
    pub value: Heads<'a, T>,
    /// A second query and key, whose product is added to the scores.
    pub extra: Option<(Heads<'a, T>, Heads<'a, T>)>,
    /// Present when keys and values are paged.
    pub block_table: Option<BlockTable<'a>>,
    /// Which keys each query sees.
    pub mask: Mask<'a>,
    /// Multiplies the scores.
    pub scale: f32,
}

impl Strides {
    pub(crate) fn offset(self, outer: usize, token: usize, head: usize) -> usize {
        outer * self.outer + token * self.token + head * self.head
    }

    /// Whether every query of `sequences` has `heads` vectors of `dim` elements to itself.
    pub(super) fn keep_apart(self, sequences: &[Sequence], heads: usize, dim: usize) -> bool {
        let end = |sequence: &Sequence| sequence.query_start + sequence.query_len;
        let packed = sequences.windows(2).all(|pair| end(&pair[0]) <= pair[1].query_start);
        let tokens = sequences.iter().map(end).max().unwrap_or(0);
        let outer = if packed && self.outer == 0 { 1 } else { sequences.len() };
        let mut axes = [(self.outer, outer), (self.token, tokens), (self.head, heads)];
        axes.sort_unstable();
        let extent = |inner, (stride, len): (usize, usize)| (stride >= inner).then(|| inner + (len - 1) * stride);
        tokens == 0 || axes.into_iter().filter(|&(_, len)| len > 1).try_fold(dim, extent).is_some()
    }
}

impl Mask<'_> {
    /// The keys outside which `query` sees nothing. Neither end moves back from one query to the next.
    pub(super) fn span(&self, sequence: &Sequence, query: usize) -> Range<usize> {
        let kv_len = sequence.kv_len as i64;
        let diagonal = query as i64 + kv_len - sequence.query_len as i64;
        let (first, last) = match *self {
            Self::None | Self::Explicit { .. } => (0, kv_len),
            Self::CausalTopLeft => (0, query as i64),
            Self::CausalBottomRight => (0, diagonal),
            Self::Band { before, after } => (diagonal.saturating_sub(before), diagonal.saturating_add(after)),
        };
        let start = first.clamp(0, kv_len);
        start as usize..last.saturating_add(1).clamp(start, kv_len) as usize
    }
}
