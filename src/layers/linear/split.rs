//! Several projections of one input, whose results must each be contiguous.

use super::Linear;
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::weights::{Loader, Part, Share};

#[derive(Debug)]
pub(in crate::layers) enum SplitLinear<const N: usize> {
    Fused {
        fused: Linear,
        widths: [usize; N],
        /// Views of the fused weight, if it has any.
        parts: Option<[Linear; N]>,
    },
    /// They differ in form, or in how their input is quantised or ordered.
    Separate([Linear; N]),
}

impl<const N: usize> SplitLinear<N> {
    pub fn load(loader: &Loader, parts: [Part; N], inputs: Share) -> Result<Self> {
        if !loader.fuses(&parts, inputs)? {
            return each(|index| Linear::load_parts(loader, &parts[index..=index], inputs)).map(Self::Separate);
        }
        let fused = Linear::load_parts(loader, &parts, inputs)?;
        let widths = parts.map(|part| part.outputs.len);
        let start = |index: usize| widths[..index].iter().sum();
        let views = each::<_, N>(|index| fused.outputs(start(index)..start(index + 1)))?;
        let parts = views.into_iter().collect::<Option<Vec<_>>>().and_then(|views| views.try_into().ok());
        Ok(Self::Fused { fused, widths, parts })
    }

    pub fn forward(&self, x: &Tensor) -> Result<[Tensor; N]> {
        let parts = match self {
            Self::Separate(parts) => parts,
            // Column slices of one row are contiguous. Of more rows they each cost a copy, so separate products are
            // fewer kernels than one.
            Self::Fused { parts: Some(parts), .. } if x.shape().first() != Some(&1) => parts,
            Self::Fused { fused, widths, .. } => {
                let fused = fused.forward(x)?;
                let columns = |index: usize| fused.narrow(1, widths[..index].iter().sum(), widths[index]);
                return each(|index| Ok(ops::contiguous(&columns(index)?)?));
            }
        };
        each(|index| parts[index].forward(x))
    }
}

/// `array::try_from_fn`, which is not stable.
fn each<T, const N: usize>(make: impl FnMut(usize) -> Result<T>) -> Result<[T; N]> {
    let made: smallvec::SmallVec<[T; N]> = (0..N).map(make).collect::<Result<_>>()?;
    Ok(made.into_inner().unwrap_or_else(|_| unreachable!("{N} were made")))
}
