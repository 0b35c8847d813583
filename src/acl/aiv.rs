//! When HCCL may run collectives as kernels on the vector cores, which it calls AIV mode, and how it is asked to.

use std::sync::OnceLock;

use acl_sys::HcclCommConfig;

use super::device::Device;
use super::error::{Result, require};

const VARIABLE: &str = "HCCL_OP_EXPANSION_MODE";

/// A device's one place for a communicator in AIV mode: HCCL's behaviour with two is undefined.
pub(crate) struct AivClaim(Device);

impl AivClaim {
    /// `None` unless the mode is safe for `ranks` on one host, and the user has left the choice to us.
    pub fn take(device: &Device, ranks: usize) -> Result<Option<Self>> {
        // Before CANN 9.0, HCCL loads the kernels once, and the runtime refuses them on any other device.
        static FIRST_DEVICE: OnceLock<usize> = OnceLock::new();
        // An A2 host with 16 cards is two meshes, and the mode does not span them.
        let most_ranks = if device.chip().starts_with("Ascend910B") { 8 } else { 16 };
        let is_safe = (2..=most_ranks).contains(&ranks)
            && std::env::var_os(VARIABLE).is_none_or(|mode| mode.is_empty())
            && !device.is_deterministic()
            && device.bind()?.HcclCommInitRootInfoConfig.is_some()
            && (loads_kernels_on_each(device)? || *FIRST_DEVICE.get_or_init(|| device.index()) == device.index());
        Ok((is_safe && !device.swap_has_aiv(true)).then(|| Self(device.clone())))
    }

    /// CANN 8.1's layout. Later releases read no further than its version allows.
    pub(super) fn config(&self) -> HcclCommConfig {
        const MAGIC: u32 = 0xf0f0_f0f0;
        const VERSION: u32 = 5;
        const AIV: u32 = 3;
        const NOT_SET: u32 = u32::MAX;
        let size = size_of::<HcclCommConfig>() as u64;
        let head = [&size.to_ne_bytes()[..], &MAGIC.to_ne_bytes(), &VERSION.to_ne_bytes(), &[0; 8]].concat();
        HcclCommConfig {
            reserved: std::array::from_fn(|index| head[index] as _),
            hcclBufferSize: NOT_SET,
            hcclDeterministic: NOT_SET,
            hcclCommName: [0; _],
            hcclUdi: [0; _],
            hcclOpExpansionMode: AIV,
            hcclRdmaTrafficClass: NOT_SET,
            hcclRdmaServiceLevel: NOT_SET,
        }
    }
}

impl Drop for AivClaim {
    fn drop(&mut self) {
        self.0.swap_has_aiv(false);
    }
}

fn loads_kernels_on_each(device: &Device) -> Result<bool> {
    Ok(device.major_release()?.is_some_and(|major| major >= 9))
}

impl Device {
    /// Fails if the user asks for the mode where HCCL could not serve several ranks of this process in it.
    pub(crate) fn check_ranks_can_share_process(&self) -> Result<()> {
        require!(
            std::env::var_os(VARIABLE).is_none_or(|mode| mode != "AIV") || loads_kernels_on_each(self)?,
            "{VARIABLE}=AIV needs CANN 9.0 or later when one process drives several cards; unset it, or start a process \
             for each card with torchrun or mpirun"
        );
        Ok(())
    }
}
