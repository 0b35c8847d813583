//! What a device's provider tells about itself, for reports.

use std::collections::BTreeMap;
use std::ffi::c_char;

use acl_sys::{Api, aclCANNPackageName, aclCANNPackageVersion};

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
            if let Some(version) = package_version(api, package) {
                versions.insert(name, text(&version.version));
            }
        }
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the pointers are to locals.
        if unsafe { call!(api, aclrtGetVersion(&mut major, &mut minor, &mut patch)) }.is_ok() {
            versions.insert("acl", format!("{major}.{minor}.{patch}"));
        }
        Ok(versions)
    }

    /// The first number of CANN's version, if it tells.
    pub(crate) fn major_release(&self) -> Result<Option<u32>> {
        let version = package_version(self.bind()?, acl_sys::ACL_PKG_NAME_RUNTIME);
        Ok(version.and_then(|version| text(&version.majorVersion).parse().ok()))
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

fn package_version(api: &Api, package: aclCANNPackageName) -> Option<aclCANNPackageVersion> {
    // SAFETY: the struct is arrays of characters, for which zero is a value.
    let mut version = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a local.
    unsafe { call!(api, aclsysGetCANNVersion(package, &mut version)) }.ok().map(|()| version)
}

fn text(field: &[c_char]) -> String {
    let text = bytemuck::cast_slice::<_, u8>(field).split(|&byte| byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}
