//! Tiled weights and the fused W8A8 operators: which of them a load uses.
//!
//! Each has a plain twin that takes the same memory. The first time that a load meets one at some shape, both run on the
//! device, and the fast one is used only if they agree. Where reports differ on which is faster, both are also timed.

mod sample;
#[cfg(test)]
mod tests;
mod twins;

use std::cell::RefCell;
use std::fmt;

use sample::{Form, Matrix};
pub(crate) use twins::FastPath;

use super::input::Quantiser;
use super::stack::Stack;
use super::{Loader, Weight};
use crate::acl::{Device, Layout, Stream, Tensor, ops};
use crate::difference::PROBE_LIMIT;
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Verdict {
    Agrees,
    Refused,
    /// With its relative L2 distance from the twin.
    Wrong(f64),
}

/// What one load has found out about one device.
pub(super) struct FastPaths {
    device: Device,
    /// If not, a path need only be accepted.
    compares: bool,
    verdicts: RefCell<Vec<(FastPath, Verdict)>>,
}

impl FastPaths {
    /// For a model that will run on `stream`.
    pub fn of(stream: &Stream) -> Self {
        let device = stream.device().clone();
        Self { compares: device.computes() && !stream.has_checking_hook(), device, verdicts: RefCell::default() }
    }

    fn attempt(&self, path: FastPath, loader: &Loader) -> Result<Verdict> {
        if !self.device.offers(path.operator()) {
            return Ok(Verdict::Refused);
        }
        let compare = |()| if self.compares { path.distance(&self.device, loader.dtype()) } else { Ok(0.0) };
        match path.plan(&self.device, loader.dtype()).and_then(compare) {
            Ok(distance) if distance <= PROBE_LIMIT => Ok(Verdict::Agrees),
            Ok(distance) => {
                if !loader.keeps_wrong_kernels {
                    tracing::warn!("not using {}", path.wrong_result(distance));
                }
                Ok(Verdict::Wrong(distance))
            }
            Err(Error::Device(error)) if error.is_refusal() || matches!(error, crate::acl::Error::Missing { .. }) => {
                tracing::debug!("not using {path}: {error}");
                Ok(Verdict::Refused)
            }
            Err(error) => Err(error),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Twin {
    Fast,
    Plain,
}

impl fmt::Display for Twin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Fast { "it" } else { "its plain twin" })
    }
}

impl Loader<'_> {
    /// Whether to ask `gate_up` for its SwiGLU in int8, for `down`. They are the experts of the block at `block`.
    pub(crate) fn fuses_swiglu(&self, block: &str, gate_up: &Weight, down: &Weight) -> Result<bool> {
        if !self.tiles() || self.config().quantization.is_none() {
            return Ok(false);
        }
        let mut usable = None;
        if let Some(values) = gate_up.int8_values().filter(|_| down.quantiser().is_some()) {
            let [experts, outputs, inputs] = values.dims()?;
            let path = FastPath::SwigluQuant(Matrix { form: Form::Dynamic, experts: Some(experts), outputs, inputs });
            let is_possible = values.layout() == Layout::Nz && outputs <= ops::MAX_SWIGLU_QUANT_OUTPUTS;
            usable = (is_possible && self.can_take(path)?).then_some(path);
        }
        // Ranks that hold different experts may hold them in different forms, and none may be left to time it alone. A
        // single candidate is only voted on.
        let shared = self.tuner().fastest(&format!("fusing {block}"), &[usable], |_, _| Ok(|| Ok(())))?;
        // It is reported to gain in a batch on one model, and to lose for one sequence on another.
        shared.map_or(Ok(false), |path| self.is_faster(path, true))
    }

    /// Whether a norm with this `weight` may do the work of `quantiser`.
    pub(crate) fn fuses_norm(&self, quantiser: &Quantiser, weight: &Tensor, has_bias: bool) -> Result<bool> {
        let form = if matches!(quantiser, Quantiser::Dynamic) { Form::Dynamic } else { Form::Static };
        let is_possible = weight.dtype() == self.dtype() && quantiser.can_follow_norm(has_bias);
        Ok(is_possible && self.can_take(FastPath::NormQuant { form, width: weight.len(), has_bias })?)
    }

    /// A sentence for each fast path that has been found to compute wrongly.
    pub(crate) fn wrong_results(&self) -> Vec<String> {
        let verdicts = self.fast_paths.iter().flat_map(|paths| paths.verdicts.borrow().clone());
        let wrong = |(path, verdict): (FastPath, _)| match verdict {
            Verdict::Wrong(distance) => Some(path.wrong_result(distance)),
            Verdict::Agrees | Verdict::Refused => None,
        };
        verdicts.filter_map(wrong).collect()
    }

    pub(super) fn layout_of(&self, stack: &Stack) -> Result<Layout> {
        let Some(matrix) = Matrix::tileable(stack, self.dtype()).filter(|_| self.tiles()) else {
            return Ok(Layout::Nd);
        };
        let path = FastPath::Tiles(matrix);
        let mut is_tiled = self.can_take(path)?;
        // Every report on int8 and on experts favours tiles, but vllm-ascend turned them off for dense floats.
        if (matrix.form, matrix.experts) == (Form::Float, None) {
            is_tiled = self.is_faster(path, is_tiled)?;
        }
        Ok(if is_tiled { Layout::Nz } else { Layout::Nd })
    }

    fn tiles(&self) -> bool {
        self.fast_paths.as_ref().is_some_and(|paths| paths.device.prefers_nz())
    }

    fn can_take(&self, path: FastPath) -> Result<bool> {
        let Some(paths) = &self.fast_paths else { return Ok(false) };
        let known = paths.verdicts.borrow().iter().find(|(tried, _)| *tried == path).map(|&(_, verdict)| verdict);
        let verdict = known.map_or_else(|| paths.attempt(path, self), Ok)?;
        paths.verdicts.borrow_mut().extend(known.is_none().then_some((path, verdict)));
        Ok(match verdict {
            Verdict::Agrees => true,
            Verdict::Refused => false,
            Verdict::Wrong(_) => self.keeps_wrong_kernels,
        })
    }

    /// The ranks vote, so each must ask even if it has found that `path` is not `usable`.
    fn is_faster(&self, path: FastPath, usable: bool) -> Result<bool> {
        let twins = [usable.then_some(Twin::Fast), Some(Twin::Plain)];
        let prepare = |stream: &Stream, twin| path.workload(stream, self.dtype(), twin);
        Ok(self.tuner().fastest(&path.to_string(), &twins, prepare)? == Some(Twin::Fast))
    }
}
