//! Joins pieces into the matrices that the device will hold. Nothing here touches a device.

use super::int_format::{IntFormat, MAX_AXIS, Matmul, Widening};
use super::piece::Piece;
use super::sharding::Share;
use crate::acl::DType;

/// How pieces are held on the device.
#[derive(Clone)]
pub(super) enum Storage {
    /// With the reason, if they are quantised in the checkpoint.
    Float(Option<Widening>),
    Int(IntFormat),
}

impl Storage {
    fn of(piece: &Piece, inputs: Share, matmul: Matmul) -> Self {
        match piece.quantized.as_ref().map(|module| IntFormat::of(module, inputs.range(), matmul)) {
            None => Self::Float(None),
            Some(Err(reason)) => Self::Float(Some(reason)),
            Some(Ok(format)) => Self::Int(format),
        }
    }

    /// Takes in a piece that would be held as `other`, if one product can serve both.
    fn absorb(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(format), Self::Int(other)) => format.absorb(other),
            (Self::Float(reason), Self::Float(other)) => {
                *reason = reason.or(*other);
                true
            }
            _ => false,
        }
    }
}

/// Pieces whose rows, one after another, become one weight.
pub(super) struct Stack<'a> {
    pub pieces: Vec<Piece<'a>>,
    pub storage: Storage,
    pub inputs: Share,
    /// How many matrices the rows make up, unless they are a single one.
    pub experts: Option<usize>,
}

impl<'a> Stack<'a> {
    /// Joins neighbours that one product can serve, and cuts a module of integers that has too many rows for one.
    pub fn fused(pieces: Vec<Piece<'a>>, inputs: Share) -> Vec<Self> {
        let mut stacks = Vec::<Stack>::new();
        for piece in pieces {
            let (storage, Share { whole, start, len }) = (Storage::of(&piece, inputs, Matmul::Single), piece.outputs);
            let limit = if matches!(storage, Storage::Int(_)) { MAX_AXIS } else { usize::MAX };
            // Cuts fall on round numbers, which suit the card's tiles.
            let height = if len <= limit {
                len.max(1)
            } else {
                len.div_ceil(len.div_ceil(limit / 256 * 256)).next_multiple_of(256)
            };
            for first in (0..len.max(1)).step_by(height) {
                let outputs = Share { whole, start: start + first, len: height.min(len - first) };
                let cut = Piece { outputs, ..piece.clone() };
                let last = stacks.last_mut().filter(|last| last.rows() + outputs.len <= limit);
                match last.and_then(|last| last.storage.absorb(&storage).then_some(last)) {
                    Some(last) => last.pieces.push(cut),
                    None => stacks.push(Stack { pieces: vec![cut], storage: storage.clone(), inputs, experts: None }),
                }
            }
        }
        stacks
    }

    /// One product serves all experts, so they are floats unless they share a format.
    pub fn of_experts(pieces: Vec<Piece<'a>>, inputs: Share, experts: usize) -> Self {
        let each = pieces.iter().map(|piece| Storage::of(piece, inputs, Matmul::Grouped));
        let common = each.reduce(|mut common, storage| match common.absorb(&storage) {
            true => common,
            false => Storage::Float(Some(Widening::MixedExperts)),
        });
        Self { storage: common.unwrap_or(Storage::Float(None)), pieces, inputs, experts: Some(experts) }
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|piece| piece.outputs.len).sum()
    }

    /// The device memory that it takes beside activations of `dtype`.
    pub fn bytes(&self, dtype: DType) -> usize {
        match &self.storage {
            Storage::Float(_) => self.rows() * self.inputs.len * dtype.size(),
            Storage::Int(format) => format.bytes(self.rows(), Matmul::of(self.experts), dtype),
        }
    }
}
