//! The residual stream.

use super::norm::RmsNorm;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

/// The running sum of the layers' outputs. An addition is put off until the next norm, which does both in one kernel.
#[derive(Debug)]
pub(crate) struct Residual<'a> {
    sum: Tensor,
    /// Still to be added, with the tap name that the new sum will have.
    pending: Option<(Tensor, &'a str)>,
}

impl<'a> Residual<'a> {
    pub(crate) fn new(x: Tensor) -> Self {
        Self { sum: x, pending: None }
    }

    pub(crate) fn add(&mut self, step: &Step, x: Tensor, sum_name: &'a str) -> Result<()> {
        self.settle(step)?;
        self.pending = Some((x, sum_name));
        Ok(())
    }

    pub(crate) fn normed(&mut self, step: &Step, norm: &RmsNorm) -> Result<Tensor> {
        let Some((x, sum_name)) = self.pending.take() else { return norm.forward(step, &self.sum) };
        let normed;
        (normed, self.sum) = norm.forward_sum(step, &x, &self.sum, sum_name)?;
        Ok(normed)
    }

    /// The sum so far, with an addition of its own if one is pending.
    pub(crate) fn settle(&mut self, step: &Step) -> Result<&Tensor> {
        if let Some((x, sum_name)) = self.pending.take() {
            self.sum = step.tap(sum_name, "", ops::add(&x, &self.sum)?)?;
        }
        Ok(&self.sum)
    }

    /// The same stream with its pending sum called `sum_name`, so that it can outlive the layer that added to it.
    pub(crate) fn pending_as(self, sum_name: &str) -> Residual<'_> {
        Residual { sum: self.sum, pending: self.pending.map(|(x, _)| (x, sum_name)) }
    }

    /// Drops the rows for which the batch wants no result.
    pub(crate) fn keep_wanted_rows(&mut self, step: &Step) -> Result<()> {
        if step.wanted_rows.len() < step.embedding_rows.len() {
            for x in [&mut self.sum].into_iter().chain(self.pending.as_mut().map(|(x, _)| x)) {
                *x = ops::index_select(x, 0, &step.wanted_rows)?;
            }
        }
        Ok(())
    }
}
