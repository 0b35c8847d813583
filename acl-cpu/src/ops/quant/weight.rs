//! The descriptor of an int8 or int4 weight, which may be a transposed view and may come in INT32 words.

use acl_sys as sys;

use crate::kernels::{Bits, WeightLayout};
use crate::ops::prelude::*;
use crate::ops::{Dims, Tensor};

const NIBBLES_PER_WORD: usize = 8;

pub(in crate::ops) fn is_quantised(weight: &Tensor) -> bool {
    matches!(weight.dtype, sys::ACL_INT8 | sys::ACL_INT4 | sys::ACL_INT32)
}

/// What GroupedMatmul's phase one does to its caller's descriptor of an INT32 weight.
pub(crate) fn rewrite_carrier(weight: &mut Tensor) {
    if let (sys::ACL_INT32, Some(last)) = (weight.dtype, weight.dims.last_mut()) {
        *last = last.saturating_mul(NIBBLES_PER_WORD as i64);
        (weight.dtype, weight.strides) = (sys::ACL_INT4, Dims::new());
    }
}

/// One `[k, n]` matrix or a stack of them.
#[derive(Clone, Copy)]
pub(super) struct Weight {
    /// The memory, with its axes in the order in which they are stored.
    pub stored: Operand,
    pub bits: Bits,
    pub layout: WeightLayout,
    pub groups: usize,
    pub k: usize,
    pub n: usize,
}

impl Weight {
    /// The matrix of a dense operator.
    pub fn single(call: &mut Call, name: &str) -> Result<Self> {
        let (name, tensor) = call.descriptor(name)?;
        require!(tensor.dims.len() == 2, "{name} has shape {:?}, but must have rank 2: [k, n]", tensor.dims);
        Self::new(name, tensor)
    }

    /// The matrices of GroupedMatmul.
    pub fn stacked(call: &mut Call) -> Result<Self> {
        if call.takes_nz {
            let stored = call.weight("weight")?.typed(&[Dtype::I8])?;
            let [groups, k, n] = stored.dims("[groups, k, n]")?;
            return Ok(Self { stored, bits: Bits::Eight, layout: WeightLayout::Kn, groups, k, n });
        }
        let (name, tensor) = call.descriptor("weight")?;
        require!(tensor.dims.len() == 3, "{name} has shape {:?}, but must have rank 3: [groups, k, n]", tensor.dims);
        let weight = Self::new(name, tensor)?;
        require!(
            tensor.dtype != sys::ACL_INT32 || (weight.layout == WeightLayout::Kn && tensor.offset == 0),
            "a card widens the last axis of an INT32 {name} whatever its strides and offset; describe it as ACL_INT4"
        );
        Ok(weight)
    }

    fn new(name: &'static str, tensor: &Tensor) -> Result<Self> {
        // Only the geometry of this view counts, in which a nibble may stand for a byte.
        let is_int4 = tensor.dtype == sys::ACL_INT4;
        let view = Operand::new(
            name,
            &Tensor { dtype: if is_int4 { sys::ACL_INT8 } else { tensor.dtype }, ..tensor.clone() },
        )?;
        if !is_quantised(tensor) {
            refuse!(Invalid, "{name} is {}, but must be I8 or int4", view.dtype);
        }
        let (last, Operand { shape, strides, .. }) = (view.rank() - 1, view.not_empty()?);
        let transposed = view.untransposed().filter(|_| !view.is_contiguous() || strides[last] > 1);
        let (mut stored, layout) = transposed.map_or((view, WeightLayout::Kn), |stored| (stored, WeightLayout::Nk));
        require!(
            stored.is_contiguous(),
            "{name} has shape {shape:?} and strides {strides:?}, but must be contiguous or the transpose of that"
        );

        let (outer, mut inner) = (stored.shape[last - 1], stored.shape[last]);
        if is_int4 {
            require!(
                inner % 2 == 0 && tensor.offset % 2 == 0,
                "{name} is int4, so its innermost stored axis ({inner}) and its offset ({}) must be even",
                tensor.offset
            );
            let shape = stored.shape.with(last, inner / 2);
            let address = tensor.data + tensor.offset as usize / 2;
            stored = Operand { shape, strides: shape.dense_strides(), address, ..stored };
        } else if stored.dtype == Dtype::I32 {
            inner *= NIBBLES_PER_WORD;
        }
        let bits = if tensor.dtype == sys::ACL_INT8 { Bits::Eight } else { Bits::Four };
        let (k, n) = if layout == WeightLayout::Nk { (inner, outer) } else { (outer, inner) };
        Ok(Self { stored, bits, layout, groups: shape[..last - 1].iter().product(), k, n })
    }
}
