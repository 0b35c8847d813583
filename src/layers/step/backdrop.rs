//! What all the layers of one model share.

use super::Step;
use super::batch::{Batch, StepIndices, embedding_row};
use super::passes::Passes;
use crate::Result;
use crate::acl::ops::CausalMask;
use crate::acl::{Communicator, DType, Graph, Stream, Tensor, Workspaces};
use crate::checkpoint::Config;
use crate::layers::kernels::{AttentionForm, AttentionKernel, Decision, Kernels, Probe, Routing};
use crate::layers::rope::RopeTables;
use crate::weights::{Footprint, Loader, Shares};

/// What all the layers of one model share on one stream: the kernels that the device accepts for its shapes,
/// the rotary tables and the causal mask.
#[derive(Debug)]
pub struct Backdrop {
    config: Config,
    dtype: DType,
    stream: Stream,
    shares: Shares,
    communicator: Option<Communicator>,
    pub(in crate::layers) routing: Routing,
    rope: RopeTables,
    /// The unit of the residual stream in f32, unless it is 1. An observed step may be a capture, which cannot upload it.
    pub(in crate::layers) residual_unit: Option<Tensor>,
    pub(in crate::layers) mask: CausalMask,
    pub(in crate::layers) kernels: Kernels,
    wrong_results: Vec<String>,
}

impl Backdrop {
    /// Tries which operators take this model's shapes and compute rightly, and uploads the tables. No weight is read.
    pub fn new(loader: &Loader) -> Result<Self> {
        let (stream, config, dtype) = (loader.stream(), loader.config(), loader.dtype());
        let (shares, unit) = (*loader.shares(), config.multipliers.residual);
        let mut decisions = Vec::new();
        let kernels = Probe::new(stream, config, shares, dtype)?
            .keeping_wrong(loader.keeps_wrong_kernels)
            .choose(loader.tuner(), &mut decisions)?;
        Ok(Self {
            kernels,
            wrong_results: decisions.iter().flat_map(Decision::wrong_results).chain(loader.wrong_results()).collect(),
            shares,
            communicator: loader.communicator().cloned(),
            routing: Routing::new(stream, kernels.routing, shares.experts, dtype)?,
            rope: RopeTables::new(loader)?,
            residual_unit: (unit != 1.0).then(|| Tensor::from_slice(stream, &[unit as f32], &[1])).transpose()?,
            mask: CausalMask::new(stream)?,
            config: config.clone(),
            dtype,
            stream: stream.clone(),
        })
    }

    /// The device memory of the tables that grow with the model's context, a draft head's included.
    pub(crate) fn table_bytes(loader: &Loader) -> usize {
        let configs = [loader.config()].into_iter().chain(loader.config().eagle3().map(|head| &head.layer));
        configs.map(|config| RopeTables::bytes(config, loader.dtype())).sum()
    }

    /// Tries each quantised form, and gives the largest workspaces that the device wants for them and for the kernels.
    pub(crate) fn probe(&self, weights: &Footprint) -> Result<Workspaces> {
        Ok(weights.probe(&self.stream, self.dtype, self.kernels.grouped_matmul)?.max(self.kernels.workspaces))
    }

    /// A sentence for each kernel that was passed over because it computed wrongly, and not because it was refused.
    pub(crate) fn wrong_results(&self) -> &[String] {
        &self.wrong_results
    }

    /// `None` for a rank that is alone.
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.communicator.as_ref()
    }

    pub(crate) fn shares(&self) -> &Shares {
        &self.shares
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
        self.kernels.attention.is_capturable() && Graph::is_offered(self.stream.device()) && !self.stream.has_hook()
    }

    /// How attention is called for sequences that bring and have so many tokens.
    pub(crate) fn attention_form(&self, query_lengths: &[usize], kv_lengths: &[usize]) -> AttentionForm {
        self.kernels.attention_form(query_lengths, kv_lengths)
    }

    /// Whether a step's operator calls depend only on its number of tokens, and not on how those divide into sequences.
    /// One graph can then serve prompts, drafts and decoding in any mix.
    pub(crate) fn captures_any_division(&self) -> bool {
        self.kernels.attention == AttentionKernel::Tnd && self.config.latent.is_none() && self.config.linear.is_none()
    }

    /// Uploads each token's row of this rank's embedding, for tokens that the host has not seen. `None` if the rows are
    /// the ids.
    pub(crate) fn embedding_rows(&self) -> Result<Option<Tensor>> {
        let vocab = self.shares.vocab;
        if vocab.is_all() {
            return Ok(None);
        }
        let rows: Vec<_> = (0..vocab.whole as u32).map(|token| embedding_row(vocab, token) as i32).collect();
        let table = Tensor::resident(&self.stream, &[rows.len()], DType::I32)?;
        table.write(&rows)?;
        Ok(Some(table))
    }

    pub(crate) fn pack(&self, batch: &Batch, table_width: usize) -> Result<StepIndices> {
        let mut packed = self.pack_for_attention(batch, table_width)?;
        if let Some(linear) = self.config.linear {
            let rows = Vec::from_iter(batch.state_rows());
            packed.passes = Some(Passes::new(&rows, linear.conv_width, self.kernels.can_chunk, &mut packed.indices)?);
        }
        Ok(packed)
    }

    /// For a step that runs no layer with a recurrent state.
    pub(crate) fn pack_for_attention(&self, batch: &Batch, table_width: usize) -> Result<StepIndices> {
        batch.pack(self.shares.vocab, self.config.max_context, table_width)
    }

    /// The step whose index arrays `indices` holds, or will hold when it runs.
    pub(crate) fn step_on(&self, indices: &Tensor, packed: StepIndices) -> Result<Step<'_>> {
        let tokens = packed.query_lengths.iter().sum();
        let table_shape = [packed.query_lengths.len(), packed.table_width];
        let positions = indices.narrow(0, packed.positions_at, tokens)?;
        Ok(Step {
            backdrop: self,
            embedding_rows: indices.narrow(0, 0, tokens)?,
            angles: self.rope.at(&positions)?,
            positions,
            slots: indices.narrow(0, packed.slots_at, tokens)?,
            wanted_rows: indices.narrow(0, packed.wanted_at, packed.wanted_len)?,
            block_table: indices.as_strided(&table_shape, &[packed.table_width, 1], packed.table_at)?,
            attention_form: self.attention_form(&packed.query_lengths, &packed.kv_lengths),
            packed,
            indices: indices.clone(),
            observer: None,
            show_term: None,
        })
    }
}
