//! Working memory for one thread, and an output that several threads fill.

use std::cell::Cell;
use std::marker::PhantomData;

pub(super) const CACHE_LINE: usize = 64;
const LINE_FLOATS: usize = CACHE_LINE / size_of::<f32>();

thread_local! {
    static SPARE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// A buffer that goes back to its thread when dropped, so that steady work allocates nothing.
pub(super) struct Scratch(Vec<f32>);

impl Scratch {
    pub fn take() -> Self {
        Self(SPARE.take())
    }

    /// Slices of the given lengths, each starting on a cache line. They hold whatever was last written there.
    pub fn split<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let needed = LINE_FLOATS + lengths.iter().map(|len| len.next_multiple_of(LINE_FLOATS)).sum::<usize>();
        if self.0.len() < needed {
            self.0.resize(needed, 0.0);
        }
        let misalignment = self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let mut rest = &mut self.0[misalignment..];
        lengths.map(|len| {
            let (part, after) = std::mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE_FLOATS));
            rest = after;
            &mut part[..len]
        })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SPARE.set(std::mem::take(&mut self.0));
    }
}

/// A mutable slice whose parts are written by different threads.
pub(super) struct SharedOutput<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers promise that each element is in one thread's hands at a time.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The `len` elements from `at`. Panics if they are out of bounds.
    ///
    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, at: usize, len: usize) -> &'a mut [T] {
        assert!(at <= self.len && len <= self.len - at, "the output is too short");
        // SAFETY: in bounds as just checked, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}
