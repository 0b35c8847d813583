//! Several projections of one input, whose results must each be contiguous.

use super::Linear;
use crate::Result;
use crate::acl::Tensor;
use crate::layers::Step;
use crate::weights::{Loader, Part, Share};

#[derive(Debug)]
pub(in crate::layers) enum SplitLinear<const N: usize> {
    Fused {
        fused: Linear,
        widths: [usize; N],
    },
    /// They differ in form, or in how their input is quantised or ordered.
    Separate([Linear; N]),
}

impl<const N: usize> SplitLinear<N> {
    pub fn load(loader: &Loader, parts: [Part; N], inputs: Share) -> Result<Self> {
        if !loader.fuses(&parts, inputs)? {
            return each(|index| Linear::load_parts(loader, &parts[index..=index], inputs)).map(Self::Separate);
        }
        Ok(Self::Fused {
            fused: Linear::load_parts(loader, &parts, inputs)?,
            widths: parts.map(|part| part.outputs.len),
        })
    }

    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<[Tensor; N]> {
        match self {
            Self::Separate(parts) => each(|index| parts[index].forward(x)),
            Self::Fused { fused, widths } => {
                let parts = step.kernels().split.run(&fused.forward(x)?, widths)?;
                Ok(parts.try_into().unwrap_or_else(|_| unreachable!("there is a part for each width")))
            }
        }
    }
}

/// `array::try_from_fn`, which is not stable.
fn each<T, const N: usize>(make: impl FnMut(usize) -> Result<T>) -> Result<[T; N]> {
    let made: smallvec::SmallVec<[T; N]> = (0..N).map(make).collect::<Result<_>>()?;
    Ok(made.into_inner().unwrap_or_else(|_| unreachable!("{N} were made")))
}
