//! A tensor argument whose descriptor is sound, and the rules that contracts state about one.

use std::ops::Range;

use acl_sys as sys;

use super::Tensor;
use super::error::{Result, refuse, require};
use super::shape::{MAX_RANK, Shape};
use crate::kernels::dtype::Dtype;

/// What Huawei's docs call "float".
pub(super) const FLOATS: &[Dtype] = &[Dtype::F16, Dtype::BF16, Dtype::F32];
/// The dtypes of an index.
pub(super) const INDICES: &[Dtype] = &[Dtype::I32, Dtype::I64];

/// A card needs this alignment of a data pointer.
pub(super) const ALIGNMENT: usize = 32;
/// No tensor has or spans this many elements, so sizes in bytes and their sums cannot overflow.
const MAX_ELEMENTS: usize = 1 << 48;

/// The element type that CANN numbers `code`.
pub(super) fn dtype_of(name: &str, code: i64) -> Result<Dtype> {
    Ok(match i32::try_from(code).unwrap_or(sys::ACL_DT_UNDEFINED) {
        sys::ACL_BF16 => Dtype::BF16,
        sys::ACL_FLOAT16 => Dtype::F16,
        sys::ACL_FLOAT => Dtype::F32,
        sys::ACL_DOUBLE => Dtype::F64,
        sys::ACL_BOOL => Dtype::Bool,
        sys::ACL_UINT8 => Dtype::U8,
        sys::ACL_INT8 => Dtype::I8,
        sys::ACL_INT16 => Dtype::I16,
        sys::ACL_INT32 => Dtype::I32,
        sys::ACL_INT64 => Dtype::I64,
        ..0 => refuse!(Invalid, "{name}: {code} is no aclDataType"),
        _ => refuse!(NotImplemented, "{name} with aclDataType {code}"),
    })
}

/// A view of device memory, under its parameter's name.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub name: &'static str,
    pub dtype: Dtype,
    pub shape: Shape,
    /// In elements.
    pub strides: Shape,
    /// Of the first element.
    pub address: usize,
    /// Whether a card would launch a kernel to pack or unpack it. Rearranging its axes for our kernels does not count.
    pub needs_packing: bool,
    /// Whether it lies within its storage shape.
    pub fits_storage: bool,
    /// Whether its memory is in FRACTAL_NZ, so that the strides give only its extent.
    pub is_nz: bool,
}

impl Operand {
    pub fn new(name: &'static str, tensor: &Tensor) -> Result<Self> {
        let Tensor { dims, strides, offset, data, .. } = tensor;
        let dtype = dtype_of(name, tensor.dtype.into())?;
        if !matches!(
            tensor.format,
            sys::ACL_FORMAT_ND | sys::ACL_FORMAT_NCL | sys::ACL_FORMAT_NCHW | sys::ACL_FORMAT_NCDHW
        ) {
            refuse!(NotImplemented, "{name} with aclFormat {} in place of ACL_FORMAT_ND", tensor.format);
        }
        if dims.len() > MAX_RANK {
            refuse!(Invalid, "{name} has {} axes, and at most {MAX_RANK} are allowed", dims.len());
        }
        let negative = *offset < 0 || dims.iter().chain(strides).any(|&n| n < 0);
        if negative || !(strides.is_empty() || strides.len() == dims.len()) {
            refuse!(
                Invalid,
                "{name} has shape {dims:?}, strides {strides:?} and offset {offset}: give one stride per axis, and \
                 nothing negative"
            );
        }

        let unsigned = |numbers: &[i64]| numbers.iter().map(|&n| n as usize).collect::<Shape>();
        let (shape, offset) = (unsigned(dims), *offset as usize);
        if shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1))) >= MAX_ELEMENTS {
            refuse!(Invalid, "{name} has shape {shape:?}, which is larger than any memory");
        }
        let strides = if strides.is_empty() { shape.dense_strides() } else { unsigned(strides) };
        let end = offset.saturating_add(span(&shape, &strides));
        if end >= MAX_ELEMENTS || data.checked_add(end * dtype.size()).is_none() {
            refuse!(Invalid, "{name} with strides {strides:?} and offset {offset} reaches past any memory");
        }
        if shape.count() > 0 && *data == 0 {
            refuse!(Null, "{name} has shape {shape:?} but a NULL data pointer");
        }
        if shape.count() > 0 && data % ALIGNMENT != 0 {
            refuse!(
                Invalid,
                "{name}'s data pointer {data:#x} is not aligned to {ALIGNMENT} bytes; to address a slice, pass the \
                 buffer's start and an offset"
            );
        }

        let storage = tensor.storage_dims.iter().fold(1i64, |count, &size| count.saturating_mul(size));
        let fits_storage = end as i64 <= storage;
        let address = data + offset * dtype.size();
        let view = Self { name, dtype, shape, strides, address, needs_packing: false, fits_storage, is_nz: false };
        Ok(Self { needs_packing: !view.is_contiguous(), ..view })
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.count()
    }

    /// Whether its strides are row-major, ignoring axes of size 1.
    pub fn is_contiguous(&self) -> bool {
        let mut dense = 1;
        let mut axes = self.shape.iter().zip(self.strides.iter()).rev();
        axes.all(|(&size, &stride)| {
            let fits = size == 1 || stride == dense;
            dense *= size;
            fits
        }) || self.count() == 0
    }

    /// The addresses from its first element to the end of its last.
    pub fn bytes(&self) -> Range<usize> {
        self.address..self.address + span(&self.shape, &self.strides) * self.dtype.size()
    }

    /// The same elements with the axes in this order.
    pub fn permuted(self, order: impl Iterator<Item = usize> + Clone) -> Self {
        let pick = |numbers: Shape| order.clone().map(|axis| numbers[axis]).collect();
        Self { shape: pick(self.shape), strides: pick(self.strides), ..self }
    }

    /// The same elements with `axis` innermost.
    pub fn with_last(self, axis: usize) -> Self {
        self.permuted((0..self.rank()).filter(|&other| other != axis).chain([axis]))
    }

    /// The same elements with a new axis of size 1 at `axis`. The rank must be below the maximum.
    pub fn unsqueezed(self, axis: usize) -> Self {
        let insert = |numbers: Shape| numbers[..axis].iter().chain(&[1]).chain(&numbers[axis..]).copied().collect();
        Self { shape: insert(self.shape), strides: insert(self.strides), ..self }
    }

    /// A tensor of rank 0 as one of shape `[1]`.
    pub fn at_least_1d(self) -> Self {
        if self.rank() == 0 { self.unsqueezed(0) } else { self }
    }

    /// The stored matrices, if this is an exact transpose of contiguous ones, which the cube cores read as they are.
    pub fn untransposed(self) -> Option<Self> {
        let stored = self.with_last(self.rank() - 2);
        stored.is_contiguous().then_some(Self { needs_packing: false, ..stored })
    }

    /// The axis that `dim` names, counting from the end if it is negative.
    pub fn axis(&self, dim: i64) -> Result<usize> {
        let rank = self.rank().max(1) as i64;
        require!((-rank..rank).contains(&dim), "dim {dim} is no axis of {}, of shape {:?}", self.name, self.shape);
        Ok(dim.rem_euclid(rank) as usize)
    }

    /// Requires rank `N`, and gives the sizes. `axes` names them, as in `[tokens, hidden]`.
    pub fn dims<const N: usize>(&self, axes: &str) -> Result<[usize; N]> {
        match <[usize; N]>::try_from(&*self.shape) {
            Ok(sizes) => Ok(sizes),
            Err(_) => refuse!(Rule, "{} has shape {:?}, but must have rank {N}: {axes}", self.name, self.shape),
        }
    }

    /// Requires one of `dtypes`.
    pub fn typed(self, dtypes: &[Dtype]) -> Result<Self> {
        match dtypes {
            _ if dtypes.contains(&self.dtype) => Ok(self),
            [only] => refuse!(Invalid, "{} is {}, but must be {only}", self.name, self.dtype),
            _ => refuse!(Invalid, "{} is {}, but must be one of {dtypes:?}", self.name, self.dtype),
        }
    }

    /// Requires a dtype in which a `result` may be stored: never a float as an integer, nor a number as a bool.
    pub fn holding(self, result: Dtype) -> Result<Self> {
        if (result.is_float() && !self.dtype.is_float()) || (self.dtype == Dtype::Bool && result != Dtype::Bool) {
            refuse!(Invalid, "the result is {result}, which {}, of {}, cannot hold", self.name, self.dtype);
        }
        Ok(self)
    }

    /// Requires exactly `shape`.
    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        require!(*self.shape == *shape, "{} has shape {:?}, but must have {shape:?}", self.name, self.shape);
        Ok(self)
    }

    /// Requires exactly `dtype` and `shape`.
    pub fn is(self, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        self.typed(&[dtype])?.shaped(shape)
    }

    /// Requires the dtype and shape of `other`.
    pub fn like(self, other: &Operand) -> Result<Self> {
        self.is(other.dtype, &other.shape)
    }

    /// Requires at least one element.
    pub fn not_empty(self) -> Result<Self> {
        require!(self.count() > 0, "{} has shape {:?}, but may not be empty", self.name, self.shape);
        Ok(self)
    }

    /// Requires row-major strides, where a card is not known to take others.
    pub fn contiguous(self) -> Result<Self> {
        if self.needs_packing {
            let Self { name, shape, strides, .. } = self;
            refuse!(Invalid, "{name} has shape {shape:?} and strides {strides:?}, but must be contiguous");
        }
        Ok(self)
    }
}

/// How many elements lie from a view's first to its last.
fn span(shape: &Shape, strides: &Shape) -> usize {
    if shape.contains(&0) {
        return 0;
    }
    let axes = shape.iter().zip(strides.iter());
    axes.fold(1, |span: usize, (size, stride)| span.saturating_add((size - 1).saturating_mul(*stride)))
}
