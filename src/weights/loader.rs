//! Moves one rank's share of a checkpoint's tensors to the device, joining and converting them on the way.

use std::cell::RefCell;

use super::Footprint;
use super::sharding::{Sharding, Share, Shares};
use crate::Result;
use crate::acl::{Communicator, DType, Stream, Tensor, Writer};
use crate::checkpoint::quant::{IntModule, Quantized};
use crate::checkpoint::spec::{ModelSpec, Module};
use crate::checkpoint::{Checkpoint, Config, FloatType, Weights};

/// Elements converted at a time, when a tensor is not stored in the model's dtype.
const CONVERSION_CHUNK: usize = 1 << 16;

type Progress<'a> = Box<dyn FnMut(u64) + 'a>;

/// Reads one checkpoint's weights onto one stream, straight from the mapped files.
pub struct Loader<'a> {
    stream: &'a Stream,
    config: &'a Config,
    spec: ModelSpec,
    /// `None` if only the config is at hand.
    checkpoint: Option<&'a Checkpoint>,
    /// Whether tensors are only allocated.
    is_weightless: bool,
    dtype: DType,
    shares: Shares,
    communicator: Option<Communicator>,
    /// What has been loaded so far.
    pub(crate) loaded: RefCell<Footprint>,
    progress: RefCell<Progress<'a>>,
}

impl<'a> Loader<'a> {
    /// Prepares to load; nothing is read yet.
    pub fn new(stream: &'a Stream, checkpoint: &'a Checkpoint) -> Result<Self> {
        Ok(Self::over(stream, checkpoint.config(), Some(checkpoint), checkpoint.float_type()))
    }

    /// A loader that allocates every tensor and leaves it unwritten, for a device that computes nothing.
    pub(crate) fn weightless(stream: &'a Stream, config: &'a Config) -> Self {
        Self::over(stream, config, None, config.dtype)
    }

    fn over(stream: &'a Stream, config: &'a Config, checkpoint: Option<&'a Checkpoint>, stored: FloatType) -> Self {
        Self {
            stream,
            config,
            spec: config.spec(),
            checkpoint,
            is_weightless: checkpoint.is_none(),
            // Attention has no f32 kernel.
            dtype: if stored == FloatType::F16 { DType::F16 } else { DType::Bf16 },
            shares: Shares::whole(config),
            communicator: None,
            loaded: RefCell::default(),
            progress: RefCell::new(Box::new(drop)),
        }
    }

    /// A loader that allocates on `stream` just what this one would, and reads no weight.
    pub(crate) fn rehearsing_on<'b>(&self, stream: &'b Stream) -> Loader<'b>
    where
        'a: 'b,
    {
        let fresh = Loader::over(stream, self.config, self.checkpoint, self.config.dtype);
        Loader { is_weightless: true, dtype: self.dtype, shares: self.shares, ..fresh }
    }

    /// Makes the layers take only this rank's share, and sum their results over all ranks.
    pub(crate) fn sharded(self, sharding: Option<Sharding>) -> Result<Self> {
        let Some(sharding) = sharding else { return Ok(self) };
        let (shares, communicator) = Shares::of(self.config, sharding)?;
        Ok(Self { shares, communicator, ..self })
    }

    /// Calls `progress` as tensors are filled, with how many bytes of the [`footprint`](Self::footprint) are done.
    pub(crate) fn on_progress(self, progress: impl FnMut(u64) + 'a) -> Self {
        Self { progress: RefCell::new(Box::new(progress)), ..self }
    }

    /// The stream that the weights go to.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The model's dimensions and options.
    pub fn config(&self) -> &'a Config {
        self.config
    }

    pub(crate) fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// The dtype of weights and activations: f16 for an f16 checkpoint, else bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn shares(&self) -> &Shares {
        &self.shares
    }

    /// `None` for a rank that is alone.
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.communicator.as_ref()
    }

    pub(crate) fn is_weightless(&self) -> bool {
        self.is_weightless
    }

    /// Uploads the tensor called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.tensor_as(name, shape, self.dtype)
    }

    pub(crate) fn tensor_as(&self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.filled(shape, dtype, |fill| {
            fill.tensor(name, &shape.iter().copied().map(Share::all).collect::<Vec<_>>(), None)
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.checkpoint.is_some_and(|checkpoint| checkpoint.weights().contains(name))
    }

    pub(crate) fn has_bias(&self, module: &Module) -> bool {
        if self.checkpoint.is_some() { self.has(&module.bias_name()) } else { module.bias }
    }

    /// The quantised form of `module`, unless it is stored as floats.
    pub(crate) fn quantized(&self, module: &Module) -> Result<Option<Quantized<'a>>> {
        Ok(match self.checkpoint {
            Some(checkpoint) => match checkpoint.quantized(module)? {
                Some(Quantized::Int(integers)) if self.is_weightless => {
                    Some(Quantized::Int(IntModule { source: None, ..integers }))
                }
                quantized => quantized,
            },
            None => self.config.quantization.as_ref().and_then(|scheme| scheme.expected(module)).map(Quantized::Int),
        })
    }

    /// A float tensor of `shape`, whose elements `write` gives in order. Without weights, that is not called.
    pub(crate) fn filled(
        &self,
        shape: &[usize],
        dtype: DType,
        write: impl FnOnce(&mut Fill) -> Result<()>,
    ) -> Result<Tensor> {
        let tensor = Tensor::resident(self.stream, shape, dtype)?;
        let Some(checkpoint) = self.checkpoint.filter(|_| !self.is_weightless) else {
            self.advance(tensor.len() * dtype.size());
            return Ok(tensor);
        };
        let (weights, writer) = (checkpoint.weights(), Writer::new(&tensor)?);
        let mut fill = Fill { weights, writer, dtype, advance: &|bytes| self.advance(bytes) };
        write(&mut fill)?;
        fill.writer.finish()?;
        Ok(tensor)
    }

    /// Reports that `bytes` more are on the device.
    pub(crate) fn advance(&self, bytes: usize) {
        let total = self.loaded.borrow().bytes.saturating_add(bytes);
        self.loaded.borrow_mut().bytes = total;
        (self.progress.borrow_mut())(total as u64);
    }
}

/// Appends to a float tensor that is being loaded.
pub(crate) struct Fill<'a> {
    weights: &'a Weights,
    writer: Writer<'a>,
    dtype: DType,
    advance: &'a dyn Fn(usize),
}

impl Fill<'_> {
    /// These shares of the axes of the stored tensor called `name`. With an `order`, entry `r` on the first axis is the
    /// stored `order[r]`.
    pub(crate) fn tensor(&mut self, name: &str, shares: &[Share], order: Option<&[usize]>) -> Result<()> {
        let stored = self.weights.get_shaped(name, &shares.iter().map(|share| share.whole).collect::<Vec<_>>())?;
        self.copy(stored.bytes(), stored.float_type()?, shares, order)
    }

    /// Like [`tensor`](Self::tensor), for the floats of `module`.
    pub(crate) fn matrix(&mut self, module: &Module, shares: [Share; 2], order: Option<&[usize]>) -> Result<()> {
        let stored = self.weights.matrix(module)?;
        self.copy(stored.bytes, stored.tensor.float_type()?, &shares, order)
    }

    fn copy(&mut self, bytes: &[u8], float: FloatType, shares: &[Share], order: Option<&[usize]>) -> Result<()> {
        if let (Some(order), Some((outer, inner))) = (order, shares.split_first()) {
            return order[outer.range()].chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
                self.copy(bytes, float, &[&[Share { start: run[0], len: run.len(), ..*outer }], inner].concat(), None)
            });
        }
        let stored_type = match float {
            FloatType::Bf16 => DType::Bf16,
            FloatType::F16 => DType::F16,
            FloatType::F32 => DType::F32,
        };
        for_each_run(bytes, shares, &mut |run| self.convert(run, stored_type))?;
        (self.advance)(shares.iter().map(|share| share.range().len()).product::<usize>() * self.dtype.size());
        Ok(())
    }

    pub(crate) fn floats(&mut self, values: &[f32]) -> Result<()> {
        self.writer.put(&self.dtype.encode(values))?;
        (self.advance)(values.len() * self.dtype.size());
        Ok(())
    }

    pub(crate) fn zeros(&mut self, count: usize) -> Result<()> {
        if count == 0 { Ok(()) } else { self.floats(&vec![0.0; count]) }
    }

    fn convert(&mut self, bytes: &[u8], stored_type: DType) -> Result<()> {
        if stored_type == self.dtype {
            return Ok(self.writer.put(bytes)?);
        }
        for chunk in bytes.chunks(CONVERSION_CHUNK * stored_type.size()) {
            self.writer.put(&self.dtype.encode(&stored_type.decode(chunk)))?;
        }
        Ok(())
    }
}

/// Visits the contiguous runs of a row-major tensor's `bytes` that `shares` select, and touches no others.
fn for_each_run(bytes: &[u8], shares: &[Share], visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Some((outer, inner)) = shares.split_first().filter(|_| !bytes.is_empty()) else { return visit(bytes) };
    let (stride, range) = (bytes.len() / outer.whole, outer.range());
    let selected = &bytes[range.start * stride..range.end * stride];
    if inner.iter().all(|share| share.is_all()) {
        return visit(selected);
    }
    selected.chunks(stride).try_for_each(|entry| for_each_run(entry, inner, visit))
}
