//! A rank's share of one module, and the weights that several such shares are joined into.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::packed::{Packed, Upload};
use super::plan::{Plan, Role, Widening};
use super::probe::Specimens;
use crate::acl::Tensor;
use crate::checkpoint::quant::{Activations, IntModule, Module};
use crate::layers::loader::Loader;
use crate::layers::sharding::Share;
use crate::{Error, Result};

/// Weights unpacked at a time.
const CHUNK: usize = 1 << 19;

/// `rows` in runs that are small enough to unpack, and tall enough to transpose efficiently.
pub(super) fn chunks(rows: Range<usize>, columns: usize) -> impl Iterator<Item = Range<usize>> {
    let height = CHUNK.div_ceil(columns).next_multiple_of(128);
    rows.clone().step_by(height).map(move |start| start..rows.end.min(start + height))
}

/// Some output rows of a module.
#[derive(Clone)]
pub(super) struct Piece<'a> {
    pub path: String,
    /// `None` if it is stored as floats.
    pub module: Option<Rc<Module<'a>>>,
    pub outputs: Share,
}

impl<'a> Piece<'a> {
    pub fn open(loader: &Loader<'a>, path: String, outputs: Share, inputs: Share) -> Result<Self> {
        let module = loader.quantized(&path, [outputs.whole, inputs.whole])?.map(Rc::new);
        Ok(Self { path, module, outputs })
    }

    pub fn plan(&self, inputs: Share, role: Role) -> Form {
        match self.module.as_ref().map(|module| Plan::of(module, inputs.range(), role)) {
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
        match self.module.as_deref() {
            Some(Module::Int(module)) => module,
            _ => unreachable!("only modules of integers are planned as packed"),
        }
    }

    /// Refuses a static module whose integer bias holds more than the correction for its input's offset, since that
    /// bias is about to be left out.
    pub fn require_no_folded_bias(&self) -> Result<()> {
        let Some(Module::Int(module)) = self.module.as_deref() else { return Ok(()) };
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
                    self.path
                )));
            }
        }
        Ok(())
    }
}

/// How pieces are held on the device.
#[derive(Clone)]
pub(super) enum Form {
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
pub(super) enum Weight {
    /// The view `[.., inputs, outputs]` of a weight stored `[.., outputs, inputs]`.
    Float(Tensor),
    Packed(Box<Packed>),
}

/// Pieces whose rows, one after another, become one [`Weight`].
pub(super) struct Stack<'a> {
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
        let Form::Packed(plan) = &self.form else { return self.load_floats(loader).map(Weight::Float) };
        let upload = Upload { stream: loader.stream(), dtype: loader.dtype(), plan, experts: self.experts };
        let packed = upload.run(&self.pieces)?;
        loader.advance(self.bytes(loader));
        Ok(Weight::Packed(Box::new(packed)))
    }

    fn load_floats(&self, loader: &Loader) -> Result<Tensor> {
        let (rows, inputs) = (self.rows(), self.inputs);
        let shape = self.experts.map_or(vec![rows, inputs.len], |experts| vec![experts, rows / experts, inputs.len]);
        let tensor = loader.filled(&shape, |fill| {
            for piece in &self.pieces {
                piece.require_no_folded_bias()?;
                match &piece.module {
                    None => fill.slice(&format!("{}.weight", piece.path), &[piece.outputs, inputs])?,
                    Some(module) => chunks(piece.outputs.range(), inputs.len)
                        .try_for_each(|rows| fill.floats(&module.dequantize(rows, inputs.range())?))?,
                }
                fill.zeros(piece.padding() * inputs.len)?;
            }
            Ok(())
        })?;
        Ok(tensor.transpose(shape.len() - 2, shape.len() - 1)?)
    }

    fn bytes(&self, loader: &Loader) -> usize {
        match &self.form {
            Form::Float(_) => self.rows() * self.inputs.len * loader.dtype().size(),
            Form::Packed(plan) => plan.bytes(
                self.rows(),
                if self.experts.is_some() { Role::Expert } else { Role::Single },
                loader.dtype(),
            ),
        }
    }

    pub fn count(&self, loader: &Loader, footprint: &mut Footprint) {
        footprint.add(self.bytes(loader));
        footprint.specimens.add(self);
        for (piece, module) in self.pieces.iter().filter_map(|piece| Some((piece, piece.module.as_deref()?))) {
            let (reason, row_bytes) = match &self.form {
                Form::Float(reason) => (*reason, self.inputs.len * loader.dtype().size()),
                Form::Packed(plan) => (plan.widening(module), plan.int.bytes(plan.width())),
            };
            let stored_row_bytes = match module {
                Module::Int(module) => module.form.int.bytes(self.inputs.len),
                Module::Fp8(_) => self.inputs.len,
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
    pub(in crate::layers) widened: BTreeMap<Widening, [usize; 2]>,
    pub(in crate::layers) specimens: Specimens,
}

impl Footprint {
    pub fn add(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }
}
