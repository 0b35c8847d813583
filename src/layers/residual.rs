//! The residual stream.

use super::norm::RmsNorm;
use super::step::{Backdrop, Step};
use crate::Result;
use crate::acl::{self, DType, Tensor, ops};
use crate::weights::Input;

/// The running sum of the layers' outputs. An addition is put off until the next norm, which does both in one kernel.
///
/// Where a model multiplies what its layers add by a constant, the sum is held in units of that constant. Outputs are then
/// added as they are, which saves a call and a rounding each, and only norms read the sum, which undo any scale.
#[derive(Clone, Debug)]
pub(crate) struct Residual<'a> {
    sum: Tensor,
    /// Still to be added, with the tap name that the new sum will have.
    pending: Option<(Tensor, &'a str)>,
}

impl<'a> Residual<'a> {
    /// A stream that begins with `x`, which is in its units and is tapped as `name`.
    pub(super) fn start(step: &Step, x: Tensor, name: &str) -> Result<Self> {
        Ok(Self { sum: tap_sum(step, name, x)?, pending: None })
    }

    /// A stream whose sum so far has these `values`, `[tokens, hidden]`, as a tap shows them.
    pub(crate) fn from_f32(backdrop: &Backdrop, values: &[f32]) -> Result<Self> {
        let (hidden, unit) = (backdrop.config().hidden_size, unit(backdrop) as f32);
        let values: Vec<_> = values.iter().map(|value| value / unit).collect();
        let sum = Tensor::from_f32(backdrop.stream(), &values, &[values.len() / hidden, hidden], backdrop.dtype())?;
        Ok(Self { sum, pending: None })
    }

    /// A stream whose sum so far is `x`, in true values.
    pub(crate) fn from_tensor(step: &Step, x: &Tensor) -> Result<Self> {
        Ok(Self { sum: scaled(step, x, ops::div)?, pending: None })
    }

    /// The sum, in true values.
    pub(crate) fn into_tensor(mut self, step: &Step) -> Result<Tensor> {
        self.settle(step)?;
        scaled(step, &self.sum, ops::mul)
    }

    /// The sum as the last norm read it, in true values. It costs no call, unless the stream has a unit.
    pub(crate) fn without_pending(&self, step: &Step) -> Result<Tensor> {
        scaled(step, &self.sum, ops::mul)
    }

    pub(crate) fn add(&mut self, step: &Step, x: Tensor, sum_name: &'a str) -> Result<()> {
        self.settle(step)?;
        self.pending = Some((x, sum_name));
        Ok(())
    }

    pub(crate) fn normed(&mut self, step: &Step, norm: &RmsNorm) -> Result<Tensor> {
        let unit = unit(step.backdrop);
        let Some((x, sum_name)) = self.pending.take() else { return norm.forward_in_units(step, &self.sum, unit) };
        let normed;
        (normed, self.sum) = norm.forward_sum(step, [&x, &self.sum], unit, |sum| tap_sum(step, sum_name, sum))?;
        Ok(normed)
    }

    /// Like [`normed`](Self::normed), in int8 if `norm` [feeds](RmsNorm::feeding) a W8A8 layer. That kernel has no floats
    /// to show, so an observed step takes the plain one.
    pub(crate) fn input_through(&mut self, step: &Step, norm: &RmsNorm) -> Result<Input> {
        if let Some((x, _)) = self.pending.as_ref().filter(|_| !step.is_observed())
            && let Some((rows, sum)) = norm.quantised_sum([x, &self.sum], unit(step.backdrop))?
        {
            *self = Self { sum, pending: None };
            return Ok(rows);
        }
        self.normed(step, norm).map(Input::Float)
    }

    /// Makes a pending addition with a call of its own.
    pub(crate) fn settle(&mut self, step: &Step) -> Result<()> {
        if let Some((x, sum_name)) = self.pending.take() {
            self.sum = tap_sum(step, sum_name, ops::add(&x, &self.sum)?)?;
        }
        Ok(())
    }

    /// The same stream with its pending sum called `sum_name`, so that it can outlive the layer that added to it.
    pub(crate) fn pending_as(self, sum_name: &str) -> Residual<'_> {
        Residual { sum: self.sum, pending: self.pending.map(|(x, _)| (x, sum_name)) }
    }

    /// Drops the rows for which the batch wants no result.
    pub(crate) fn keep_wanted_rows(&mut self, step: &Step) -> Result<()> {
        for x in [&mut self.sum].into_iter().chain(self.pending.as_mut().map(|(x, _)| x)) {
            *x = step.wanted_rows_of(x)?;
        }
        Ok(())
    }
}

fn unit(backdrop: &Backdrop) -> f64 {
    backdrop.config().multipliers.residual
}

/// `x` times or over the stream's unit, rounded once.
fn scaled(step: &Step, x: &Tensor, by: fn(&Tensor, &Tensor) -> acl::Result<Tensor>) -> Result<Tensor> {
    Ok(step.backdrop.residual_unit.as_ref().map_or_else(|| Ok(x.clone()), |unit| by(x, unit))?)
}

/// Shows an observer the true values of `sum`. They are scaled in f32, so that if it leaves them alone `sum` comes back
/// bit for bit.
fn tap_sum(step: &Step, name: &str, sum: Tensor) -> Result<Tensor> {
    let Some(unit) = step.backdrop.residual_unit.as_ref().filter(|_| step.is_observed()) else {
        return step.tap(name, "", sum);
    };
    let shown = step.tap(name, "", ops::mul(&ops::cast(&sum, DType::F32)?, unit)?)?;
    Ok(ops::cast(&ops::div(&shown, unit)?, sum.dtype())?)
}
