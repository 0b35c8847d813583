//! What a device's provider tells about itself, for reports.

use std::collections::BTreeMap;

use crate::acl::device::Device;
use crate::acl::error::Result;

impl Device {
    /// The version of each package that answers. Older releases answer for few.
    pub(crate) fn versions(&self) -> Result<BTreeMap<&'static str, String>> {
        let api = self.bind()?;
        let packages = [
            ("cann", acl_sys::ACL_PKG_NAME_CANN),
            ("runtime", acl_sys::ACL_PKG_NAME_RUNTIME),
            ("operators", acl_sys::ACL_PKG_NAME_OPP),
            ("driver", acl_sys::ACL_PKG_NAME_DRIVER),
        ];
        let mut versions = BTreeMap::new();
        for (name, package) in packages {
            // SAFETY: the struct is arrays of characters, for which zero is a value.
            let mut version: acl_sys::aclCANNPackageVersion = unsafe { std::mem::zeroed() };
            // SAFETY: the pointer is to a local.
            if unsafe { call!(api, aclsysGetCANNVersion(package, &mut version)) }.is_ok() {
                let text = bytemuck::cast_slice::<_, u8>(&version.version).split(|&byte| byte == 0).next();
                versions.insert(name, String::from_utf8_lossy(text.unwrap_or_default()).into_owned());
            }
        }
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the pointers are to locals.
        if unsafe { call!(api, aclrtGetVersion(&mut major, &mut minor, &mut patch)) }.is_ok() {
            versions.insert("acl", format!("{major}.{minor}.{patch}"));
        }
        Ok(versions)
    }

    /// How many devices the provider lets this process see.
    pub(crate) fn visible_devices(&self) -> Result<u32> {
        let (api, mut count) = (self.bind()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtGetDeviceCount(&mut count)) }?;
        Ok(count)
    }

    /// The declared functions, operators and collectives aside, that the provider lacks.
    pub(crate) fn missing_functions(&self) -> Result<Vec<&'static str>> {
        Ok(self
            .bind()?
            .missing()
            .into_iter()
            .filter(|name| !name.starts_with("aclnn") && !name.starts_with("Hccl"))
            .collect())
    }
}
