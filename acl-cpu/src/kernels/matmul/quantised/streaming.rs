//! The product of a few rows with packed `[N, K]` weights, which go from memory to a register once.
//!
//! A *block* is one vector of words. All that depends on `x` alone is done beforehand: it is put in the order of the
//! fields and multiplied by their units, and their excess is summed. That leaves a mask, a conversion and a multiply-add
//! for each vector of weights. Scales apply to a block's sums, and offsets to the sums of `x` over each span.

use std::ops::Range;

use super::QuantisedWeights;
use super::fields::Fields;
use crate::kernels::element::{Element, convert};
use crate::kernels::matmul::streaming::MAX_ROWS;
use crate::kernels::matmul::weights::WeightSource;
use crate::kernels::matmul::{Part, WeightLayout};
use crate::kernels::memory::{CACHE_LINE, Scratch};
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};

/// The most columns that are read at once, each from its own stretch of memory.
const MAX_STREAMS: usize = 4;
/// The lanes that share a scale.
const QUAD: usize = 4;
/// How far ahead of each stream to prefetch, in bytes.
const PREFETCH_DISTANCE: usize = 512;

type Sums = [[f32; MAX_ROWS]; MAX_STREAMS];

pub(super) fn serves<T: Element>(w: &QuantisedWeights<T>, rows: usize) -> bool {
    rows <= MAX_ROWS && w.has_one_scale_per(QUAD)
}

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
pub(super) fn multiply<S: Simd, T: Element, const BITS: usize>(
    s: S,
    mut part: Part<T, QuantisedWeights<T>>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let (Part { weights: w, group, .. }, rows) = (&part, part.rows.len());
    let (w, group, fields) = (*w, *group, Fields::<BITS>::COUNT);
    let (blocks, spans) = (w.k.div_ceil(fields * S::LANES), w.spans());
    let [x, x_sums, places, staged, widened] = scratch.split([
        blocks * rows * (fields + 1) * S::LANES,
        rows * spans,
        blocks * S::LANES / QUAD,
        spans * MAX_STREAMS * S::LANES,
        blocks * fields * S::LANES,
    ]);
    let places: &mut [u32] = bytemuck::cast_slice_mut(places);
    let mut scales = Scales::new(w, group, staged);
    if let Some(fresh_rows) = fresh_rows {
        arrange::<S, T, BITS>(s, fresh_rows, w, widened, x, x_sums);
        for (quad, place) in places.iter_mut().enumerate() {
            *place = scales.place::<S>((quad * QUAD * fields / w.span).min(spans - 1)) as u32;
        }
    }
    let (streams, dot_products): (_, DotProducts<S>) = match rows {
        1 => (4, dot_products::<S, BITS, 1, 4>),
        2 => (3, dot_products::<S, BITS, 2, 3>),
        3 => (2, dot_products::<S, BITS, 3, 2>),
        4 => (2, dot_products::<S, BITS, 4, 2>),
        _ => (2, dot_products::<S, BITS, MAX_ROWS, 2>),
    };

    // Streams that run out repeat the last column.
    let (Range { start, end }, bias) = (part.columns.clone(), w.bias(group));
    let stretch = (end - start).div_ceil(streams);
    vectorized!(s, {
        let (mut columns, mut sums) = ([&[][..]; MAX_STREAMS], Sums::default());
        for step in 0..stretch {
            let column_of = |stream: usize| (end - 1).min(start + stream * stretch + step);
            for (stream, data) in columns[..streams].iter_mut().enumerate() {
                *data = w.data_from(group, column_of(stream));
                scales.stage(s, stream, step, column_of(stream), x_sums);
            }
            let (staged, lane) = scales.at::<S>(step);
            // SAFETY: `x` and `places` were made for these rows and this many blocks, and `staged` for those places.
            unsafe { dot_products(s, x, &columns, places, staged, &mut sums) };
            for stream in (0..streams).filter(|stream| start + stream * stretch + step < end) {
                let column = column_of(stream);
                let bias = bias.map_or(0.0, |bias| bias[column]);
                for (row, sum) in sums[stream][..rows].iter().enumerate() {
                    part.output(row, column..column + 1)[0] =
                        T::from_f32(sum + scales.shifts[stream][row][lane] + bias);
                }
            }
        }
    });
}

/// Fills `x` as `[block, row, vector]`, where the vectors are the one that cancels the excess and then one per field,
/// and `x_sums` as `[row, span]`.
fn arrange<S: Simd, T: Element, const BITS: usize>(
    s: S,
    rows: &[T],
    w: &QuantisedWeights<T>,
    widened: &mut [f32],
    x: &mut [f32],
    x_sums: &mut [f32],
) {
    vectorized!(s, {
        let (fields, count) = (Fields::<BITS>::COUNT, rows.len() / w.k);
        widened[w.k..].fill(0.0);
        for (row, (values, x_sums)) in rows.chunks_exact(w.k).zip(x_sums.chunks_exact_mut(w.spans())).enumerate() {
            convert(s, values, &mut widened[..w.k]);
            for (block, src) in widened.chunks_exact(fields * S::LANES).enumerate() {
                let dst = &mut x[(block * count + row) * (fields + 1) * S::LANES..][..(fields + 1) * S::LANES];
                let mut excess = s.splat(0.0);
                for field in 0..fields {
                    let mut lanes = [0.0; MAX_LANES];
                    for lane in 0..S::LANES {
                        lanes[lane] = src[lane * fields + field];
                    }
                    let values = s.read(&lanes);
                    excess = s.mul_add(values, s.splat(-Fields::<BITS>::excess(field)), excess);
                    s.write(&mut dst[(field + 1) * S::LANES..], s.mul(values, s.splat(Fields::<BITS>::unit(field))));
                }
                s.write(dst, excess);
            }
            for (sum, span) in x_sums.iter_mut().zip(widened.chunks(w.span)) {
                let mut sums = s.splat(0.0);
                for values in span.chunks(S::LANES) {
                    sums = s.add(sums, s.read(values));
                }
                *sum = s.sum_lanes(sums);
            }
        }
    });
}

/// The scales of the streams' current columns in `f32`, and what their offsets add to each row.
///
/// Scales are widened a vector at a time along whichever axis they are stored. A stream's scale for a span is at
/// `place(span) + stream * LANES`.
struct Scales<'a, T> {
    w: &'a QuantisedWeights<'a, T>,
    group: usize,
    spans: usize,
    /// Whether a vector holds neighbouring columns, and not neighbouring spans.
    across_columns: bool,
    staged: &'a mut [f32],
    /// `[stream, row, lane]`
    shifts: [[[f32; MAX_LANES]; MAX_ROWS]; MAX_STREAMS],
}

impl<'a, T: Element> Scales<'a, T> {
    fn new(w: &'a QuantisedWeights<'a, T>, group: usize, staged: &'a mut [f32]) -> Self {
        let spans = w.spans();
        let across_columns = w.scale_layout == WeightLayout::Kn || spans == 1;
        Self { w, group, spans, across_columns, staged, shifts: Default::default() }
    }

    #[inline(always)]
    fn place<S: Simd>(&self, span: usize) -> usize {
        let (vector, lane) = if self.across_columns { (span, 0) } else { (span / S::LANES, span % S::LANES) };
        vector * MAX_STREAMS * S::LANES + lane
    }

    /// The scales of the streams' `step`th columns, and their lane in the shifts.
    #[inline(always)]
    fn at<S: Simd>(&self, step: usize) -> (&[f32], usize) {
        let lane = if self.across_columns { step % S::LANES } else { 0 };
        (&self.staged[lane..], lane)
    }

    /// Readies `column`, the `step`th of `stream`.
    #[inline(always)]
    fn stage<S: Simd>(&mut self, s: S, stream: usize, step: usize, column: usize, x_sums: &[f32]) {
        let Self { w, spans, .. } = *self;
        let first = w.scale_layout.index([w.n, spans], self.group, column, 0);
        let (scales, offsets) = (&w.scales[first..], w.offsets.map(|offsets| &offsets[first..]));
        let prefetch = |at: usize| {
            s.prefetch(scales.as_ptr().wrapping_add(at).cast());
            if let Some(offsets) = offsets {
                s.prefetch(offsets.as_ptr().wrapping_add(at).cast());
            }
        };
        let (staged, shifts) = (&mut self.staged[stream * S::LANES..], &mut self.shifts[stream]);
        let line = CACHE_LINE / size_of::<T>();

        if !self.across_columns {
            for at in (0..spans).step_by(line) {
                prefetch(2 * spans + at);
            }
            for at in (0..spans).step_by(S::LANES) {
                s.write(&mut staged[at * MAX_STREAMS..], s.read(&scales[at..]));
            }
            let Some(offsets) = offsets else { return };
            for (shift, x_sums) in shifts.iter_mut().zip(x_sums.chunks_exact(spans)) {
                let mut sums = s.splat(0.0);
                for at in (0..spans).step_by(S::LANES) {
                    let shifts = s.mul(s.read(&scales[at..spans]), s.read(&offsets[at..spans]));
                    sums = s.mul_add(shifts, s.read(&x_sums[at..]), sums);
                }
                shift[0] = s.sum_lanes(sums);
            }
            return;
        }

        // Each span has its own line, which lasts for many columns. They take turns, so that the fetches are spread.
        for span in (step % line..spans).step_by(line) {
            prefetch(span * w.n + 2 * line);
        }
        if !step.is_multiple_of(S::LANES) {
            return;
        }
        for (row, (shift, x_sums)) in shifts.iter_mut().zip(x_sums.chunks_exact(spans)).enumerate() {
            let mut sums = s.splat(0.0);
            for (span, &x_sum) in x_sums.iter().enumerate() {
                let scales = s.read(&scales[span * w.n..]);
                if row == 0 {
                    s.write(&mut staged[span * MAX_STREAMS * S::LANES..], scales);
                }
                if let Some(offsets) = offsets {
                    sums = s.mul_add(s.mul(scales, s.read(&offsets[span * w.n..])), s.splat(x_sum), sums);
                }
            }
            s.write(shift, sums);
        }
    }
}

type DotProducts<S> = unsafe fn(S, &[f32], &[&[u8]; MAX_STREAMS], &[u32], &[f32], &mut Sums);

/// A last block that is short reads on into the next column, against zeros of `x`.
///
/// # Safety
/// `x` must be arranged for `ROWS` rows and as many blocks as `places` has, every column must reach into the last
/// block, and `scales` must hold each stream's value at each place.
unsafe fn dot_products<S: Simd, const BITS: usize, const ROWS: usize, const STREAMS: usize>(
    s: S,
    x: &[f32],
    columns: &[&[u8]; MAX_STREAMS],
    places: &[u32],
    scales: &[f32],
    out: &mut Sums,
) {
    // SAFETY: the caller's promise, and only whole blocks are loaded unchecked.
    vectorized!(s, unsafe {
        let (quads, block_bytes, x_step) =
            (S::LANES / QUAD, 4 * S::LANES, ROWS * (Fields::<BITS>::COUNT + 1) * S::LANES);
        let (blocks, scales) = (places.len() / quads, scales.as_ptr());
        let (mut x, mut places) = (x.as_ptr(), places.as_ptr());
        let (mut starts, mut whole) = ([std::ptr::null(); STREAMS], blocks);
        for stream in 0..STREAMS {
            (starts[stream], whole) = (columns[stream].as_ptr(), whole.min(columns[stream].len() / block_bytes));
        }
        let (mut sums, mut words) = ([[s.splat(0.0); ROWS]; STREAMS], [s.splat(0.0); STREAMS]);
        for block in 0..whole {
            for stream in 0..STREAMS {
                let at = starts[stream].add(block * block_bytes);
                s.prefetch(at.wrapping_add(PREFETCH_DISTANCE));
                words[stream] = s.load_bits(at);
            }
            add_block::<S, BITS, ROWS, STREAMS>(s, &mut sums, words, x, places, scales);
            (x, places) = (x.add(x_step), places.add(quads));
        }
        if whole < blocks {
            for stream in 0..STREAMS {
                words[stream] = s.read_bits(&columns[stream][whole * block_bytes..]);
            }
            add_block::<S, BITS, ROWS, STREAMS>(s, &mut sums, words, x, places, scales);
        }
        for stream in 0..STREAMS {
            for row in 0..ROWS {
                out[stream][row] = s.sum_lanes(sums[stream][row]);
            }
        }
    });
}

/// # Safety
/// `x` and `places` must point to a block's, and `scales` must hold each stream's value at those places.
#[inline(always)]
unsafe fn add_block<S: Simd, const BITS: usize, const ROWS: usize, const STREAMS: usize>(
    s: S,
    sums: &mut [[S::Vector; ROWS]; STREAMS],
    mut words: [S::Vector; STREAMS],
    x: *const f32,
    places: *const u32,
    scales: *const f32,
) {
    let fields = Fields::<BITS>::COUNT;
    let mut unscaled = *sums;
    // SAFETY: the caller's promise.
    unsafe {
        for stream in 0..STREAMS {
            words[stream] = Fields::<BITS>::unsigned(s, words[stream]);
            for (row, sum) in unscaled[stream].iter_mut().enumerate() {
                *sum = s.load(x.add(row * (fields + 1) * S::LANES));
            }
        }
        for field in 0..fields {
            for stream in 0..STREAMS {
                let weights = Fields::<BITS>::value(s, words[stream], field);
                for (row, sum) in unscaled[stream].iter_mut().enumerate() {
                    *sum = s.mul_add(weights, s.load(x.add((row * (fields + 1) + field + 1) * S::LANES)), *sum);
                }
            }
        }
        for stream in 0..STREAMS {
            let mut quads = [0.0; MAX_LANES / QUAD];
            for (quad, scale) in quads[..S::LANES / QUAD].iter_mut().enumerate() {
                *scale = *scales.add(*places.add(quad) as usize + stream * S::LANES);
            }
            let scale = s.splat_quads(quads);
            for row in 0..ROWS {
                sums[stream][row] = s.mul_add(unscaled[stream][row], scale, sums[stream][row]);
            }
        }
    }
}
