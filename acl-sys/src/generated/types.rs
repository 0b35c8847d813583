// Generated from include/cann.h by examples/regenerate.rs. Do not edit.

pub const ACL_SUCCESS: i32 = 0;
pub const ACL_ERROR_INVALID_PARAM: i32 = 100000;
pub const ACL_ERROR_UNINITIALIZE: i32 = 100001;
pub const ACL_ERROR_REPEAT_INITIALIZE: i32 = 100002;
pub const ACL_ERROR_BAD_ALLOC: i32 = 200000;
pub const ACL_ERROR_INTERNAL_ERROR: i32 = 500000;
pub const ACL_ERROR_RT_PARAM_INVALID: i32 = 107000;
pub const ACL_ERROR_RT_INVALID_DEVICEID: i32 = 107001;
pub const ACL_ERROR_RT_CONTEXT_NULL: i32 = 107002;
pub const ACL_ERROR_RT_STREAM_CONTEXT: i32 = 107003;
pub const ACL_ERROR_RT_MODEL_CONTEXT: i32 = 107004;
pub const ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID: i32 = 107006;
pub const ACL_ERROR_RT_ADDR_UNALIGNED: i32 = 107008;
pub const ACL_ERROR_RT_INVALID_HANDLE: i32 = 107017;
pub const ACL_ERROR_RT_WAIT_TIMEOUT: i32 = 107019;
pub const ACL_ERROR_RT_CAPTURE_DEPENDENCY: i32 = 107024;
pub const ACL_ERROR_RT_STREAM_UNJOINED: i32 = 107025;
pub const ACL_ERROR_RT_MODEL_CAPTURED: i32 = 107026;
pub const ACL_ERROR_RT_STREAM_CAPTURED: i32 = 107027;
pub const ACL_ERROR_RT_EVENT_CAPTURED: i32 = 107028;
pub const ACL_ERROR_RT_STREAM_NOT_CAPTURED: i32 = 107029;
pub const ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT: i32 = 107030;
pub const ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT: i32 = 107031;
pub const ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD: i32 = 107038;
pub const ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC: i32 = 107041;
pub const ACL_ERROR_RT_FEATURE_NOT_SUPPORT: i32 = 207000;
pub const ACL_ERROR_RT_MEMORY_ALLOCATION: i32 = 207001;
pub const ACL_ERROR_RT_MEMORY_FREE: i32 = 207002;
pub const ACL_ERROR_RT_NO_DEVICE: i32 = 207004;
pub const ACL_ERROR_RT_NO_EVENT_RESOURCE: i32 = 207007;
pub const ACL_ERROR_RT_NO_STREAM_RESOURCE: i32 = 207008;
pub const ACL_ERROR_RT_INTERNAL_ERROR: i32 = 507000;
pub const ACL_ERROR_RT_MODEL_EXECUTE: i32 = 507011;
pub const ACL_ERROR_RT_AICORE_TIMEOUT: i32 = 507014;
pub const ACL_ERROR_RT_AICORE_EXCEPTION: i32 = 507015;
pub const ACL_ERROR_RT_AICPU_EXCEPTION: i32 = 507018;
pub const ACL_ERROR_RT_VECTOR_CORE_EXCEPTION: i32 = 507035;
pub const ACL_ERROR_RT_STREAM_SYNC_TIMEOUT: i32 = 507046;
pub const ACL_ERROR_RT_EVENT_SYNC_TIMEOUT: i32 = 507047;
pub const ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED: i32 = 507903;
pub const ACL_ERROR_STREAM_CAPTURE_CONFLICT: i32 = 107032;
pub const ACL_ERROR_STREAM_TASK_GROUP_STATUS: i32 = 107033;
pub const ACL_ERROR_STREAM_TASK_GROUP_INTR: i32 = 107034;
pub const ACL_EVENT_SYNC: u32 = 1;
pub const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;
pub const ACL_EVENT_TIME_LINE: u32 = 8;
pub const ACL_EVENT_EXTERNAL: u32 = 32;
pub const ACL_CONTINUE_ON_FAILURE: u64 = 0;
pub const ACL_STOP_ON_FAILURE: u64 = 1;
pub const ACLNN_SUCCESS: i32 = 0;
pub const ACLNN_ERR_PARAM_NULLPTR: i32 = 161001;
pub const ACLNN_ERR_PARAM_INVALID: i32 = 161002;
pub const ACLNN_ERR_RUNTIME_ERROR: i32 = 361001;
pub const ACLNN_ERR_INNER: i32 = 561000;
pub const ACLNN_ERR_INNER_TILING_ERROR: i32 = 561002;
pub const ACLNN_ERR_INNER_FIND_KERNEL_ERROR: i32 = 561003;
pub const ACLNN_ERR_INNER_NULLPTR: i32 = 561103;
pub const ACLNN_ERR_INNER_OPP_PATH_NOT_FOUND: i32 = 561107;
pub const ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND: i32 = 561112;
pub type aclError = ::core::ffi::c_int;
pub type aclrtStream = *mut ::core::ffi::c_void;
pub type aclrtEvent = *mut ::core::ffi::c_void;
pub type aclrtContext = *mut ::core::ffi::c_void;
pub type aclrtTaskGrp = *mut ::core::ffi::c_void;
pub type aclmdlRI = *mut ::core::ffi::c_void;
pub const ACL_DT_UNDEFINED: aclDataType = -1;
pub const ACL_FLOAT: aclDataType = 0;
pub const ACL_FLOAT16: aclDataType = 1;
pub const ACL_INT8: aclDataType = 2;
pub const ACL_INT32: aclDataType = 3;
pub const ACL_UINT8: aclDataType = 4;
pub const ACL_INT16: aclDataType = 6;
pub const ACL_UINT16: aclDataType = 7;
pub const ACL_UINT32: aclDataType = 8;
pub const ACL_INT64: aclDataType = 9;
pub const ACL_UINT64: aclDataType = 10;
pub const ACL_DOUBLE: aclDataType = 11;
pub const ACL_BOOL: aclDataType = 12;
pub const ACL_BF16: aclDataType = 27;
pub const ACL_INT4: aclDataType = 29;
pub type aclDataType = ::core::ffi::c_int;
pub const ACL_FORMAT_UNDEFINED: aclFormat = -1;
pub const ACL_FORMAT_NCHW: aclFormat = 0;
pub const ACL_FORMAT_ND: aclFormat = 2;
pub const ACL_FORMAT_FRACTAL_NZ: aclFormat = 29;
pub const ACL_FORMAT_NCDHW: aclFormat = 30;
pub const ACL_FORMAT_NCL: aclFormat = 47;
pub type aclFormat = ::core::ffi::c_int;
pub const ACL_PKG_NAME_CANN: aclCANNPackageName = 0;
pub const ACL_PKG_NAME_RUNTIME: aclCANNPackageName = 1;
pub const ACL_PKG_NAME_OPP: aclCANNPackageName = 5;
pub const ACL_PKG_NAME_DRIVER: aclCANNPackageName = 7;
pub type aclCANNPackageName = ::core::ffi::c_uint;
pub const ACL_OPT_DETERMINISTIC: aclSysParamOpt = 0;
pub type aclSysParamOpt = ::core::ffi::c_uint;
pub const ACL_MEMCPY_HOST_TO_HOST: aclrtMemcpyKind = 0;
pub const ACL_MEMCPY_HOST_TO_DEVICE: aclrtMemcpyKind = 1;
pub const ACL_MEMCPY_DEVICE_TO_HOST: aclrtMemcpyKind = 2;
pub const ACL_MEMCPY_DEVICE_TO_DEVICE: aclrtMemcpyKind = 3;
pub const ACL_MEMCPY_DEFAULT: aclrtMemcpyKind = 4;
pub type aclrtMemcpyKind = ::core::ffi::c_uint;
pub const ACL_MEM_MALLOC_HUGE_FIRST: aclrtMemMallocPolicy = 0;
pub const ACL_MEM_MALLOC_HUGE_ONLY: aclrtMemMallocPolicy = 1;
pub const ACL_MEM_MALLOC_NORMAL_ONLY: aclrtMemMallocPolicy = 2;
pub type aclrtMemMallocPolicy = ::core::ffi::c_uint;
pub const ACL_DDR_MEM: aclrtMemAttr = 0;
pub const ACL_HBM_MEM: aclrtMemAttr = 1;
pub type aclrtMemAttr = ::core::ffi::c_uint;
pub const ACL_STREAM_STATUS_COMPLETE: aclrtStreamStatus = 0;
pub const ACL_STREAM_STATUS_NOT_READY: aclrtStreamStatus = 1;
pub const ACL_STREAM_STATUS_RESERVED: aclrtStreamStatus = 65535;
pub type aclrtStreamStatus = ::core::ffi::c_uint;
pub const ACL_EVENT_RECORDED_STATUS_NOT_READY: aclrtEventRecordedStatus = 0;
pub const ACL_EVENT_RECORDED_STATUS_COMPLETE: aclrtEventRecordedStatus = 1;
pub type aclrtEventRecordedStatus = ::core::ffi::c_uint;
pub const ACL_MODEL_RI_CAPTURE_MODE_GLOBAL: aclmdlRICaptureMode = 0;
pub const ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL: aclmdlRICaptureMode = 1;
pub const ACL_MODEL_RI_CAPTURE_MODE_RELAXED: aclmdlRICaptureMode = 2;
pub type aclmdlRICaptureMode = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct aclCANNPackageVersion {
    pub version: [::core::ffi::c_char; 128usize],
    pub majorVersion: [::core::ffi::c_char; 64usize],
    pub minorVersion: [::core::ffi::c_char; 64usize],
    pub releaseVersion: [::core::ffi::c_char; 64usize],
    pub patchVersion: [::core::ffi::c_char; 64usize],
    pub reserved: [::core::ffi::c_char; 128usize],
}
pub type aclnnStatus = i32;
#[repr(C)]
#[derive(Debug)]
pub struct aclOpExecutor {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclTensor {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclScalar {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclIntArray {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclFloatArray {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclBoolArray {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug)]
pub struct aclTensorList {
    _unused: [u8; 0],
}
pub type HcclComm = *mut ::core::ffi::c_void;
pub const HCCL_SUCCESS: HcclResult = 0;
pub const HCCL_E_PARA: HcclResult = 1;
pub const HCCL_E_PTR: HcclResult = 2;
pub const HCCL_E_MEMORY: HcclResult = 3;
pub const HCCL_E_INTERNAL: HcclResult = 4;
pub const HCCL_E_NOT_SUPPORT: HcclResult = 5;
pub const HCCL_E_UNAVAIL: HcclResult = 7;
pub const HCCL_E_SYSCALL: HcclResult = 8;
pub const HCCL_E_TIMEOUT: HcclResult = 9;
pub const HCCL_E_TCP_CONNECT: HcclResult = 11;
pub const HCCL_E_TCP_TRANSFER: HcclResult = 13;
pub const HCCL_E_RUNTIME: HcclResult = 15;
pub const HCCL_E_AGAIN: HcclResult = 20;
pub const HCCL_E_REMOTE: HcclResult = 21;
pub type HcclResult = ::core::ffi::c_uint;
pub const HCCL_REDUCE_SUM: HcclReduceOp = 0;
pub const HCCL_REDUCE_PROD: HcclReduceOp = 1;
pub const HCCL_REDUCE_MAX: HcclReduceOp = 2;
pub const HCCL_REDUCE_MIN: HcclReduceOp = 3;
pub type HcclReduceOp = ::core::ffi::c_uint;
pub const HCCL_DATA_TYPE_INT8: HcclDataType = 0;
pub const HCCL_DATA_TYPE_INT16: HcclDataType = 1;
pub const HCCL_DATA_TYPE_INT32: HcclDataType = 2;
pub const HCCL_DATA_TYPE_FP16: HcclDataType = 3;
pub const HCCL_DATA_TYPE_FP32: HcclDataType = 4;
pub const HCCL_DATA_TYPE_INT64: HcclDataType = 5;
pub const HCCL_DATA_TYPE_UINT64: HcclDataType = 6;
pub const HCCL_DATA_TYPE_UINT8: HcclDataType = 7;
pub const HCCL_DATA_TYPE_UINT16: HcclDataType = 8;
pub const HCCL_DATA_TYPE_UINT32: HcclDataType = 9;
pub const HCCL_DATA_TYPE_FP64: HcclDataType = 10;
pub const HCCL_DATA_TYPE_BFP16: HcclDataType = 11;
pub type HcclDataType = ::core::ffi::c_uint;
pub const HCCL_DETERMINISTIC: HcclConfig = 0;
pub type HcclConfig = ::core::ffi::c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub union HcclConfigValue {
    pub value: i32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct HcclRootInfo {
    pub internal: [::core::ffi::c_char; 4108usize],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct HcclCommConfig {
    pub reserved: [::core::ffi::c_char; 24usize],
    pub hcclBufferSize: u32,
    pub hcclDeterministic: u32,
    pub hcclCommName: [::core::ffi::c_char; 128usize],
    pub hcclUdi: [::core::ffi::c_char; 128usize],
    pub hcclOpExpansionMode: u32,
    pub hcclRdmaTrafficClass: u32,
    pub hcclRdmaServiceLevel: u32,
}
