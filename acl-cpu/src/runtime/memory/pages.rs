//! Anonymous mappings, which take no memory until they are touched.

use std::ffi::{c_int, c_void};
use std::ptr;

/// All ones is a NaN in every float type.
pub(super) const POISON: u8 = 0xff;
/// From this size on, [`poison`] beats writing every byte.
pub(super) const LAZY_POISON_FROM: usize = 16 << 20;

pub(super) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_NORESERVE;

pub(super) fn size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// Maps `len` zero bytes, on a huge-page boundary if they fill one.
pub(super) fn map(len: usize) -> Option<usize> {
    let alignment = if len >= HUGE_PAGE { HUGE_PAGE.max(size()) } else { size() };
    let len = len.checked_next_multiple_of(size())?;
    let padded = len.checked_add(alignment - size())?;
    // SAFETY: a new mapping at an address of the kernel's choice.
    let base = unsafe { libc::mmap(ptr::null_mut(), padded, READ_WRITE, PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
    if base == libc::MAP_FAILED {
        return None;
    }
    let base = base.expose_provenance();
    let start = base.next_multiple_of(alignment);
    // SAFETY: the padding at either end is whole pages that nothing uses.
    unsafe {
        unmap(base, start - base);
        unmap(start + len, base + padded - (start + len));
    }
    prefer_huge_pages(start, len);
    Some(start)
}

/// # Safety
/// The pages must come from [`map`], and never be used again.
pub(super) unsafe fn unmap(start: usize, len: usize) {
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(pointer(start), len) };
    }
}

/// Replaces pages with untouched zero pages, and says whether that worked.
///
/// # Safety
/// They must be whole pages from [`map`] that no other thread is using.
pub(super) unsafe fn zero(start: usize, len: usize) -> bool {
    let flags = PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller owns the pages that this replaces.
    let replaced = unsafe { libc::mmap(pointer(start), len, READ_WRITE, flags, -1, 0) } != libc::MAP_FAILED;
    prefer_huge_pages(start, len);
    replaced
}

/// Streaming through weights is bound by TLB misses without them.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(start: usize, len: usize) {
    // SAFETY: this advice changes no contents. A kernel without huge pages refuses it, harmlessly.
    unsafe { libc::madvise(pointer(start), len, libc::MADV_HUGEPAGE) };
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_start: usize, _len: usize) {}

/// Commits pages before they are written, and changes no contents. Where the system cannot, the writes will.
#[cfg(target_os = "linux")]
pub(super) fn commit(start: usize, len: usize) {
    // SAFETY: this advice changes no contents. A kernel before 5.14 refuses it, harmlessly.
    unsafe { libc::madvise(pointer(start), len, libc::MADV_POPULATE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
pub(super) fn commit(_start: usize, _len: usize) {}

/// Makes a mapping read as [`POISON`] without committing it, by tiling it with copy-on-write views of one small file.
/// Says whether that worked.
///
/// # Safety
/// As for [`zero`], but `len` need not be whole pages.
#[cfg(target_os = "linux")]
pub(super) unsafe fn poison(start: usize, len: usize) -> bool {
    use std::fs::File;
    use std::io::{self, Read};
    use std::os::fd::{AsRawFd, FromRawFd};
    use std::sync::OnceLock;

    const TILE: usize = 32 << 20;
    static TILE_FILE: OnceLock<Option<File>> = OnceLock::new();
    let create = || {
        // SAFETY: the name is a C string. The raw call, because glibc has had a wrapper only since 2.27.
        let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"acl-cpu-poison".as_ptr(), libc::MFD_CLOEXEC) };
        // SAFETY: a new descriptor, which nothing else owns.
        let mut file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd as c_int) })?;
        io::copy(&mut io::repeat(POISON).take(TILE as u64), &mut file).ok()?;
        Some(file)
    };
    let Some(file) = TILE_FILE.get_or_init(create) else { return false };
    (0..len).step_by(TILE).all(|offset| {
        let (at, len) = (pointer(start + offset), TILE.min(len - offset));
        // SAFETY: the caller owns the pages that this replaces.
        unsafe { libc::mmap(at, len, READ_WRITE, PRIVATE | libc::MAP_FIXED, file.as_raw_fd(), 0) != libc::MAP_FAILED }
    })
}

#[cfg(not(target_os = "linux"))]
pub(super) unsafe fn poison(_start: usize, _len: usize) -> bool {
    false
}
