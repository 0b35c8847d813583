//! Several projections of one input, whose results must each be contiguous.

use super::Linear;
use crate::Result;
use crate::acl::Tensor;
use crate::layers::Step;
use crate::weights::{Input, Loader, Part, Quantiser, Share};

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

    pub fn quantiser(&self) -> Option<&Quantiser> {
        if let Self::Fused { fused, .. } = self { fused.quantiser() } else { None }
    }

    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<[Tensor; N]> {
        self.forward_input(step, &x.into())
    }

    pub fn forward_input(&self, step: &Step, x: &Input) -> Result<[Tensor; N]> {
        match self {
            Self::Separate(parts) => each(|index| parts[index].forward_input(x)),
            Self::Fused { fused, widths } => {
                let parts = step.kernels().split.run(&fused.forward_input(x)?, widths)?;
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
