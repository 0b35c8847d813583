//! Where the heads of queries, keys and values are in each `inputLayout`.

use crate::kernels::Strides;
use crate::ops::prelude::*;

/// The widest row of a rank-3 paged cache.
const MAX_CACHE_ROW: usize = 65535;

/// The order of the axes: batch, sequence (or T, all sequences packed), heads N, head dim D, and H = N * D.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Bsh,
    Bsnd,
    Bnsd,
    Tnd,
}

impl Layout {
    pub fn parse(name: Option<&str>) -> Result<Self> {
        Ok(match name.unwrap_or("BSH") {
            "BSH" => Self::Bsh,
            "BSND" => Self::Bsnd,
            "BNSD" => Self::Bnsd,
            "TND" => Self::Tnd,
            name @ ("BNSD_BSND" | "BSH_NBSD" | "BSND_NBSD" | "BNSD_NBSD" | "TND_NTD" | "NTD_TND" | "NSD" | "SH") => {
                refuse!(NotImplemented, "inputLayout {name}")
            }
            name => refuse!(Rule, "inputLayout is {name:?}; use BSH, BSND, BNSD or TND"),
        })
    }

    /// The sizes `[outer, tokens, dim]` of a tensor with `heads` heads. TND has an outer size of 1.
    fn sizes(self, tensor: &Operand, heads: usize) -> Result<[usize; 3]> {
        let sizes = match (self, &*tensor.shape) {
            (Self::Bsh, &[outer, tokens, width]) => [outer, tokens, width / heads],
            (Self::Bsnd, &[outer, tokens, _, dim]) | (Self::Bnsd, &[outer, _, tokens, dim]) => [outer, tokens, dim],
            (Self::Tnd, &[tokens, _, dim]) => [1, tokens, dim],
            _ => [0; 3],
        };
        let axes = match self {
            Self::Bsh => "[batch or blocks, tokens, heads * dim]",
            Self::Bsnd => "[batch, tokens, heads, dim]",
            Self::Bnsd => "[batch or blocks, heads, tokens, dim]",
            Self::Tnd => "[tokens, heads, dim]",
        };
        require!(
            sizes[2] > 0 && tensor.shape == self.shape(sizes, heads),
            "{} has shape {:?}, but is read as {axes} with {heads} heads",
            tensor.name,
            tensor.shape
        );
        Ok(sizes)
    }

    fn shape(self, [outer, tokens, dim]: [usize; 3], heads: usize) -> Shape {
        match self {
            Self::Bsh => Shape::of(&[outer, tokens, heads * dim]),
            Self::Bsnd => Shape::of(&[outer, tokens, heads, dim]),
            Self::Bnsd => Shape::of(&[outer, heads, tokens, dim]),
            Self::Tnd => Shape::of(&[tokens, heads, dim]),
        }
    }

    fn strides(self, tokens: usize, heads: usize, dim: usize) -> Strides {
        match self {
            Self::Bsh | Self::Bsnd => Strides { outer: tokens * heads * dim, token: heads * dim, head: dim },
            Self::Bnsd => Strides { outer: tokens * heads * dim, token: dim, head: tokens * dim },
            Self::Tnd => Strides { outer: 0, token: heads * dim, head: dim },
        }
    }
}

/// The sizes of the query, which the outputs share.
pub(super) struct Queries {
    pub layout: Layout,
    /// 1 in TND.
    pub batch: usize,
    pub tokens: usize,
    pub heads: usize,
    pub dim: usize,
}

impl Queries {
    pub fn new(query: &Operand, layout: Layout, heads: usize) -> Result<Self> {
        let [batch, tokens, dim] = layout.sizes(query, heads)?;
        Ok(Self { layout, batch, tokens, heads, dim })
    }

    /// The shape of a tensor like the query with heads of `dim`.
    pub fn shape_with(&self, dim: usize) -> Shape {
        self.layout.shape([self.batch, self.tokens, dim], self.heads)
    }

    pub fn strides_with(&self, dim: usize) -> Strides {
        self.layout.strides(self.tokens, self.heads, dim)
    }

    fn lse_layout(&self) -> Layout {
        if self.layout == Layout::Tnd { Layout::Tnd } else { Layout::Bnsd }
    }

    pub fn lse_shape(&self) -> Shape {
        self.lse_layout().shape([self.batch, self.tokens, 1], self.heads)
    }

    pub fn lse_strides(&self) -> Strides {
        self.lse_layout().strides(self.tokens, self.heads, 1)
    }
}

/// The sizes of the keys or the values.
pub(super) struct Keys {
    /// The blocks of a paged cache, or else the batch.
    pub outer: usize,
    pub tokens: usize,
    pub heads: usize,
    pub dim: usize,
    pub strides: Strides,
    /// Present for a paged cache.
    pub block_size: Option<usize>,
}

impl Keys {
    pub fn new(tensor: &Operand, q: &Queries, heads: usize, block_size: Option<i64>) -> Result<Self> {
        let Operand { name, shape, .. } = tensor;
        let layout = match (block_size, tensor.rank(), q.layout) {
            (None, _, layout) => layout,
            (_, 3, _) => Layout::Bsh,
            (Some(size), 4, Layout::Bnsd | Layout::Tnd) if (shape[1], shape[2] as i64) == (heads, size) => Layout::Bnsd,
            (_, 5, _) => refuse!(NotImplemented, "a cache in the NZ layout"),
            _ => refuse!(
                Rule,
                "{name} has shape {shape:?}, but a paged cache must be [blocks, blockSize, heads * dim] or, with BNSD \
                 or TND, [blocks, heads, blockSize, dim]"
            ),
        };
        let [outer, tokens, dim] = layout.sizes(tensor, heads)?;
        if let Some(size) = block_size {
            require!(size > 0 && size == tokens as i64, "blockSize is {size}, but {name} has blocks of {tokens}");
            require!(layout != Layout::Bsh || heads * dim <= MAX_CACHE_ROW, "{name} has rows of over {MAX_CACHE_ROW}");
        } else {
            require!(outer == q.batch, "{name} has a batch of {outer}, but query has one of {}", q.batch);
        }
        let block_size = block_size.map(|_| tokens);
        Ok(Self { outer, tokens, heads, dim, strides: layout.strides(tokens, heads, dim), block_size })
    }

    /// The sizes of `tensor`, which may differ from `key`, described by `self`, only in its head dim.
    pub fn sibling(&self, tensor: &Operand, key: &Operand, q: &Queries) -> Result<Self> {
        let other = Self::new(tensor, q, self.heads, self.block_size.map(|size| size as i64))?;
        require!(
            (other.outer, other.tokens, tensor.rank()) == (self.outer, self.tokens, key.rank()),
            "{} has shape {:?}, which does not go with key's {:?}",
            tensor.name,
            tensor.shape,
            key.shape
        );
        Ok(other)
    }
}
