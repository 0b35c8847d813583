//! A whole decoder-only model. The architectures differ only in their [`Config`].
//!
//! Most programs want the [`Engine`](crate::Engine), which adds scheduling, sampling and text on top of this.
//!
//! ```
//! use ascend_llm::acl::{Device, DeviceSpec, Stream, ops};
//! use ascend_llm::checkpoint::Checkpoint;
//! use ascend_llm::model::{Batch, Model};
//!
//! let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe")?;
//! let tokenizer = checkpoint.tokenizer()?;
//! let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
//! let model = Model::load(&stream, &checkpoint, &mut |_done, _total| {})?;
//! let mut cache = model.new_cache(1)?;
//!
//! // A prompt with no past, in cache block 0. Only its last row is wanted.
//! let mut batch = Batch::new();
//! batch.push(&tokenizer.encode("The capital of France is")?, 0, &[0], 1);
//! let logits = model.logits(&model.forward(&batch, &mut cache)?)?;
//! let best = ops::arg_max(&logits)?.to_vec::<i32>()?[0];
//! assert_eq!(tokenizer.decode(&[best as u32])?, " Paris");
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod decoder;
mod draft;
mod memory;
mod reload;

use std::ops::Range;

pub use decoder::DecoderLayer;
pub(crate) use memory::StepSizes;

use self::draft::DraftHead;
use crate::acl::{Stream, Tensor, Workspaces};
use crate::checkpoint::{Checkpoint, Config};
use crate::error::ensure;
pub use crate::layers::{BLOCK_SIZE, Batch, Sharding};
use crate::layers::{
    Backdrop, CacheSize, Embedding, Head, LayerCache, Loader, Observer, Residual, RmsNorm, StateShape, Step,
};
use crate::weights::{Footprint, Slot, Slots};
use crate::{Error, Result};

/// A model's weights on one stream, or one rank's share of them.
#[derive(Debug)]
pub struct Model {
    backdrop: Backdrop,
    embed_tokens: Embedding,
    layers: Vec<DecoderLayer>,
    norm: RmsNorm,
    lm_head: Head,
    draft_head: Option<DraftHead>,
    /// The draft head's, unless the model's serves it.
    draft_backdrop: Option<Backdrop>,
    /// The memory of all those, in the order in which they asked for it.
    weights: Vec<Slot>,
    /// How many of them come before the draft head's.
    own_weights: usize,
    /// What the device wants for this model's calls.
    workspaces: Workspaces,
}

/// Every layer's keys and values or recurrent states, made by [`Model::new_cache`]. A block has the same number in each layer.
#[derive(Debug)]
pub struct KvCache {
    layers: Vec<LayerCache>,
    draft: Option<LayerCache>,
}

impl Model {
    /// Uploads the weights, calling `progress` with the bytes on the device so far and in all.
    ///
    /// # Errors
    /// Before any weight is read, if the model does not fit the device's free memory or its operators' limits.
    pub fn load(stream: &Stream, checkpoint: &Checkpoint, progress: &mut dyn FnMut(u64, u64)) -> Result<Self> {
        Self::load_with(Loader::new(stream, checkpoint)?, progress)
    }

    /// Like [`load`](Self::load) for one rank, which reads only its share of the files and waits for no other.
    ///
    /// Every rank must then call [`forward`](Self::forward) and [`logits`](Self::logits) with the same arguments, in
    /// the same order, each from a thread or process of its own. All get the whole result.
    ///
    /// # Errors
    /// Also if [`Sharding::check`] refuses the number of ranks.
    pub fn load_sharded(
        stream: &Stream,
        checkpoint: &Checkpoint,
        sharding: Sharding,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        Self::load_with(Loader::new(stream, checkpoint)?.sharded(Some(sharding))?, progress)
    }

    /// Allocates every tensor and reads none, to rehearse the model on a device that computes nothing.
    pub(crate) fn load_weightless(stream: &Stream, config: &Config, sharding: Option<Sharding>) -> Result<Self> {
        let mut no_progress = |_, _| {};
        Self::load_with(Loader::weightless(stream, config).sharded(sharding)?, &mut no_progress)
    }

    /// A model of only these `layers`, for an observer to feed.
    pub(crate) fn load_layers(loader: Loader, layers: Range<usize>) -> Result<Self> {
        Self::load_range(loader, layers, false, &mut |_, _| {})
    }

    /// A model with its draft head and no layers.
    pub(crate) fn load_draft_head(loader: Loader) -> Result<Self> {
        Self::load_range(loader, 0..0, true, &mut |_, _| {})
    }

    pub(crate) fn load_with(loader: Loader, progress: &mut dyn FnMut(u64, u64)) -> Result<Self> {
        let layers = 0..loader.config().num_layers;
        Self::load_range(loader, layers, true, progress)
    }

    /// With `drafts`, the draft head too, if the config has one.
    pub(crate) fn load_range(
        loader: Loader,
        layers: Range<usize>,
        drafts: bool,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let slots = Slots::over(&[]);
        let loader = loader.filling(&slots);
        let check = |footprint: &Footprint| {
            check_fit(&loader, footprint.allocated)?;
            let backdrop = Backdrop::new(&loader)?;
            let draft_backdrop = if drafts { DraftHead::own_backdrop(&loader)? } else { None };
            let mut workspaces = backdrop.probe(footprint)?;
            if let Some(draft_backdrop) = &draft_backdrop {
                workspaces = workspaces.max(draft_backdrop.probe(&Footprint::default())?);
            }
            Ok((workspaces, backdrop, draft_backdrop))
        };
        let load = |loader: &Loader| {
            let (own, own_weights) = (load_weights(loader, layers.clone())?, slots.to_vec().len());
            Ok((own, own_weights, if drafts { DraftHead::load(loader)? } else { None }))
        };
        let (
            (workspaces, backdrop, draft_backdrop),
            ((embed_tokens, layers, (norm, lm_head)), own_weights, draft_head),
        ) = loader.check_then_load(check, load, progress)?;
        loader.stream().release_cached_memory()?;
        Ok(Self {
            backdrop,
            embed_tokens,
            layers,
            norm,
            lm_head,
            draft_head,
            draft_backdrop,
            weights: slots.to_vec(),
            own_weights,
            workspaces,
        })
    }

    /// Its dimensions and options.
    pub fn config(&self) -> &Config {
        self.backdrop.config()
    }

    pub(crate) fn backdrop(&self) -> &Backdrop {
        &self.backdrop
    }

    /// The stream that it runs on.
    pub fn stream(&self) -> &Stream {
        self.backdrop.stream()
    }

    /// Allocates a cache of `blocks` blocks of [`BLOCK_SIZE`] tokens.
    ///
    /// For a model with linear attention it also holds a recurrent state for each block, since any may be a sequence's
    /// [first](Batch::push). A state is many times a block's size, so see [`new_cache_for`](Self::new_cache_for).
    pub fn new_cache(&self, blocks: usize) -> Result<KvCache> {
        self.new_cache_for(blocks, blocks)
    }

    /// Like [`new_cache`](Self::new_cache), for up to so many `sequences`, whose first blocks must be numbered below that.
    pub fn new_cache_for(&self, blocks: usize, sequences: usize) -> Result<KvCache> {
        self.allocate_cache(CacheSize { blocks, slots: sequences }, false)
    }

    /// If its slots are not `leased`, it checks that no batch rewinds a sequence.
    pub(crate) fn allocate_cache(&self, CacheSize { blocks, slots }: CacheSize, is_leased: bool) -> Result<KvCache> {
        let of_layer = |layer: &DecoderLayer| match StateShape::of(&self.backdrop).filter(|_| layer.is_recurrent()) {
            Some(shape) => LayerCache::recurrent(&self.backdrop, shape, slots, is_leased),
            None => LayerCache::paged(&self.backdrop, blocks),
        };
        let layers = self.layers.iter().map(of_layer).collect::<Result<_>>()?;
        let draft = self.has_draft_head().then(|| LayerCache::paged(self.draft_backdrop(), blocks)).transpose()?;
        Ok(KvCache { layers, draft })
    }

    /// The device memory that one cache block takes on this rank, over all layers that have keys and values.
    pub fn cache_block_bytes(&self) -> usize {
        self.paged_layers() * LayerCache::part_bytes(&self.backdrop).iter().sum::<usize>()
            + self.draft_block_parts().sum::<usize>()
    }

    /// Queues one forward pass, and returns the final hidden state, `[rows, hidden]`, of the rows that `batch` wants.
    /// The batch's keys and values are written to `cache`. Nothing waits for the device.
    pub fn forward(&self, batch: &Batch, cache: &mut KvCache) -> Result<Tensor> {
        self.run(&self.backdrop.step(batch)?, cache)
    }

    /// Like [`forward`](Self::forward), handing each intermediate to `observer`. From the last layer's attention on,
    /// those hold only the wanted rows.
    pub fn forward_observed(&self, batch: &Batch, cache: &mut KvCache, observer: &mut dyn Observer) -> Result<Tensor> {
        self.run(&self.backdrop.step(batch)?.observed_by(observer), cache)
    }

    pub(crate) fn run(&self, step: &Step, cache: &mut KvCache) -> Result<Tensor> {
        self.finish(step, self.run_to_last_mlp(step, cache, |_, _| Ok(()))?)
    }

    /// Calls `attended` with each layer's index and the residual stream, to which its attention is still to be added.
    fn run_to_last_mlp(
        &self,
        step: &Step,
        cache: &mut KvCache,
        mut attended: impl FnMut(usize, &Residual) -> Result<()>,
    ) -> Result<Residual<'_>> {
        ensure!(cache.layers.len() == self.layers.len(), "the KV cache was made by another model");
        cache.layers.iter_mut().chain(&mut cache.draft).try_for_each(|cache| cache.copy_resumed_blocks(step))?;
        let mut hidden = self.embed_tokens.start(step)?;
        for (index, (layer, cache)) in self.layers.iter().zip(&mut cache.layers).enumerate() {
            layer.attend(step, &mut hidden, cache)?;
            attended(index, &hidden)?;
            if index + 1 < self.layers.len() {
                layer.feed_forward(step, &mut hidden)?;
            }
        }
        Ok(hidden)
    }

    /// Past the last attention no row affects another, so those that nobody wants can go.
    fn finish<'a>(&'a self, step: &Step, mut hidden: Residual<'a>) -> Result<Tensor> {
        if !step.wants_results() {
            return self.no_rows();
        }
        hidden.keep_wanted_rows(step)?;
        if let Some(last) = self.layers.last() {
            last.feed_forward(step, &mut hidden)?;
        }
        hidden.normed(step, &self.norm)
    }

    fn no_rows(&self) -> Result<Tensor> {
        Ok(Tensor::empty(self.stream(), &[0, self.config().hidden_size], self.backdrop.dtype())?)
    }

    /// Queues the output head: `[rows, hidden]` to `[rows, vocabulary]`, in the model's dtype.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        if hidden.is_empty() {
            return Ok(Tensor::empty(self.stream(), &[0, self.config().vocab_size], hidden.dtype())?);
        }
        self.lm_head.forward(hidden)
    }

    /// Like [`logits`](Self::logits) of at least one row, for this rank's share of the vocabulary and with no collective.
    pub(crate) fn own_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.lm_head.own_logits(hidden)
    }
}

fn load_weights(loader: &Loader, layers: Range<usize>) -> Result<(Embedding, Vec<DecoderLayer>, (RmsNorm, Head))> {
    let embed_tokens = Embedding::load(loader)?;
    let load_layer = |index| {
        loader.stream().check_abort()?;
        DecoderLayer::load(loader, index)
    };
    let layers = layers.map(load_layer).collect::<Result<_>>()?;
    let head = load_head(loader, Some(&embed_tokens))?;
    Ok((embed_tokens, layers, head))
}

/// The final norm and the output head, which shares the memory of `embedding` if the model ties them.
pub(crate) fn load_head(loader: &Loader, embedding: Option<&Embedding>) -> Result<(RmsNorm, Head)> {
    Ok((RmsNorm::from_spec(loader, &loader.spec().norm)?, Head::load(loader, embedding)?))
}

fn check_fit(loader: &Loader, weights: usize) -> Result<()> {
    let device = loader.stream().device();
    let (tables, free) = (Backdrop::table_bytes(loader), device.memory()?.free);
    if weights.saturating_add(tables) <= free {
        return Ok(());
    }
    let [weights_gb, tables_gb, free_gb] = [weights, tables, free].map(|bytes| bytes as f64 / 1e9);
    let share = loader.communicator().map_or(String::new(), |all| format!(" on each of {} ranks", all.ranks()));
    let fix = if weights <= free { "lower --max-model-len" } else { "use more cards with --tp, or a smaller model" };
    Err(Error::Unsupported(format!(
        "the model's weights take {weights_gb:.3} GB{share} and its rotary tables {tables_gb:.3} GB, but the device \
         {device} has {free_gb:.3} GB free; free some, or {fix}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acl::{Device, Operator, faulty};
    use crate::checkpoint::{IntType, Overrides};

    #[test]
    fn a_weightless_model_allocates_what_a_loaded_one_does() {
        let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe").unwrap();
        let bytes = |load: &dyn Fn(&Stream) -> Result<Model>| {
            let instance = acl_cpu::Instance::new(acl_cpu::Options::default());
            let _model = load(&Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap()).unwrap();
            instance.counters().bytes_in_use
        };
        let weightless = bytes(&|stream| Model::load_weightless(stream, checkpoint.config(), None));
        assert_eq!(weightless, bytes(&|stream| Model::load(stream, &checkpoint, &mut |_, _| {})));
    }

    #[test]
    fn the_rotary_tables_count_towards_the_fit() {
        let mut config = Checkpoint::open("test-data/tiny-qwen3-moe").unwrap().config().clone();
        config.max_context = 1 << 20;
        let device = Device::on_cpu(&acl_cpu::Instance::new(acl_cpu::Options::default().memory(256 << 20))).unwrap();
        let error = Model::load_weightless(&Stream::new(&device).unwrap(), &config, None).unwrap_err().to_string();
        assert!(error.contains("rotary tables 0.537 GB") && error.ends_with("lower --max-model-len"), "{error}");
    }

    #[test]
    fn a_form_that_is_refused_or_wrong_is_named_before_any_weight_is_uploaded() {
        let overrides = Overrides { quantize: Some(IntType::Int4), ..Overrides::default() };
        let checkpoint = Checkpoint::open_with("test-data/tiny-qwen3-moe", &overrides).unwrap();
        for (device, words) in [
            (
                faulty::lacking(&[Operator::WeightQuantBatchMatmulV2]),
                ["0.self_attn.q_proj (int4", "aclnnWeightQuantBatch"],
            ),
            (faulty::idle::<0>(Operator::WeightQuantBatchMatmulV2), ["0.self_attn.q_proj (int4", "multiplies wrongly"]),
            (faulty::no_weight_only_experts(), ["experts.0.gate_proj (int4", "aclnnGroupedMatmulV4"]),
        ] {
            let loaded = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| panic!("uploaded"));
            let error = loaded.unwrap_err().to_string();
            assert!(words.iter().all(|words| error.contains(words)) && error.contains("groups of 32"), "{error}");
        }
    }
}
