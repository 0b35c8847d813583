//! What all the layers of one model share.

use super::batch::{Batch, Packed};
use super::loader::Loader;
use super::recipe::{Recipe, Routing};
use super::rope::RopeTables;
use super::sharding::Layout;
use super::step::Step;
use crate::Result;
use crate::acl::ops::CausalMask;
use crate::acl::{Communicator, DType, Graph, Stream, Tensor};
use crate::checkpoint::Config;

/// What all the layers of one model share on one stream: the operator sequences that the device accepts for its shapes,
/// the rotary tables and the causal mask.
#[derive(Debug)]
pub struct Backdrop {
    config: Config,
    dtype: DType,
    stream: Stream,
    layout: Layout,
    communicator: Option<Communicator>,
    pub(super) routing: Routing,
    rope: RopeTables,
    pub(super) mask: CausalMask,
    pub(super) recipe: Recipe,
}

impl Backdrop {
    /// Asks the device which operators take this model's shapes, and uploads the tables. No weight is read.
    pub fn new(loader: &Loader) -> Result<Self> {
        let (stream, config, dtype) = (loader.stream(), loader.config(), loader.dtype());
        let layout = *loader.layout();
        let recipe = Recipe::probe(stream.device(), config, &layout, dtype)?;
        Ok(Self {
            recipe,
            layout,
            communicator: loader.communicator().cloned(),
            routing: Routing::new(stream, recipe.routing, layout.experts, dtype)?,
            rope: RopeTables::new(loader)?,
            mask: CausalMask::new(stream)?,
            config: config.clone(),
            dtype,
            stream: stream.clone(),
        })
    }

    /// The device memory of the tables that grow with the model's context.
    pub(crate) fn table_bytes(loader: &Loader) -> usize {
        RopeTables::bytes(loader)
    }

    /// `None` for a rank that is alone.
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.communicator.as_ref()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The model's dimensions and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The dtype of activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The stream that the layers run on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Checks `batch` and queues its upload, in one copy.
    pub fn step(&self, batch: &Batch) -> Result<Step<'_>> {
        let packed = self.pack(batch, 0)?;
        self.step_on(&Tensor::from_slice(&self.stream, &packed.indices, &[packed.indices.len()])?, packed)
    }

    /// Whether a decode step can be captured into a graph on this device.
    pub(crate) fn can_capture(&self) -> bool {
        self.recipe.attention.is_capturable() && Graph::is_offered(self.stream.device()) && !self.stream.has_hook()
    }

    pub(crate) fn pack(&self, batch: &Batch, table_width: usize) -> Result<Packed> {
        batch.pack(self.layout.vocab, self.config.max_context, table_width)
    }

    /// The step whose index arrays `indices` holds, or will hold when it runs.
    pub(crate) fn step_on(&self, indices: &Tensor, packed: Packed) -> Result<Step<'_>> {
        let tokens = packed.query_lengths.iter().sum();
        let table_shape = [packed.query_lengths.len(), packed.table_width];
        Ok(Step {
            backdrop: self,
            embedding_rows: indices.narrow(0, 0, tokens)?,
            angles: self.rope.at(&indices.narrow(0, packed.positions_at, tokens)?)?,
            slots: indices.narrow(0, packed.slots_at, tokens)?,
            wanted_rows: indices.narrow(0, packed.wanted_at, packed.wanted_len)?,
            block_table: indices.as_strided(&table_shape, &[packed.table_width, 1], packed.table_at)?,
            packed,
            observer: None,
        })
    }
}
