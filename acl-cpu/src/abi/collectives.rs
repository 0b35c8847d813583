//! HCCL.

use std::ffi::{c_char, c_void};

use acl_sys::*;

use super::{Returned, store};
use crate::runtime::collective::{self, Call, Kind};
use crate::runtime::{Error, Handle, determinism};

impl Returned for HcclResult {
    type Success = ();

    fn success((): ()) -> Self {
        HCCL_SUCCESS
    }

    /// The checks that HCCL shares with the runtime give the runtime's statuses.
    fn failure(status: i32) -> Self {
        match status {
            1..ACL_ERROR_INVALID_PARAM => status as Self,
            ACL_ERROR_INVALID_PARAM => HCCL_E_PTR,
            ACL_ERROR_RT_PARAM_INVALID | ACL_ERROR_RT_INVALID_HANDLE => HCCL_E_PARA,
            ACL_ERROR_RT_MEMORY_ALLOCATION => HCCL_E_MEMORY,
            _ => HCCL_E_RUNTIME,
        }
    }
}

entry_points! {
    fn HcclSetConfig(config: HcclConfig, value: HcclConfigValue) -> HcclResult {
        // SAFETY: the union has this one field.
        match (config, unsafe { value.value }) {
            (HCCL_DETERMINISTIC, value @ (0 | 1)) => determinism::set_for_collectives(value == 1),
            (_, value) => Err(Error::invalid(format!("option {config} cannot be set to {value}"))),
        }
    }

    fn HcclGetRootInfo(created: *mut HcclRootInfo) -> HcclResult {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, collective::create_root) }
    }

    fn HcclCommInitRootInfo(ranks: u32, root: *const HcclRootInfo, rank: u32, created: *mut HcclComm) -> HcclResult {
        // SAFETY: CANN's contract for pointers.
        let root = unsafe { root.as_ref() }.ok_or_else(|| Error::misuse(ACL_ERROR_INVALID_PARAM, "rootInfo is NULL"))?;
        // SAFETY: likewise.
        unsafe { store(created, || collective::join(ranks, root, rank, None).map(Handle::as_ptr)) }
    }

    fn HcclCommInitRootInfoConfig(
        ranks: u32,
        root: *const HcclRootInfo,
        rank: u32,
        config: *const HcclCommConfig,
        created: *mut HcclComm,
    ) -> HcclResult {
        // SAFETY: CANN's contract for pointers.
        let given = unsafe { root.as_ref().zip(config.as_ref()) };
        let (root, config) = given.ok_or_else(|| Error::misuse(ACL_ERROR_INVALID_PARAM, "rootInfo or config is NULL"))?;
        // SAFETY: likewise.
        unsafe { store(created, || collective::join(ranks, root, rank, Some(config)).map(Handle::as_ptr)) }
    }

    fn HcclCommDestroy(communicator: HcclComm) -> HcclResult {
        collective::destroy(Handle::of(communicator))
    }

    fn HcclAllReduce(
        send: *mut c_void,
        receive: *mut c_void,
        count: u64,
        dtype: HcclDataType,
        op: HcclReduceOp,
        communicator: HcclComm,
        stream: aclrtStream,
    ) -> HcclResult {
        let call = Call { kind: Kind::Reduce(op), dtype, count };
        collective::launch(call, send.addr(), receive.addr(), Handle::of(communicator), Handle::of(stream))
    }

    fn HcclAllGather(
        send: *mut c_void,
        receive: *mut c_void,
        count: u64,
        dtype: HcclDataType,
        communicator: HcclComm,
        stream: aclrtStream,
    ) -> HcclResult {
        let call = Call { kind: Kind::Gather, dtype, count };
        collective::launch(call, send.addr(), receive.addr(), Handle::of(communicator), Handle::of(stream))
    }

    fn HcclGetErrorString(code: HcclResult) -> *const c_char {
        let text = match code {
            HCCL_SUCCESS => c"success",
            HCCL_E_PARA => c"bad argument",
            HCCL_E_PTR => c"NULL pointer",
            HCCL_E_MEMORY => c"out of memory",
            HCCL_E_INTERNAL => c"internal error",
            HCCL_E_NOT_SUPPORT => c"not supported",
            HCCL_E_UNAVAIL => c"not available",
            HCCL_E_SYSCALL => c"a system call failed",
            HCCL_E_TIMEOUT => c"timed out",
            HCCL_E_TCP_CONNECT => c"cannot connect",
            HCCL_E_TCP_TRANSFER => c"a transfer failed",
            HCCL_E_RUNTIME => c"a runtime call failed",
            HCCL_E_AGAIN => c"still in use",
            HCCL_E_REMOTE => c"another rank failed",
            _ => c"unknown error",
        };
        Ok(text.as_ptr())
    }
}
