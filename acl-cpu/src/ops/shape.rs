//! Sizes and strides, without allocation.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::error::{Result, require};

/// No operator takes more axes.
pub(super) const MAX_RANK: usize = 8;

/// One number per axis.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Shape {
    rank: usize,
    /// Zero past `rank`.
    axes: [usize; MAX_RANK],
}

impl Shape {
    pub fn of(axes: &[usize]) -> Self {
        axes.iter().copied().collect()
    }

    /// How many elements a tensor of this shape has.
    pub fn count(&self) -> usize {
        self.iter().product()
    }

    /// The strides of a contiguous tensor of this shape.
    pub fn dense_strides(&self) -> Self {
        let (mut strides, mut stride) = (*self, 1);
        for axis in strides.iter_mut().rev() {
            stride *= std::mem::replace(axis, stride).max(1);
        }
        strides
    }

    /// The strides that show a contiguous tensor of this shape in the broadcast shape `to`.
    pub fn broadcast_strides(&self, to: &Shape) -> Self {
        self.spread(&self.dense_strides(), to)
    }

    /// `strides`, of a tensor of this shape, with zeros along the axes that broadcasting to `to` adds or stretches.
    pub fn spread(&self, strides: &Shape, to: &Shape) -> Self {
        let own = self.iter().zip(strides.iter()).map(|(&size, &stride)| if size == 1 { 0 } else { stride });
        std::iter::repeat_n(0, to.len() - self.len()).chain(own).collect()
    }

    /// The shape that both broadcast to.
    pub fn broadcast(&self, other: &Shape) -> Result<Self> {
        let (mut long, short) = if self.len() >= other.len() { (*self, other) } else { (*other, self) };
        for (size, &small) in long.iter_mut().rev().zip(short.iter().rev()) {
            require!(*size == small || *size == 1 || small == 1, "shapes {self:?} and {other:?} do not broadcast");
            *size = if *size == 1 { small } else { *size };
        }
        Ok(long)
    }

    /// This shape with `axis` of another size.
    pub fn with(mut self, axis: usize, size: usize) -> Self {
        self[axis] = size;
        self
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        let mut shape = Self::default();
        for size in axes {
            shape.axes[shape.rank] = size;
            shape.rank += 1;
        }
        shape
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.axes[..self.rank]
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.axes[..self.rank]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
