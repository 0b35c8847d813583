//! Asking for kernels that give the same bits on every run.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use super::Device;
use crate::acl::error::Result;

/// Whether determinism was asked of the installed CANN before its first operator, which settles that for most of them.
static IS_DETERMINISTIC: OnceLock<bool> = OnceLock::new();

impl Device {
    /// Notes that an operator is about to be called.
    #[inline]
    pub(in crate::acl) fn note_operator(&self) {
        if self.is_installed_cann() {
            IS_DETERMINISTIC.get_or_init(|| false);
        }
    }

    pub(in crate::acl) fn is_deterministic(&self) -> bool {
        self.0.shared.is_deterministic.load(Relaxed)
    }

    /// Asks for repeatable kernels. Operators read the context's flag or the process's, depending on the release.
    pub(in crate::acl) fn use_deterministic_kernels(&self) -> Result<()> {
        let api = self.bind()?;
        // SAFETY: the arguments are plain values.
        unsafe {
            call!(api, aclrtSetSysParamOpt(acl_sys::ACL_OPT_DETERMINISTIC, 1))?;
            call!(api, aclrtCtxSetSysParamOpt(acl_sys::ACL_OPT_DETERMINISTIC, 1))?;
        }
        self.0.shared.is_deterministic.store(true, Relaxed);
        if self.is_installed_cann() && !IS_DETERMINISTIC.get_or_init(|| true) {
            tracing::warn!(
                "determinism was asked for after this process's first operator, so some kernels may ignore it"
            );
        }
        Ok(())
    }
}
