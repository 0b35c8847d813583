//! A rank's share of one module.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::sharding::Share;
use crate::checkpoint::quant::{Activations, IntModule, Quantized};
use crate::checkpoint::spec::{Module, Role};
use crate::{Error, Result};

/// Weights unpacked at a time.
const CHUNK: usize = 1 << 19;

/// `rows` in runs that are small enough to unpack, and tall enough to transpose efficiently.
pub(super) fn chunks(rows: Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    let height = CHUNK.div_ceil(columns).next_multiple_of(128);
    rows.clone().step_by(height).map(move |start| start..rows.end.min(start + height))
}

/// The output rows that a layer wants of a module.
#[derive(Clone)]
pub(crate) struct Part {
    pub module: Module,
    /// Counted after any reordering.
    pub outputs: Share,
    pub order: Option<Arc<[usize]>>,
}

impl Part {
    pub fn new(module: &Module, outputs: Share) -> Self {
        Self { module: module.clone(), outputs, order: None }
    }

    /// Just these `rows` of the stored module, in this order.
    pub fn of_rows(module: &Module, rows: impl IntoIterator<Item = usize>) -> Self {
        let order: Arc<[usize]> = rows.into_iter().collect();
        Self::new(module, Share { whole: module.shape[0], start: 0, len: order.len() }).reordered(order)
    }

    /// Takes row `order[r]` of the stored module for its row `r`.
    pub fn reordered(self, order: Arc<[usize]>) -> Self {
        Self { order: Some(order), ..self }
    }
}

/// A [`Part`] that has been looked up.
#[derive(Clone)]
pub(super) struct Piece<'a> {
    pub module: Module,
    /// `None` if it is stored as floats.
    pub quantized: Option<Rc<Quantized<'a>>>,
    pub outputs: Share,
    /// For stored floats. A `quantized` one is already in this order.
    pub order: Option<Arc<[usize]>>,
}

impl<'a> Piece<'a> {
    /// All of a module that is in no file.
    pub fn whole(name: &str, quantized: Quantized<'a>, shape: [usize; 2]) -> Self {
        let module = Module::new(name, shape, Role::Projection);
        Self { module, quantized: Some(Rc::new(quantized)), outputs: Share::all(shape[0]), order: None }
    }

    pub fn padding(&self) -> usize {
        self.outputs.len - self.outputs.range().len()
    }

    /// The module of a piece that is held as integers.
    pub fn integers(&self) -> &IntModule<'a> {
        match self.quantized.as_deref() {
            Some(Quantized::Int(module)) => module,
            _ => unreachable!("only modules of integers are held as integers"),
        }
    }

    /// Refuses a static module whose integer bias holds more than the correction for its input's offset, since that
    /// bias is about to be left out.
    pub fn require_no_folded_bias(&self) -> Result<()> {
        let Some(Quantized::Int(module)) = self.quantized.as_deref() else { return Ok(()) };
        let Activations::Static { offset, .. } = module.form.activations else { return Ok(()) };
        for rows in chunks(self.outputs.range(), module.shape[1]) {
            let block = module.read(rows, 0..module.shape[1])?;
            let biases =
                block.calibration.iter().flat_map(|calibration| &calibration.biases).map(|&bias| f64::from(bias));
            let is_folded =
                |(bias, sum): (f64, i64)| (bias + f64::from(offset) * sum as f64).abs() > 1.0 + bias.abs() * 1e-6;
            if biases.zip(block.codes.sums()).any(is_folded) {
                return Err(Error::Unsupported(format!(
                    "{}.quant_bias holds a bias, which the card cannot add to this module; use a checkpoint in \
                     which it is W8A8_DYNAMIC",
                    self.module.path
                )));
            }
        }
        Ok(())
    }
}
