//! Uploads that spoil one weight.

use std::cell::RefCell;
use std::ffi::c_void;

use acl_sys::{ACL_MEMCPY_HOST_TO_DEVICE, aclError, aclrtMemcpyKind, aclrtStream};

use super::{SOUND, spoiled};
use crate::acl::Device;

thread_local! {
    static CHANGE: RefCell<[Vec<u8>; 2]> = RefCell::default();
}

/// Where one of this thread's uploads holds the `sound` bytes, the device gets the `wrong` ones.
pub(crate) fn wrong_upload(sound: &[u8], wrong: &[u8]) -> Device {
    unsafe extern "C" fn copy(
        target: *mut c_void,
        room: usize,
        source: *const c_void,
        len: usize,
        kind: aclrtMemcpyKind,
        stream: aclrtStream,
    ) -> aclError {
        if kind == ACL_MEMCPY_HOST_TO_DEVICE {
            // SAFETY: an upload's source is a staging buffer of this length, which nothing else uses until it is done.
            let bytes = unsafe { std::slice::from_raw_parts_mut(source.cast_mut().cast::<u8>(), len) };
            CHANGE.with_borrow(|[sound, wrong]| {
                if let Some(start) = (0..len).step_by(64).find(|&start| bytes[start..].starts_with(sound)) {
                    bytes[start..][..wrong.len()].copy_from_slice(wrong);
                }
            });
        }
        // SAFETY: the caller's arguments are passed on.
        unsafe { SOUND.aclrtMemcpyAsync.unwrap()(target, room, source, len, kind, stream) }
    }
    CHANGE.set([sound.into(), wrong.into()]);
    spoiled(|api| api.aclrtMemcpyAsync = Some(copy))
}
