//! What the ranks of a collective must agree on, and its arithmetic.

use std::fmt;

use acl_sys::*;
use bytemuck::Pod;
use half::{bf16, f16};

use super::{error, misuse};
use crate::kernels::Element;
use crate::runtime::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Reduce(HcclReduceOp),
    Gather,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub kind: Kind,
    pub dtype: HcclDataType,
    /// Elements from each rank.
    pub count: u64,
}

/// The name and size of a type, and whether Atlas A2 reduces it.
fn describe(dtype: HcclDataType) -> Option<(&'static str, usize, bool)> {
    Some(match dtype {
        HCCL_DATA_TYPE_INT8 => ("int8", 1, true),
        HCCL_DATA_TYPE_INT16 => ("int16", 2, true),
        HCCL_DATA_TYPE_INT32 => ("int32", 4, true),
        HCCL_DATA_TYPE_INT64 => ("int64", 8, true),
        HCCL_DATA_TYPE_FP16 => ("fp16", 2, true),
        HCCL_DATA_TYPE_BFP16 => ("bf16", 2, true),
        HCCL_DATA_TYPE_FP32 => ("fp32", 4, true),
        HCCL_DATA_TYPE_FP64 => ("fp64", 8, false),
        HCCL_DATA_TYPE_UINT8 => ("uint8", 1, false),
        HCCL_DATA_TYPE_UINT16 => ("uint16", 2, false),
        HCCL_DATA_TYPE_UINT32 => ("uint32", 4, false),
        HCCL_DATA_TYPE_UINT64 => ("uint64", 8, false),
        _ => return None,
    })
}

impl Call {
    pub fn name(&self) -> &'static str {
        if self.kind == Kind::Gather { "HcclAllGather" } else { "HcclAllReduce" }
    }

    /// What the ranks exchange when they capture this call. No call that runs is empty.
    pub(super) fn captured(self) -> Self {
        Self { count: 0, ..self }
    }

    /// The size of one rank's part, if Atlas A2 accepts the call.
    pub(super) fn part_bytes(&self) -> Result<usize> {
        let unknown = || misuse(HCCL_E_PARA, format!("{} is not an HcclDataType", self.dtype));
        let (name, size, reducible) = describe(self.dtype).ok_or_else(unknown)?;
        match self.kind {
            Kind::Reduce(op) if op > HCCL_REDUCE_MIN => Err(misuse(HCCL_E_PARA, format!("{op} is not a reduction"))),
            Kind::Reduce(_) if !reducible => Err(error(HCCL_E_NOT_SUPPORT, format!("{name} cannot be reduced"))),
            Kind::Reduce(HCCL_REDUCE_PROD) if [HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_BFP16].contains(&self.dtype) => {
                Err(error(HCCL_E_NOT_SUPPORT, format!("there is no product of {name}")))
            }
            _ => Ok((self.count as usize).saturating_mul(size)),
        }
    }

    /// The result, from the parts in rank order. Every step rounds to the dtype: HCCL promises no wider accumulator.
    pub(super) fn combine(&self, mut parts: Vec<Vec<u8>>) -> Vec<u8> {
        let Kind::Reduce(op) = self.kind else { return parts.concat() };
        let mut total = parts.remove(0);
        macro_rules! integers {
            ($type:ty) => {
                match op {
                    HCCL_REDUCE_SUM => fold(&mut total, &parts, <$type>::wrapping_add),
                    HCCL_REDUCE_PROD => fold(&mut total, &parts, <$type>::wrapping_mul),
                    HCCL_REDUCE_MAX => fold(&mut total, &parts, <$type>::max),
                    _ => fold(&mut total, &parts, <$type>::min),
                }
            };
        }
        match self.dtype {
            HCCL_DATA_TYPE_INT8 => integers!(i8),
            HCCL_DATA_TYPE_INT16 => integers!(i16),
            HCCL_DATA_TYPE_INT32 => integers!(i32),
            HCCL_DATA_TYPE_INT64 => integers!(i64),
            HCCL_DATA_TYPE_FP16 => fold_floats::<f16>(&mut total, &parts, op),
            HCCL_DATA_TYPE_BFP16 => fold_floats::<bf16>(&mut total, &parts, op),
            _ => fold_floats::<f32>(&mut total, &parts, op),
        }
        total
    }
}

fn fold<T: Pod>(total: &mut [u8], parts: &[Vec<u8>], step: impl Fn(T, T) -> T) {
    for part in parts {
        for (total, value) in total.chunks_exact_mut(size_of::<T>()).zip(part.chunks_exact(size_of::<T>())) {
            let next = step(bytemuck::pod_read_unaligned(total), bytemuck::pod_read_unaligned(value));
            total.copy_from_slice(bytemuck::bytes_of(&next));
        }
    }
}

/// A NaN wins every comparison, so that strict mode's poison shows.
fn fold_floats<T: Element>(total: &mut [u8], parts: &[Vec<u8>], op: HcclReduceOp) {
    match op {
        HCCL_REDUCE_SUM => fold(total, parts, |a: T, b| T::from_f32(a.to_f32() + b.to_f32())),
        HCCL_REDUCE_PROD => fold(total, parts, |a: T, b| T::from_f32(a.to_f32() * b.to_f32())),
        HCCL_REDUCE_MAX => {
            fold(total, parts, |a: T, b| if b.to_f32() > a.to_f32() || b.to_f32().is_nan() { b } else { a })
        }
        _ => fold(total, parts, |a: T, b| if b.to_f32() < a.to_f32() || b.to_f32().is_nan() { b } else { a }),
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == self.captured() {
            return write!(f, "{} in a capture", self.name());
        }
        let op = match self.kind {
            Kind::Gather => "",
            Kind::Reduce(HCCL_REDUCE_SUM) => "sum of ",
            Kind::Reduce(HCCL_REDUCE_PROD) => "product of ",
            Kind::Reduce(HCCL_REDUCE_MAX) => "max of ",
            Kind::Reduce(_) => "min of ",
        };
        write!(f, "{}({op}{} {})", self.name(), self.count, describe(self.dtype).map_or("?", |(name, ..)| name))
    }
}
