//! RMS normalisation over the last axis.

use super::with_last;
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// Both operators insist on writing `1 / rms`, and AddRmsNorm on this very shape for it.
fn unused_rstd(x: &Tensor) -> Result<Tensor> {
    x.output(&with_last(x, 1)?, DType::F32)
}

/// `x / sqrt(mean(x²) + epsilon) * weight`
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    let (normed, rstd) = (x.output_like()?, unused_rstd(x)?);
    launch(
        Operator::RmsNorm,
        &[
            ("x", Arg::input(x)),
            ("gamma", Arg::input(weight)),
            ("epsilon", Arg::Float(epsilon)),
            ("yOut", Arg::output(&normed)),
            ("rstdOut", Arg::output(&rstd)),
        ],
    )?;
    Ok(normed)
}

/// Returns `(rms_norm(x + y), x + y)` from one kernel.
pub fn add_rms_norm(x: &Tensor, y: &Tensor, weight: &Tensor, epsilon: f64) -> Result<(Tensor, Tensor)> {
    let (normed, rstd, sum) = (x.output_like()?, unused_rstd(x)?, x.output_like()?);
    launch(
        Operator::AddRmsNorm,
        &[
            ("x1", Arg::input(x)),
            ("x2", Arg::input(y)),
            ("gamma", Arg::input(weight)),
            ("epsilon", Arg::Float(epsilon)),
            ("yOut", Arg::output(&normed)),
            ("rstdOut", Arg::output(&rstd)),
            ("xOut", Arg::output(&sum)),
        ],
    )?;
    Ok((normed, sum))
}
