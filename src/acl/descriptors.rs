//! The C form of one call's arguments. It is made afresh for each call, because phase one may rewrite descriptors.

use acl_sys::{Api, Operator, RawArg, aclTensor};
use smallvec::{SmallVec, smallvec};

use super::dtype::DType;
use super::error::{Error, Result, recent_message};
use super::launch::Arg;
use super::tensor::{MAX_RANK, Tensor};

/// Where each of an operator's arguments goes among its parameters, or `None` for one that is absent.
pub(super) type Positions = SmallVec<[Option<u8>; 32]>;

/// `named` follows the order of the parameters, and may leave some out.
pub(super) fn positions(operator: Operator, named: &[(&str, Arg)]) -> Result<Positions> {
    let mut params = (0..).zip(operator.params());
    let position = |&(name, ref arg): &(&str, Arg)| {
        // An absent argument may be one that only another version of the operator has.
        if matches!(arg, Arg::None) {
            return Ok(None);
        }
        // Versions of one operator differ in which names carry the suffix.
        match params.find(|(_, param)| param.name == name || param.name.strip_suffix("Optional") == Some(name)) {
            Some((position, _)) => Ok(Some(position)),
            None => Err(Error::Invalid(format!("{operator} has no parameter {name} at that position"))),
        }
    };
    named.iter().map(position).collect()
}

/// One argument per parameter, in C order. It must live until phase two has returned.
pub(super) struct Descriptors<'a> {
    api: &'a Api,
    /// On the heap, since a call moves its descriptors several times.
    args: Vec<RawArg>,
}

impl<'a> Descriptors<'a> {
    pub(super) fn new(api: &'a Api) -> Self {
        Self { api, args: Vec::new() }
    }

    /// The parameters that have no argument are NULL or zero.
    pub(super) fn describe(&mut self, operator: Operator, args: &'a [(&str, Arg<'a>)], at: &Positions) -> Result<()> {
        self.args.resize(operator.params().len(), RawArg::Unset);
        for ((_, arg), &position) in args.iter().zip(at) {
            if let Some(position) = position {
                self.args[usize::from(position)] = self.create(arg)?;
            }
        }
        Ok(())
    }

    /// For an operator whose parameters are not known, so that every one is given.
    pub(super) fn describe_in_order(&mut self, args: &'a [(&str, Arg<'a>)]) -> Result<()> {
        args.iter().try_for_each(|(_, arg)| self.create(arg).map(|arg| self.args.push(arg)))
    }

    pub(super) fn args(&self) -> &[RawArg] {
        &self.args
    }

    fn create(&self, arg: &Arg) -> Result<RawArg> {
        Ok(match *arg {
            Arg::None => RawArg::Unset,
            Arg::Tensor(tensor, _) => RawArg::Tensor(self.tensor(tensor)?),
            Arg::List(tensors, _) => RawArg::TensorList(self.list(tensors)?),
            Arg::Ints(values) => {
                RawArg::IntArray(self.array("aclCreateIntArray", self.api.aclCreateIntArray, values)?)
            }
            Arg::Floats(values) => {
                RawArg::FloatArray(self.array("aclCreateFloatArray", self.api.aclCreateFloatArray, values)?)
            }
            Arg::Bools(values) => {
                RawArg::BoolArray(self.array("aclCreateBoolArray", self.api.aclCreateBoolArray, values)?)
            }
            Arg::Scalar(value, dtype) => {
                let mut bits: u64 = match dtype {
                    DType::I64 => value as i64 as u64,
                    _ => dtype.encode(&[value as f32]).iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
                };
                // SAFETY: CANN copies one element from the low end of `bits`.
                let scalar =
                    self.api.aclCreateScalar.map(|create| unsafe { create((&raw mut bits).cast(), dtype.to_acl()) });
                RawArg::Scalar(self.created("aclCreateScalar", scalar)?)
            }
            Arg::Str(text) => RawArg::Str(text.as_ptr()),
            Arg::Int(value) => RawArg::Int(value),
            Arg::Float(value) => RawArg::Float(value),
            Arg::Bool(value) => RawArg::Bool(value),
            Arg::Single(value) => RawArg::Single(value),
        })
    }

    fn array<T, Array>(
        &self,
        function: &'static str,
        create: Option<unsafe extern "C" fn(*const T, u64) -> *mut Array>,
        values: &[T],
    ) -> Result<*const Array> {
        // SAFETY: CANN copies the values.
        self.created(function, create.map(|create| unsafe { create(values.as_ptr(), values.len() as u64) }))
    }

    fn tensor(&self, tensor: &Tensor) -> Result<*const aclTensor> {
        let (mut shape, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        for (axis, (&dim, &stride)) in tensor.shape().iter().zip(tensor.strides()).enumerate() {
            (shape[axis], strides[axis]) = (dim as i64, stride as i64);
        }
        // As torch_npu does, the storage is one axis over the whole buffer, or else the tiles.
        let (format, storage): (_, SmallVec<[i64; 5]>) = match tensor.is_nz {
            false => (acl_sys::ACL_FORMAT_ND, smallvec![tensor.storage_len() as i64]),
            true => (acl_sys::ACL_FORMAT_FRACTAL_NZ, tensor.tiled_shape()?.iter().map(|&dim| dim as i64).collect()),
        };
        // SAFETY: CANN copies the arrays, and a tensor's view always lies inside its buffer.
        let descriptor = self.api.aclCreateTensor.map(|create| unsafe {
            let (rank, dtype, offset) = (tensor.shape().len() as u64, tensor.dtype().to_acl(), tensor.offset() as i64);
            let (storage, axes) = (storage.as_ptr(), storage.len() as u64);
            create(shape.as_ptr(), rank, dtype, strides.as_ptr(), offset, format, storage, axes, tensor.base().0)
        });
        self.created("aclCreateTensor", descriptor)
    }

    fn list(&self, tensors: &[Tensor]) -> Result<*const acl_sys::aclTensorList> {
        let mut members = SmallVec::<[*const aclTensor; 2]>::new();
        let list = tensors
            .iter()
            .try_for_each(|tensor| self.tensor(tensor).map(|member| members.push(member)))
            .and_then(|()| {
                // SAFETY: the members are live; CANN copies the array and the list takes them over.
                let list = self
                    .api
                    .aclCreateTensorList
                    .map(|create| unsafe { create(members.as_ptr(), members.len() as u64) });
                self.created("aclCreateTensorList", list)
            });
        if list.is_err() {
            members.iter().for_each(|&member| self.destroy(RawArg::Tensor(member)));
        }
        list
    }

    fn created<T>(&self, function: &'static str, result: Option<*mut T>) -> Result<*const T> {
        match result {
            Some(pointer) if !pointer.is_null() => Ok(pointer),
            Some(_) => Err(Error::Runtime {
                function,
                status: acl_sys::ACLNN_ERR_INNER_NULLPTR,
                message: recent_message(self.api),
            }),
            None => Err(Error::Missing { function }),
        }
    }

    fn destroy(&self, arg: RawArg) {
        // SAFETY: each descriptor was made here and is destroyed once; a list destroys its own members.
        unsafe {
            match arg {
                RawArg::Tensor(tensor) => self.api.aclDestroyTensor.map(|destroy| destroy(tensor)),
                RawArg::TensorList(list) => self.api.aclDestroyTensorList.map(|destroy| destroy(list)),
                RawArg::IntArray(array) => self.api.aclDestroyIntArray.map(|destroy| destroy(array)),
                RawArg::FloatArray(array) => self.api.aclDestroyFloatArray.map(|destroy| destroy(array)),
                RawArg::BoolArray(array) => self.api.aclDestroyBoolArray.map(|destroy| destroy(array)),
                RawArg::Scalar(scalar) => self.api.aclDestroyScalar.map(|destroy| destroy(scalar)),
                _ => None,
            };
        }
    }
}

impl Drop for Descriptors<'_> {
    fn drop(&mut self) {
        self.args.iter().for_each(|&arg| self.destroy(arg));
    }
}
