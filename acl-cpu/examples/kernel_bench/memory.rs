//! Buffers far larger than the processor's caches.

use std::cell::Cell;

use half::bf16;

const HUGE_PAGE: usize = 2 << 20;

pub struct Memory {
    pub values: &'static [bf16],
    cursor: Cell<usize>,
}

impl Memory {
    /// `value` is given noise between -1 and 1. The values lie in huge pages, as a device's do.
    pub fn new(len: usize, value: fn(f32) -> f32) -> Self {
        let noise: Vec<_> = (0..65521).map(|i| bf16::from_f32(value((i as f32).sin()))).collect();
        let bytes = vec![0u8; 2 * len + HUGE_PAGE].leak();
        let start = bytes.as_ptr().align_offset(HUGE_PAGE);
        let bytes = &mut bytes[start..][..2 * len];
        #[cfg(target_os = "linux")]
        // SAFETY: the pages are ours, and this advice changes no contents.
        unsafe {
            libc::madvise(bytes.as_mut_ptr().cast(), bytes.len(), libc::MADV_HUGEPAGE)
        };
        let values: &mut [bf16] = bytemuck::cast_slice_mut(bytes);
        values.chunks_mut(noise.len()).for_each(|chunk| chunk.copy_from_slice(&noise[..chunk.len()]));
        Self { values, cursor: Cell::new(0) }
    }

    /// Values that have not been read for a long time, starting on a cache line.
    pub fn cold(&self, len: usize) -> &'static [bf16] {
        let start = if self.cursor.get() + len > self.values.len() { 0 } else { self.cursor.get() };
        self.cursor.set((start + len).next_multiple_of(32));
        &self.values[start..][..len]
    }
}
