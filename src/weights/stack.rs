//! A rank's share of one module, and the weights that several such shares are joined into.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::loader::Loader;
use super::packed::{Packed, Upload};
use super::plan::{Plan, Role, Widening};
use super::probe::Specimens;
use super::sharding::Share;
use crate::acl::Tensor;
use crate::checkpoint::quant::{Activations, IntModule, Quantized};
use crate::checkpoint::spec::Module;
use crate::{Error, Result};

/// Weights unpacked at a time.
const CHUNK: usize = 1 << 19;

/// `rows` in runs that are small enough to unpack, and tall enough to transpose efficiently.
pub(crate) fn chunks(rows: Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    let height = CHUNK.div_ceil(columns).next_multiple_of(128);
    rows.clone().step_by(height).map(move |start| start..rows.end.min(start + height))
}

/// The output rows that a layer wants of a module.
pub(crate) struct Part {
    pub module: Module,
    /// Counted after any reordering.
    pub outputs: Share,
    pub order: Option<Rc<[usize]>>,
}

impl Part {
    pub fn new(module: &Module, outputs: Share) -> Self {
        Self { module: module.clone(), outputs, order: None }
    }

    /// Takes row `order[r]` of the stored module for its row `r`.
    pub fn reordered(self, order: Rc<[usize]>) -> Self {
        Self { order: Some(order), ..self }
    }
}

/// A [`Part`] that has been looked up.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    pub module: Module,
    /// `None` if it is stored as floats.
    pub quantized: Option<Rc<Quantized<'a>>>,
    pub outputs: Share,
    /// For stored floats. A `quantized` one is already in this order.
    pub order: Option<Rc<[usize]>>,
}

impl<'a> Piece<'a> {
    pub fn open(loader: &Loader<'a>, part: &Part) -> Result<Self> {
        let Part { module, outputs, order } = part;
        let quantized = loader.quantized(module)?.map(|quantized| match order {
            Some(order) => Rc::new(quantized.reordered(order.clone())),
            None => Rc::new(quantized),
        });
        Ok(Self { module: module.clone(), quantized, outputs: *outputs, order: order.clone() })
    }

    pub fn plan(&self, inputs: Share, role: Role) -> Form {
        match self.quantized.as_ref().map(|module| Plan::of(module, inputs.range(), role)) {
            None => Form::Float(None),
            Some(Err(reason)) => Form::Float(Some(reason)),
            Some(Ok(plan)) => Form::Packed(plan),
        }
    }

    pub fn padding(&self) -> usize {
        self.outputs.len - self.outputs.range().len()
    }

    /// The module of a piece that has a [`Plan`].
    pub fn integers(&self) -> &IntModule<'a> {
        match self.quantized.as_deref() {
            Some(Quantized::Int(module)) => module,
            _ => unreachable!("only modules of integers are planned as packed"),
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

/// How pieces are held on the device.
#[derive(Clone)]
pub(crate) enum Form {
    /// With the reason, if they are quantised in the checkpoint.
    Float(Option<Widening>),
    Packed(Plan),
}

impl Form {
    /// Takes in a piece that is planned as `other`, if one product can serve both.
    pub fn absorb(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Packed(plan), Self::Packed(other)) => plan.absorb(other),
            (Self::Float(reason), Self::Float(other)) => {
                *reason = reason.or(*other);
                true
            }
            _ => false,
        }
    }
}

/// A weight on the device.
#[derive(Clone, Debug)]
pub(crate) enum Weight {
    /// The view `[.., inputs, outputs]` of a weight stored `[.., outputs, inputs]`.
    Float(Tensor),
    Packed(Box<Packed>),
}

/// Pieces whose rows, one after another, become one [`Weight`].
pub(crate) struct Stack<'a> {
    pub pieces: Vec<Piece<'a>>,
    pub form: Form,
    pub inputs: Share,
    /// How many matrices the rows make up, unless they are a single one.
    pub experts: Option<usize>,
}

impl Stack<'_> {
    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|piece| piece.outputs.len).sum()
    }

    pub fn load(&self, loader: &Loader) -> Result<Weight> {
        let Form::Packed(plan) = &self.form else {
            let stored = self.load_floats(loader)?;
            let rank = stored.shape().len();
            return Ok(Weight::Float(stored.transpose(rank - 2, rank - 1)?));
        };
        self.note_form(loader);
        let upload = Upload { stream: loader.stream(), dtype: loader.dtype(), plan, experts: self.experts };
        let packed = upload.run(&self.pieces)?;
        let role = if self.experts.is_some() { Role::Expert } else { Role::Single };
        loader.advance(plan.bytes(self.rows(), role, loader.dtype()));
        Ok(Weight::Packed(Box::new(packed)))
    }

    /// `[.., outputs, inputs]`
    pub fn load_floats(&self, loader: &Loader) -> Result<Tensor> {
        self.note_form(loader);
        let (rows, inputs) = (self.rows(), self.inputs);
        let shape = self.experts.map_or(vec![rows, inputs.len], |experts| vec![experts, rows / experts, inputs.len]);
        loader.filled(&shape, loader.dtype(), |fill| {
            for piece in &self.pieces {
                piece.require_no_folded_bias()?;
                match &piece.quantized {
                    None => fill.matrix(&piece.module, [piece.outputs, inputs], piece.order.as_deref())?,
                    Some(module) => chunks(piece.outputs.range(), inputs.len)
                        .try_for_each(|rows| fill.floats(&module.dequantize(rows, inputs.range())?))?,
                }
                fill.zeros(piece.padding() * inputs.len)?;
            }
            Ok(())
        })
    }

    fn note_form(&self, loader: &Loader) {
        let footprint = &mut loader.loaded.borrow_mut();
        footprint.specimens.add(self);
        for (piece, module) in self.pieces.iter().filter_map(|piece| Some((piece, piece.quantized.as_deref()?))) {
            let (reason, row_bytes) = match &self.form {
                Form::Float(reason) => (*reason, self.inputs.len * loader.dtype().size()),
                Form::Packed(plan) => (plan.widening(module), plan.int.bytes(plan.width())),
            };
            let stored_row_bytes = match module {
                Quantized::Int(module) => module.form.int.bytes(self.inputs.len),
                Quantized::Fp8(_) => self.inputs.len,
            };
            if let Some(reason) = reason {
                let [stored, held] = footprint.widened.entry(reason).or_default();
                *stored += piece.outputs.len * stored_row_bytes;
                *held += piece.outputs.len * row_bytes;
            }
        }
    }
}

/// The device memory that weights take.
#[derive(Debug, Default)]
pub(crate) struct Footprint {
    pub bytes: usize,
    /// For each reason, the bytes of the weights concerned as stored and on the device.
    pub(crate) widened: BTreeMap<Widening, [usize; 2]>,
    pub(crate) specimens: Specimens,
}
