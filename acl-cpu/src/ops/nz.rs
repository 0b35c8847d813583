//! Weights in FRACTAL_NZ, the tiled layout of the cube cores.
//!
//! A matrix `[k, n]` is stored as `[n / c, k / 16, 16, c]`, where `c` elements fill 32 bytes. Our kernels want
//! `[n, k]`, so each call untiles the matrices that it meets. That is slow, and gives the very bits of an ND product.

use std::borrow::Cow;

use acl_sys::{self as sys, Operator};
use bytemuck::Pod;

use super::Tensor;
use super::prelude::*;
use crate::kernels::WeightLayout;

const TILE_ROWS: usize = 16;
const TILE_ROW_BYTES: usize = 32;

/// Whether `operator` is an entry point for tiled weights.
pub(super) fn is_taken_by(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, MatmulWeightNz | QuantMatmulWeightNz | GroupedMatmulWeightNz | GroupedMatmulSwigluQuantWeightNZ)
}

impl Call<'_> {
    /// The right operand of a product: tiled for the entry points that take it so, and else as any other tensor.
    ///
    /// Some of those entry points read whatever they are given as tiles, so we refuse any other description.
    pub fn weight(&mut self, name: &str) -> Result<Operand> {
        if !self.takes_nz {
            return self.tensor(name);
        }
        let (name, tensor) = self.descriptor(name)?;
        if tensor.format != sys::ACL_FORMAT_FRACTAL_NZ {
            refuse!(Invalid, "{name} has aclFormat {}, but must have ACL_FORMAT_FRACTAL_NZ", tensor.format);
        }
        let view = Operand::new(name, &Tensor { format: sys::ACL_FORMAT_ND, ..tensor.clone() })?.not_empty()?;
        let (groups, k, n) = match *view.shape {
            [k, n] => (None, k, n),
            [groups, k, n] => (Some(groups), k, n),
            _ => refuse!(NotImplemented, "{name} in FRACTAL_NZ with a view of {} axes", view.rank()),
        };
        let width = TILE_ROW_BYTES / view.dtype.size();
        if k % TILE_ROWS != 0 || n % width != 0 {
            require!(
                groups.is_none(),
                "{name} has shape {:?}, but in FRACTAL_NZ k must be a multiple of {TILE_ROWS} and n of {width}",
                view.shape
            );
            refuse!(NotImplemented, "{name} in FRACTAL_NZ with padded tiles");
        }
        if !view.is_contiguous() || tensor.offset != 0 {
            refuse!(NotImplemented, "{name} in FRACTAL_NZ as a transposed view or a slice");
        }
        let tiles = Vec::from_iter(groups.into_iter().chain([n / width, k / TILE_ROWS, TILE_ROWS, width]));
        require!(
            tensor.storage_dims.iter().copied().eq(tiles.iter().map(|&size| size as i64)),
            "{name} has shape {:?} and the storage shape {:?}, which in FRACTAL_NZ must be {tiles:?}",
            view.shape,
            tensor.storage_dims
        );
        Ok(Operand { is_nz: true, ..view })
    }
}

impl Run<'_> {
    /// The matrices of a [weight](Call::weight) that is bound in `layout`, and the layout in which they come. Only those
    /// that meet any of `rows` are sure to hold their values.
    pub fn matrices<T: Pod + Send + Sync>(
        &self,
        weight: Input,
        layout: WeightLayout,
        rows: &[usize],
    ) -> (Cow<'_, [T]>, WeightLayout) {
        let (view, stored) = (self.view(weight), self.read::<T>(weight));
        if !view.is_nz {
            return (stored.into(), layout);
        }
        let (k, n) = (view.shape[view.rank() - 2], view.shape[view.rank() - 1]);
        let (width, mut untiled) = (TILE_ROW_BYTES / size_of::<T>(), vec![T::zeroed(); stored.len()]);
        self.pool.for_each_row(&mut untiled, width * k, |strip, columns| {
            if rows.get(strip * width / n).is_some_and(|&rows| rows > 0) {
                for (at, tile_row) in stored[strip * width * k..][..width * k].chunks_exact(width).enumerate() {
                    tile_row.iter().enumerate().for_each(|(column, &value)| columns[column * k + at] = value);
                }
            }
        });
        (untiled.into(), WeightLayout::Nk)
    }
}
