//! Whether views share memory. Where it cannot tell cheaply, the answer is that they may.

use super::operand::Operand;

/// Whether the address ranges of two views intersect.
pub(super) fn ranges_meet(a: &Operand, b: &Operand) -> bool {
    let (a, b) = (a.bytes(), b.bytes());
    a.start.max(b.start) < a.end.min(b.end)
}

/// Whether two views take turns in memory without sharing a byte, as column slices of one matrix do.
pub(super) fn interleave(a: &Operand, b: &Operand) -> bool {
    axes(a).chain(axes(b)).any(|(_, period)| {
        // Modulo the period, each view stays within one window.
        let window = |view: &Operand| {
            let within = axes(view).filter(|(_, stride)| stride % period != 0);
            within.map(|(size, stride)| (size - 1) * stride).sum::<usize>() + view.dtype.size()
        };
        let distance = (b.address % period + period - a.address % period) % period;
        window(a) <= distance && distance + window(b) <= period
    })
}

/// Whether two positions of `view` may be the same element.
pub(super) fn repeats_elements(view: &Operand) -> bool {
    let mut axes: Vec<_> = view.shape.iter().zip(view.strides.iter()).filter(|(size, _)| **size > 1).collect();
    axes.sort_unstable_by_key(|(_, stride)| **stride);
    let mut span = 1;
    axes.into_iter().any(|(size, &stride)| {
        let repeats = stride < span;
        span += (size - 1) * stride;
        repeats
    })
}

/// The size and the stride in bytes of each axis that moves through memory.
fn axes(view: &Operand) -> impl Iterator<Item = (usize, usize)> {
    let axes = view.shape.iter().zip(view.strides.iter()).filter(|(size, stride)| **size > 1 && **stride > 0);
    axes.map(|(&size, stride)| (size, stride * view.dtype.size()))
}
