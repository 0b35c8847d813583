//! A constant factor.

use crate::Result;
use crate::acl::{DType, Tensor, ops};
use crate::weights::Loader;

/// Multiplies with one call, or with none if the factor is 1. The factor is held in f32, because 16 bits would round it.
#[derive(Debug)]
pub(super) struct Multiplier(Option<Tensor>);

impl Multiplier {
    pub fn load(loader: &Loader, factor: f64) -> Result<Self> {
        let load = || loader.filled(&[1], DType::F32, |fill| fill.floats(&[factor as f32]));
        Ok(Self((factor != 1.0).then(load).transpose()?))
    }

    pub fn apply(&self, x: Tensor) -> Result<Tensor> {
        match &self.0 {
            Some(factor) => Ok(ops::mul(&x, factor)?),
            None => Ok(x),
        }
    }
}
