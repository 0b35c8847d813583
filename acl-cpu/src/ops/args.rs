//! The arguments of phase one, copied out of their descriptors.

use acl_sys::{aclDataType, aclFormat};
use smallvec::SmallVec;

/// Sizes or strides, as the caller gave them.
pub(crate) type Dims = SmallVec<[i64; 5]>;

/// What `aclCreateTensor` was given. Nothing in it has been validated.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub dtype: aclDataType,
    pub format: aclFormat,
    pub dims: Dims,
    /// In elements. Empty (NULL in C) means contiguous.
    pub strides: Dims,
    /// In elements.
    pub offset: i64,
    pub storage_dims: Dims,
    /// The data pointer's address, with its provenance exposed.
    pub data: usize,
}

/// The value of an `aclScalar`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    Bool(bool),
    Int(i64),
    Float(f64),
}

/// One argument.
#[derive(Clone, Debug)]
pub(crate) enum Arg {
    /// A NULL pointer of any kind.
    Null,
    Tensor(Tensor),
    /// `None` is a NULL member.
    TensorList(Vec<Option<Tensor>>),
    IntArray(Vec<i64>),
    Scalar(Scalar),
    Str(String),
    Int(i64),
    Float(f64),
    Bool(bool),
}

/// One argument for each of [`Operator::params`](acl_sys::Operator::params), in that order.
pub(crate) type Args = [Arg];
