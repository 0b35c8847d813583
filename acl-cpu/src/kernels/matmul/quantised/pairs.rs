//! Weights that round to `bf16` are decoded two to a lane, where the processor multiplies such pairs at once.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{QuantisedWeights, panels};
use crate::kernels::element::{Element, Encoding};
use crate::kernels::matmul::weights::WeightSource;
use crate::kernels::pool::ThreadPool;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{Simd, vectorized};

/// The bits of 2^-56 as a `bf16`. With no smaller scale or offset but zero, every weight is zero or normal.
const LEAST_FACTOR: u16 = (127 - 56) << 7;

pub(super) struct Pairs<'a, T>(&'a QuantisedWeights<'a, T>);

impl<'a, T: Element> Pairs<'a, T> {
    /// The product of pairs takes a subnormal weight for zero, so it is only for matrices that can have none.
    pub fn new<S: Simd>(s: S, pool: &ThreadPool, w: &'a QuantisedWeights<T>, group_rows: &[usize]) -> Option<Self> {
        let applies = T::ENCODING == Encoding::Bf16 && s.has_pair_product() && w.k.is_multiple_of(2);
        let takes_panels = |group: usize| group_rows[group] > 0 && !w.streams(group_rows[group]);
        if !applies || !w.has_one_scale_per(1) || !(0..group_rows.len()).any(takes_panels) {
            return None;
        }
        let (len, has_tiny) = (w.n * w.spans(), AtomicBool::new(false));
        pool.run(group_rows.len(), |group| {
            for factors in [Some(w.scales), w.offsets].into_iter().flatten().filter(|_| takes_panels(group)) {
                // Zero wraps around to the greatest value.
                let mut least = u16::MAX;
                vectorized!(s, {
                    for bits in bytemuck::cast_slice::<T, u16>(&factors[group * len..][..len]) {
                        least = least.min((bits & 0x7fff).wrapping_sub(1));
                    }
                });
                if least < LEAST_FACTOR - 1 {
                    has_tiny.store(true, Relaxed);
                }
            }
        });
        (!has_tiny.into_inner()).then_some(Self(w))
    }
}

impl<T: Element> WeightSource for Pairs<'_, T> {
    fn shape(&self) -> [usize; 2] {
        [self.0.n, self.0.k / 2]
    }

    fn bias(&self, group: usize) -> Option<&[f32]> {
        self.0.bias(group)
    }

    fn bytes_of(&self, group: usize, columns: Range<usize>) -> Option<(*const u8, usize)> {
        self.0.bytes_of(group, columns)
    }

    fn pack<S: Simd>(
        &self,
        s: S,
        group: usize,
        columns: Range<usize>,
        depth: Range<usize>,
        panel: &mut [f32],
        upcoming: &mut Upcoming,
    ) {
        let pack = panels::packer::<S, T, true>(self.0.bits);
        pack(s, self.0, group, columns, 2 * depth.start..2 * depth.end, panel, upcoming);
    }
}
