//! RMS and layer normalisation over the last axis.

use super::{last_dim, with_last};
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// The operators write a statistic of each row, and AddRmsNorm takes only this shape for it.
fn unused_statistic(x: &Tensor) -> Result<Tensor> {
    x.output(&with_last(x, 1)?, DType::F32)
}

/// `x / sqrt(mean(x²) + epsilon) * weight`
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let x = Tensor::from_f32(&stream, &[2.0, -2.0], &[1, 2], DType::Bf16)?;
/// let weight = Tensor::from_f32(&stream, &[1.0, 3.0], &[2], DType::Bf16)?;
/// assert_eq!(ops::rms_norm(&x, &weight, 1e-6)?.to_f32()?, [1.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn rms_norm(x: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    let (normed, rstd) = (x.output_like()?, unused_statistic(x)?);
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
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn add_rms_norm(x: &Tensor, y: &Tensor, weight: &Tensor, epsilon: f64) -> Result<(Tensor, Tensor)> {
    let (normed, rstd, sum) = (x.output_like()?, unused_statistic(x)?, x.output_like()?);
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

/// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`. The last two are both of `x`'s dtype or both f32.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn layer_norm(x: &Tensor, weight: Option<&Tensor>, bias: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
    let (out, mean, rstd) = (x.output_like()?, unused_statistic(x)?, unused_statistic(x)?);
    launch(
        Operator::LayerNorm,
        &[
            ("input", Arg::input(x)),
            ("normalizedShape", Arg::Ints(&[last_dim(x)? as i64])),
            ("weight", Arg::optional(weight)),
            ("bias", Arg::optional(bias)),
            ("eps", Arg::Float(epsilon)),
            ("out", Arg::output(&out)),
            ("meanOut", Arg::output(&mean)),
            ("rstdOut", Arg::output(&rstd)),
        ],
    )?;
    Ok(out)
}
