//! The host memory behind one allocation.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::pages;
use crate::kernels::ThreadPool;

/// What `aclrtMalloc` and `aclrtMallocHost` promise.
const ALIGNMENT: usize = 64;
/// From this size on a block has its own mapping, so that freeing it returns its pages to the system.
const MAPPED_FROM: usize = 256 << 10;
/// From this size on, fresh zero pages are cheaper than writing zeros, and cost nothing until they are touched.
const REMAP_FROM: usize = 4 << 20;
/// How many huge pages each thread commits at a time, ahead of a large upload.
const COMMITTED_PER_THREAD: usize = 4;
/// What one thread copies at a time.
const COPY_PIECE: usize = 128 << 10;
/// Addresses that no process has, for blocks that hold no data. None is handed out twice.
const HOLLOW: Range<usize> = 1 << 58..1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device(usize),
    Pinned,
}

/// Tasks share ownership, so a block that is freed too early is still there when they run.
pub(crate) struct Block {
    pub place: Place,
    /// Exposed addresses.
    pub bytes: Range<usize>,
    /// Has addresses only, which nothing may read or write.
    pub hollow: bool,
    freed: AtomicBool,
}

impl Block {
    /// `None` if the host has no room. A poisoned block reads as NaN in every float type, and -1 in integers.
    pub fn new(place: Place, len: usize, poisoned: bool) -> Option<Self> {
        let layout = Layout::from_size_align(len, ALIGNMENT).ok().filter(|_| len > 0)?;
        let start = if len >= MAPPED_FROM {
            pages::map(len)?
        } else {
            // SAFETY: the size is not zero. Zeroed, because kernels may make slices of memory that nothing wrote.
            Some(unsafe { alloc::alloc_zeroed(layout) }).filter(|start| !start.is_null())?.expose_provenance()
        };
        let block = Self { place, bytes: start..start + len, hollow: false, freed: AtomicBool::new(false) };
        // SAFETY: nothing else knows the block yet, and one this long is a mapping.
        if poisoned && !(len >= pages::LAZY_POISON_FROM && unsafe { pages::poison(start, len) }) {
            // SAFETY: likewise.
            unsafe { block.fill(block.bytes.clone(), pages::POISON) };
        }
        Some(block)
    }

    /// Addresses with no memory behind them, for a dry run.
    pub fn hollow(place: Place, len: usize) -> Option<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(HOLLOW.start);
        let step = len.checked_add(1)?.checked_next_multiple_of(ALIGNMENT)?;
        let advance = |start: usize| start.checked_add(step).filter(|end| HOLLOW.contains(end));
        let start = NEXT.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some(Self { place, bytes: start..start + len, hollow: true, freed: AtomicBool::new(false) })
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_freed(&self) -> bool {
        self.freed.load(Relaxed)
    }

    pub fn mark_freed(&self) {
        self.freed.store(true, Relaxed);
    }

    /// Gives a mapped block's pages back to the system, and keeps its addresses.
    ///
    /// # Safety
    /// No other thread may use the block meanwhile.
    pub unsafe fn discard_contents(&self) {
        if self.len() >= MAPPED_FROM && !self.hollow {
            // SAFETY: a block this long is a mapping, and the caller vouches for the rest.
            unsafe { pages::zero(self.bytes.start, self.len().next_multiple_of(pages::size())) };
        }
    }

    /// Copies `src` to address `start`, on all of the pool's threads.
    ///
    /// Weights arrive in order, a huge page at a time, and the system's clearing of fresh pages takes longer than the
    /// copy. So whenever such an upload enters a new stretch of the block, the threads commit all of that stretch.
    ///
    /// # Safety
    /// The target must be inside the block, which is not hollow, and no other thread may use it meanwhile.
    pub unsafe fn upload(&self, pool: &ThreadPool, start: usize, src: &[u8]) {
        if src.len() >= pages::HUGE_PAGE {
            let stretch = pool.threads() * COMMITTED_PER_THREAD * pages::HUGE_PAGE;
            let [first, end] = [start, start + src.len()]
                .map(|at| (at - self.bytes.start).next_multiple_of(stretch).min(self.len()) / pages::HUGE_PAGE);
            let page = |index: usize| self.bytes.start + (first + index) * pages::HUGE_PAGE;
            pool.run(end - first, |index| pages::commit(page(index), pages::HUGE_PAGE));
        }
        pool.run(src.len().div_ceil(COPY_PIECE), |index| {
            let (at, piece) = (index * COPY_PIECE, &src[index * COPY_PIECE..]);
            let target = ptr::with_exposed_provenance_mut(start + at);
            // SAFETY: the caller's promise, and each piece is copied once.
            unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), target, piece.len().min(COPY_PIECE)) };
        });
    }

    /// # Safety
    /// `bytes` must be inside the block, and no other thread may use them meanwhile.
    pub unsafe fn fill(&self, bytes: Range<usize>, value: u8) {
        if self.hollow {
            return;
        }
        // SAFETY: called with parts of `bytes` only.
        let write = |part: Range<usize>| unsafe {
            ptr::write_bytes(ptr::with_exposed_provenance_mut::<u8>(part.start), value, part.len());
        };
        if value == 0 && bytes.len() >= REMAP_FROM {
            let whole = bytes.start.next_multiple_of(pages::size())..bytes.end - bytes.end % pages::size();
            // SAFETY: a block this long is a mapping, and `whole` is whole pages of it.
            if unsafe { pages::zero(whole.start, whole.len()) } {
                write(bytes.start..whole.start);
                return write(whole.end..bytes.end);
            }
        }
        write(bytes);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.hollow {
            return;
        }
        let (start, len) = (self.bytes.start, self.len());
        // SAFETY: `new` got this memory in the matching way, and its last user is gone.
        unsafe {
            if len >= MAPPED_FROM {
                pages::unmap(start, len);
            } else {
                let layout = Layout::from_size_align_unchecked(len, ALIGNMENT);
                alloc::dealloc(ptr::with_exposed_provenance_mut(start), layout);
            }
        }
    }
}
