//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
    /// A signed byte.
    I8,
    /// An unsigned byte.
    U8,
    /// A signed integer of 32 bits.
    I32,
    /// A signed integer of 64 bits.
    I64,
    /// One byte, 0 or 1. Read and written as `u8` through [`Tensor::view_as`](super::Tensor::view_as).
    Bool,
    /// Two's complement, two to a byte with the first in the low nibble. Shapes and strides count nibbles, and a view
    /// may not split a byte. Made by [`Tensor::from_bytes`](super::Tensor::from_bytes), for quantised weights only.
    I4,
}

impl DType {
    /// Those that safetensors has. It holds int4 as bytes.
    const STORED: [Self; 8] = [Self::F32, Self::F16, Self::Bf16, Self::I8, Self::U8, Self::I32, Self::I64, Self::Bool];

    /// The bytes that `len` elements take.
    pub(crate) const fn bytes_for(self, len: usize) -> usize {
        if matches!(self, Self::I4) { len.div_ceil(2) } else { len * self.size() }
    }

    /// Bytes per element, rounded up. [`bytes_for`](Self::bytes_for) is right for int4 too.
    pub(crate) const fn size(self) -> usize {
        match self {
            Self::I4 | Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether it is one of the floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    pub(super) const fn to_acl(self) -> acl_sys::aclDataType {
        match self {
            Self::F32 => acl_sys::ACL_FLOAT,
            Self::F16 => acl_sys::ACL_FLOAT16,
            Self::Bf16 => acl_sys::ACL_BF16,
            Self::I4 => acl_sys::ACL_INT4,
            Self::I8 => acl_sys::ACL_INT8,
            Self::U8 => acl_sys::ACL_UINT8,
            Self::I32 => acl_sys::ACL_INT32,
            Self::I64 => acl_sys::ACL_INT64,
            Self::Bool => acl_sys::ACL_BOOL,
        }
    }

    pub(crate) const fn to_stored(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::F16 => safetensors::Dtype::F16,
            Self::Bf16 => safetensors::Dtype::BF16,
            Self::I8 => safetensors::Dtype::I8,
            Self::U8 | Self::I4 => safetensors::Dtype::U8,
            Self::I32 => safetensors::Dtype::I32,
            Self::I64 => safetensors::Dtype::I64,
            Self::Bool => safetensors::Dtype::BOOL,
        }
    }

    pub(crate) fn from_stored(stored: safetensors::Dtype) -> Option<Self> {
        Self::STORED.into_iter().find(|dtype| dtype.to_stored() == stored)
    }

    /// Reads elements of this type, which need not be aligned. Integers past 2^24 are rounded.
    pub(crate) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(read).collect()
        }
        match self {
            Self::F32 => each(bytes, f32::from_le_bytes),
            Self::F16 => each(bytes, |raw| f16::from_le_bytes(raw).to_f32()),
            Self::Bf16 => each(bytes, |raw| bf16::from_le_bytes(raw).to_f32()),
            Self::I4 => {
                bytes.iter().flat_map(|&byte| [byte << 4, byte].map(|high| f32::from(high as i8 >> 4))).collect()
            }
            Self::I8 => each(bytes, |raw| i8::from_le_bytes(raw).into()),
            Self::U8 | Self::Bool => each(bytes, |[byte]| byte.into()),
            Self::I32 => each(bytes, |raw| i32::from_le_bytes(raw) as f32),
            Self::I64 => each(bytes, |raw| i64::from_le_bytes(raw) as f32),
        }
    }

    /// The reverse of [`decode`](Self::decode). Floats round to nearest even.
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        fn each<const N: usize>(values: &[f32], write: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
            values.iter().copied().map(write).collect::<Vec<_>>().into_flattened()
        }
        match self {
            Self::F32 => each(values, f32::to_le_bytes),
            Self::F16 => each(values, |value| f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => each(values, |value| bf16::from_f32(value).to_le_bytes()),
            Self::I4 => {
                let nibble = |value: &f32| (*value as i8).clamp(-8, 7) as u8 & 0xf;
                values.chunks(2).map(|pair| nibble(&pair[0]) | pair.get(1).map_or(0, nibble) << 4).collect()
            }
            Self::I8 => each(values, |value| (value as i8).to_le_bytes()),
            Self::U8 => each(values, |value| [value as u8]),
            Self::Bool => each(values, |value| [u8::from(value != 0.0)]),
            Self::I32 => each(values, |value| (value as i32).to_le_bytes()),
            Self::I64 => each(values, |value| (value as i64).to_le_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can be made from and read as.
pub trait Element: sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32: F32, f16: F16, bf16: Bf16, i8: I8, u8: U8, i32: I32, i64: I64);
