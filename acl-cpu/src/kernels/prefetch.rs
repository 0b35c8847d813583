//! Fetching memory while other work goes on.
//!
//! A core's own prefetcher follows each page separately, and not far ahead. So an Intel core reaches its bandwidth
//! only when it reads many pages in step. An AMD core has room for so many prefetches that one stream can be enough.

use std::ptr::null;

use super::memory::CACHE_LINE;
use super::simd::Simd;

const PAGE: usize = 4096;
/// How many places are prefetched in step.
const STREAMS: usize = 4;

/// How many bytes ahead of a stream of weights to prefetch, given the distance that suits many streams.
#[inline(always)]
pub(super) fn distance<S: Simd>(s: S, for_many: usize) -> usize {
    if s.prefers_few_streams() { PAGE - 8 * CACHE_LINE } else { for_many }
}

/// Memory that will be packed next. Packing and multiplying prefetch it bit by bit, so that its arrival overlaps them.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    /// A fetch takes a cache line of each stream: the one here, and those `gap` bytes apart.
    at: *const u8,
    gap: usize,
    /// How far `at` then moves, and where it ends.
    step: usize,
    end: *const u8,
    /// Rounds between fetches, and until the next.
    period: usize,
    wait: usize,
}

impl Upcoming {
    pub const NOTHING: Self = Self { at: null(), gap: 0, step: 0, end: null(), period: 0, wait: usize::MAX };

    /// `bytes` contiguous bytes, spread over so many `rounds`.
    pub fn contiguous(at: *const u8, bytes: usize, rounds: usize) -> Self {
        let gap = bytes.div_ceil(STREAMS);
        Self { gap, ..Self::rows(at, [gap.div_ceil(CACHE_LINE), 0, CACHE_LINE], rounds) }
    }

    /// So many `rows` of `bytes` each, which start `step` bytes apart.
    pub fn rows(at: *const u8, [rows, bytes, step]: [usize; 3], rounds: usize) -> Self {
        let (end, period) = (at.wrapping_add(rows * step), (rounds / rows.max(1)).max(1));
        Self { at, gap: bytes / STREAMS, step, end, period, wait: 1 }
    }

    #[inline(always)]
    pub fn fetch_round<S: Simd>(&mut self, s: S) {
        self.wait = self.wait.wrapping_sub(1);
        if self.wait == 0 && self.at < self.end {
            for stream in 0..STREAMS {
                s.prefetch_far(self.at.wrapping_add(stream * self.gap));
            }
            (self.at, self.wait) = (self.at.wrapping_add(self.step), self.period);
        }
    }
}

/// Prefetches for a reader that goes through memory a strip at a time: in order and a strip ahead where few streams are
/// best, and elsewhere a window of pages ahead, which it takes in step.
#[derive(Clone, Copy)]
pub(super) struct Ahead(*const u8);

impl Ahead {
    /// What each [`Self::fetch`] covers.
    pub const BYTES: usize = STREAMS * CACHE_LINE;
    const WINDOW: usize = STREAMS * PAGE;

    #[inline(always)]
    pub fn of<S: Simd>(s: S, strip: &[u8]) -> Self {
        Self(strip.as_ptr().wrapping_add(PAGE + if s.prefers_few_streams() { strip.len() } else { Self::WINDOW }))
    }

    #[inline(always)]
    pub fn fetch<S: Simd>(&mut self, s: S) {
        if s.prefers_few_streams() {
            for line in 0..STREAMS {
                s.prefetch(self.0.wrapping_add(line * CACHE_LINE));
            }
        } else {
            let first = self.0.map_addr(|at| at / Self::WINDOW * Self::WINDOW + at % Self::WINDOW / STREAMS);
            for stream in 0..STREAMS {
                s.prefetch_far(first.wrapping_add(stream * PAGE));
            }
        }
        self.0 = self.0.wrapping_add(Self::BYTES);
    }
}
