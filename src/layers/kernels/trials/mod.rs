//! A small call of each kernel with a model's shapes, and how far its result is from the known answer.

mod attention;
mod moe;

use std::cell::OnceCell;

use super::{Kernel, RoutingKernel};
use crate::acl::ops::{CausalMask, RowForm};
use crate::acl::{DType, Error, Result, Stream, Tensor};
use crate::checkpoint::Config;
use crate::difference::{Difference, scattered, worst};
use crate::weights::Shares;

const TOKENS: usize = 5;

pub(super) struct Trials<'a> {
    pub stream: Stream,
    pub config: &'a Config,
    pub shares: Shares,
    pub dtype: DType,
    /// If not, the calls are made on anything, and every error is 0.
    pub compares: bool,
    pub mask: OnceCell<CausalMask>,
}

/// An input, on the device and on the host.
struct Input {
    tensor: Tensor,
    values: Vec<f32>,
}

impl Input {
    /// Run `index` of those of `width` values.
    fn row(&self, index: usize, width: usize) -> &[f32] {
        &self.values[index * width..][..width]
    }
}

impl Trials<'_> {
    /// The result's relative L2 error.
    pub fn run(&self, kernel: Kernel) -> Result<f64> {
        let unused = || Error::Invalid(format!("the model has no use for {kernel}"));
        let linear = || self.config.linear.ok_or_else(unused);
        match (kernel, self.config.latent, &self.config.moe) {
            (Kernel::Rope(kernel), ..) => self.rope(kernel),
            (Kernel::Split(kernel), ..) => self.split(kernel),
            (Kernel::CacheWrite(kernel), ..) => self.cache_write(kernel),
            (Kernel::Attention(kernel), ..) => self.attention(kernel),
            (Kernel::Decode(kernel), ..) => self.decode(kernel),
            (Kernel::Latent(kernel), Some(latent), _) => self.latent(kernel, latent),
            (Kernel::Recurrent(kernel), ..) => self.recurrent(kernel, linear()?),
            (Kernel::Chunked, ..) => self.chunked(linear()?),
            (Kernel::Gating(kernel), _, Some(moe)) => self.gating(kernel, moe),
            (Kernel::Routing(kernel), _, Some(moe)) => self.routing(kernel, RowForm::Float, moe),
            (Kernel::Int8Routing, _, Some(moe)) => self.routing(RoutingKernel::V3, RowForm::Int8, moe),
            (Kernel::GroupedMatmul(version), ..) => self.grouped_matmul(version),
            _ => Err(unused()),
        }
    }

    fn mask(&self) -> Result<&CausalMask> {
        match self.mask.get() {
            Some(mask) => Ok(mask),
            None => CausalMask::new(&self.stream).map(|mask| self.mask.get_or_init(|| mask)),
        }
    }

    fn upload(&self, values: Vec<f32>, shape: &[usize], dtype: DType) -> Result<Input> {
        Ok(Input { tensor: Tensor::from_f32(&self.stream, &values, shape, dtype)?, values })
    }

    /// Values within 1 of 0. Inputs of one shape differ by their `seed`.
    fn input(&self, shape: &[usize], seed: usize) -> Result<Input> {
        if !self.compares {
            return Ok(Input { tensor: Tensor::empty(&self.stream, shape, self.dtype)?, values: Vec::new() });
        }
        let mut values = scattered(shape.iter().product::<usize>() + seed, -15.0 / 16.0, 0.125);
        values.truncate(values.len() - seed);
        self.upload(values, shape, self.dtype)
    }

    /// Zeros, but for the runs of values that `parts` puts at their offsets.
    fn sparse<'v>(&self, shape: &[usize], parts: impl Iterator<Item = (usize, &'v [f32])>) -> Result<Tensor> {
        if !self.compares {
            return Tensor::empty(&self.stream, shape, self.dtype);
        }
        let mut bytes = vec![0; shape.iter().product::<usize>() * self.dtype.size()];
        for (offset, values) in parts {
            let values = self.dtype.encode(values);
            bytes[offset * self.dtype.size()..][..values.len()].copy_from_slice(&values);
        }
        Tensor::from_bytes(&self.stream, &bytes, shape, self.dtype)
    }

    /// The largest error of the results that `results` gives beside their answers.
    pub fn error<const N: usize>(&self, results: impl FnOnce() -> Result<[(Vec<f32>, Vec<f32>); N]>) -> Result<f64> {
        if !self.compares {
            return Ok(0.0);
        }
        let errors = results()?.map(|(got, expected)| Difference::between(&got, &expected).relative_l2());
        Ok(errors[worst(errors)])
    }
}
