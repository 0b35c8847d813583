//! The limits of AIV mode, in which a card runs collectives as kernels on its vector cores.

use acl_sys::{HCCL_DATA_TYPE_INT64, HCCL_E_NOT_SUPPORT, HCCL_E_PARA, HCCL_REDUCE_PROD, HcclCommConfig};

use super::{Call, Kind, error, misuse, settings};
use crate::runtime::Result;

/// The cards of an Atlas A2 server that are linked to each other.
const A2_MESH: u32 = 8;

/// Whether a communicator is in the mode. Its `config` overrides the environment.
pub(super) fn is_asked_for(config: Option<&HcclCommConfig>) -> Result<bool> {
    const NOT_SET: u32 = u32::MAX;
    let by_variable = settings::uses_aiv()?;
    let Some(config) = config else { return Ok(by_variable) };
    let [size, size_high, magic, version, ..]: [u32; 6] = bytemuck::cast(config.reserved);
    if magic != 0xf0f0_f0f0 {
        return Err(misuse(
            HCCL_E_PARA,
            format!("the config's magic word is {magic:#x}; fill it as HcclCommConfigInit does"),
        ));
    }
    // HCCL reads every field of the version, and past the size it would find its own stack.
    if version != 5 || (size as usize, size_high) != (size_of::<HcclCommConfig>(), 0) {
        return Err(error(
            HCCL_E_NOT_SUPPORT,
            "the CPU device takes only CANN 8.1's config, of version 5 and 300 bytes",
        ));
    }
    if [config.hcclBufferSize, config.hcclDeterministic] != [NOT_SET; 2] {
        return Err(error(
            HCCL_E_NOT_SUPPORT,
            "the CPU device takes no config that sets the buffer size or determinism",
        ));
    }
    Ok(match config.hcclOpExpansionMode {
        1 | 2 => false,
        3 | 4 => true,
        _ => by_variable,
    })
}

/// Refuses what Huawei's documentation rules out in the mode.
pub(super) fn check(call: Call, ranks: u32, is_a2: bool, is_captured: bool) -> Result {
    let problem = match call.kind {
        Kind::Reduce(HCCL_REDUCE_PROD) => "has no product",
        Kind::Reduce(_) if call.dtype == HCCL_DATA_TYPE_INT64 => "does not reduce int64",
        Kind::Gather if is_a2 && is_captured && ranks > A2_MESH => "has no all-gather in a graph beyond one server",
        _ => return Ok(()),
    };
    Err(error(HCCL_E_NOT_SUPPORT, format!("AIV mode {problem}")))
}
