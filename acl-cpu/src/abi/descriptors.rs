//! The aclnn meta API.

use std::ffi::c_void;

use acl_sys::*;
use half::{bf16, f16};

use super::array;
use crate::ops::{Dims, Scalar, Tensor};
use crate::runtime::descriptor::{self, Descriptor, Unread};
use crate::runtime::{Error, Handle, Result, operator};

entry_points! {
    fn aclDataTypeSize(dtype: aclDataType) -> usize {
        match dtype {
            ACL_DT_UNDEFINED => Ok(0),
            ACL_INT4 | ACL_BOOL | ACL_INT8 | ACL_UINT8 => Ok(1),
            ACL_FLOAT16 | ACL_BF16 | ACL_INT16 | ACL_UINT16 => Ok(2),
            ACL_FLOAT | ACL_INT32 | ACL_UINT32 => Ok(4),
            ACL_DOUBLE | ACL_INT64 | ACL_UINT64 => Ok(8),
            _ => Err(Error::new(ACL_ERROR_INVALID_PARAM, format!("the CPU device has no data type {dtype}"))),
        }
    }

    fn aclCreateTensor(
        dims: *const i64, rank: u64, dtype: aclDataType, strides: *const i64, offset: i64, format: aclFormat,
        storage_dims: *const i64, storage_rank: u64, data: *mut c_void,
    ) -> *mut aclTensor {
        require_array(dims, rank, "viewDims")?;
        require_array(storage_dims, storage_rank, "storageDims")?;
        // SAFETY: CANN's contract for arrays.
        let copy = |values, len| Dims::from_slice(unsafe { array(values, len) });
        let (dims, strides, storage_dims) = (copy(dims, rank), copy(strides, rank), copy(storage_dims, storage_rank));
        let data = data.expose_provenance();
        descriptor::create_tensor(Tensor { dtype, format, dims, strides, offset, storage_dims, data })
    }

    fn aclCreateScalar(value: *mut c_void, dtype: aclDataType) -> *mut aclScalar {
        require_array(value, 1, "value")?;
        // SAFETY: CANN's contract: `value` points to one `dtype`.
        descriptor::create_scalar(unsafe { read_scalar(value, dtype) }?)
    }

    fn aclCreateIntArray(values: *const i64, len: u64) -> *mut aclIntArray {
        require_array(values, len, "value")?;
        // SAFETY: CANN's contract for arrays.
        descriptor::create_int_array(unsafe { array(values, len) }.to_vec())
    }

    fn aclCreateFloatArray(values: *const f32, len: u64) -> *mut aclFloatArray {
        require_array(values, len, "value")?;
        Unread::Floats.create(len)
    }

    fn aclCreateBoolArray(values: *const bool, len: u64) -> *mut aclBoolArray {
        require_array(values, len, "value")?;
        Unread::Bools.create(len)
    }

    fn aclCreateTensorList(members: *const *const aclTensor, len: u64) -> *mut aclTensorList {
        require_array(members, len, "value")?;
        // SAFETY: CANN's contract for arrays.
        descriptor::create_list(unsafe { array(members, len) }.iter().copied().map(Handle::of).collect())
    }

    fn aclDestroyTensor(tensor: *const aclTensor) -> aclnnStatus {
        descriptor::destroy(Descriptor::Tensor(Handle::of(tensor)))
    }

    fn aclDestroyScalar(scalar: *const aclScalar) -> aclnnStatus {
        descriptor::destroy(Descriptor::Scalar(Handle::of(scalar)))
    }

    fn aclDestroyIntArray(array: *const aclIntArray) -> aclnnStatus {
        descriptor::destroy(Descriptor::IntArray(Handle::of(array)))
    }

    fn aclDestroyFloatArray(array: *const aclFloatArray) -> aclnnStatus {
        Unread::Floats.destroy(Handle::of(array))
    }

    fn aclDestroyBoolArray(array: *const aclBoolArray) -> aclnnStatus {
        Unread::Bools.destroy(Handle::of(array))
    }

    fn aclDestroyTensorList(list: *const aclTensorList) -> aclnnStatus {
        descriptor::destroy(Descriptor::TensorList(Handle::of(list)))
    }

    fn aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclnnStatus {
        operator::destroy_executor(Handle::of(executor))
    }
}

fn require_array<T>(values: *const T, len: u64, name: &str) -> Result {
    if values.is_null() && len > 0 {
        return Err(Error::misuse(ACLNN_ERR_PARAM_NULLPTR, format!("{name} is NULL")));
    }
    Ok(())
}

/// # Safety
/// `value` must point to one `dtype`.
unsafe fn read_scalar(value: *const c_void, dtype: aclDataType) -> Result<Scalar> {
    // SAFETY: the caller's promise.
    Ok(unsafe {
        match dtype {
            ACL_BOOL => Scalar::Bool(value.cast::<u8>().read() != 0),
            ACL_INT8 => Scalar::Int(value.cast::<i8>().read().into()),
            ACL_UINT8 => Scalar::Int(value.cast::<u8>().read().into()),
            ACL_INT16 => Scalar::Int(value.cast::<i16>().read_unaligned().into()),
            ACL_INT32 => Scalar::Int(value.cast::<i32>().read_unaligned().into()),
            ACL_INT64 | ACL_UINT64 => Scalar::Int(value.cast::<i64>().read_unaligned()),
            ACL_FLOAT16 => Scalar::Float(value.cast::<f16>().read_unaligned().into()),
            ACL_BF16 => Scalar::Float(value.cast::<bf16>().read_unaligned().into()),
            ACL_FLOAT => Scalar::Float(value.cast::<f32>().read_unaligned().into()),
            ACL_DOUBLE => Scalar::Float(value.cast::<f64>().read_unaligned()),
            _ => return Err(Error::new(ACLNN_ERR_PARAM_INVALID, format!("a scalar cannot have data type {dtype}"))),
        }
    })
}
