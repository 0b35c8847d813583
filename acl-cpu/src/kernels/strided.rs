//! Walking and copying strided views.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use smallvec::SmallVec;

/// One shape seen through `N` sets of strides, with neighbouring axes merged wherever all of them allow.
pub struct Walk<const N: usize> {
    /// The size and strides of each outer axis, innermost first.
    outer: SmallVec<[(usize, [usize; N]); 8]>,
    /// The length of a row: the innermost axis.
    pub width: usize,
    /// The strides along a row.
    pub steps: [usize; N],
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let mut axes = SmallVec::<[(usize, [usize; N]); 8]>::new();
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let steps = strides.map(|strides| strides[axis]);
            match axes.last_mut() {
                Some((inner, inner_steps)) if inner_steps.map(|step| step * *inner) == steps => *inner *= size,
                _ => axes.push((size, steps)),
            }
        }
        let (width, steps) = if axes.is_empty() { (1, [1; N]) } else { axes.remove(0) };
        Self { outer: axes, width, steps }
    }

    pub fn rows(&self) -> usize {
        self.outer.iter().map(|(size, _)| size).product()
    }

    /// Where `row` starts in each view.
    pub fn row_starts(&self, mut row: usize) -> [usize; N] {
        let mut starts = [0; N];
        for (size, steps) in &self.outer {
            starts.iter_mut().zip(steps).for_each(|(start, step)| *start += row % size * step);
            row /= size;
        }
        starts
    }

    /// Where element `index`, counted in row-major order, is in each view.
    pub fn positions(&self, index: usize) -> [usize; N] {
        let starts = self.row_starts(index / self.width);
        std::array::from_fn(|i| starts[i] + index % self.width * self.steps[i])
    }
}

/// Copies elements of `size` bytes from the first view of `walk`, in `src`, to the second, in `out`.
pub fn copy(walk: &Walk<2>, size: usize, src: &[u8], out: &mut [u8]) {
    match size {
        _ if out.is_empty() => {}
        1 => copy_elements::<u8>(walk, src, out),
        2 => copy_elements::<u16>(walk, cast_slice(src), cast_slice_mut(out)),
        4 => copy_elements::<u32>(walk, cast_slice(src), cast_slice_mut(out)),
        _ => copy_elements::<u64>(walk, cast_slice(src), cast_slice_mut(out)),
    }
}

fn copy_elements<T: Pod>(walk: &Walk<2>, src: &[T], out: &mut [T]) {
    let width = walk.width;
    for row in 0..walk.rows() {
        let [from, to] = walk.row_starts(row);
        match walk.steps {
            [1, 1] => out[to..][..width].copy_from_slice(&src[from..][..width]),
            [0, 1] => out[to..][..width].fill(src[from]),
            [src_step, out_step] => (0..width).for_each(|i| out[to + i * out_step] = src[from + i * src_step]),
        }
    }
}
