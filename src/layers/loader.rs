//! Moves one rank's share of a checkpoint's tensors to the device, joining and converting them on the way.

use std::cell::{Cell, RefCell};

use super::embedding::Embedding;
use super::sharding::{Layout, Sharding, Share};
use crate::Result;
use crate::acl::{Communicator, DType, Stream, Tensor, Writer};
use crate::checkpoint::{Checkpoint, Config, FloatType, Weights};

/// Elements converted at a time, when a tensor is not stored in the model's dtype.
const CONVERSION_CHUNK: usize = 1 << 16;

type Progress<'a> = Box<dyn FnMut(u64) + 'a>;

/// A stored tensor's name, and the share to take of each of its axes.
pub(super) type Slice = (String, Vec<Share>);

/// Reads one checkpoint's weights onto one stream, straight from the mapped files.
pub struct Loader<'a> {
    stream: &'a Stream,
    config: &'a Config,
    /// `None` if tensors are only allocated.
    weights: Option<&'a Weights>,
    dtype: DType,
    layout: Layout,
    communicator: Option<Communicator>,
    bytes_loaded: Cell<u64>,
    progress: RefCell<Progress<'a>>,
}

impl<'a> Loader<'a> {
    /// Prepares to load; nothing is read yet.
    pub fn new(stream: &'a Stream, checkpoint: &'a Checkpoint) -> Result<Self> {
        // The header is believed over config.json, which some releases get wrong.
        let stored = checkpoint.weights().get("model.embed_tokens.weight")?.float_type()?;
        Ok(Self::over(stream, checkpoint.config(), Some(checkpoint.weights()), stored))
    }

    /// A loader that allocates every tensor and leaves it unwritten, for a device that computes nothing.
    pub(crate) fn weightless(stream: &'a Stream, config: &'a Config) -> Self {
        Self::over(stream, config, None, config.dtype)
    }

    fn over(stream: &'a Stream, config: &'a Config, weights: Option<&'a Weights>, stored: FloatType) -> Self {
        Self {
            stream,
            config,
            weights,
            // Attention has no f32 kernel.
            dtype: if stored == FloatType::F16 { DType::F16 } else { DType::Bf16 },
            layout: Layout::whole(config),
            communicator: None,
            bytes_loaded: Cell::new(0),
            progress: RefCell::new(Box::new(drop)),
        }
    }

    /// Makes the layers take only this rank's share, and sum their results over all ranks.
    pub(crate) fn sharded(self, sharding: Option<Sharding>) -> Result<Self> {
        let Some(sharding) = sharding else { return Ok(self) };
        let (layout, communicator) = Layout::of(self.config, sharding)?;
        Ok(Self { layout, communicator, ..self })
    }

    /// Calls `progress` as tensors are filled, with how many of the [`weight_bytes`](Self::weight_bytes) are done.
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

    /// The dtype of weights and activations: f16 for an f16 checkpoint, else bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// `None` for a rank that is alone.
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.communicator.as_ref()
    }

    pub(super) fn is_weightless(&self) -> bool {
        self.weights.is_none()
    }

    /// Uploads the tensor called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.joined(shape, [(name.into(), shape.iter().copied().map(Share::all).collect())])
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.weights.is_some_and(|weights| weights.contains(name))
    }

    /// Whether the linear module at `path` has a bias.
    pub(super) fn has_bias(&self, path: &str) -> bool {
        match self.weights {
            Some(weights) => weights.contains(&format!("{path}.bias")),
            None if path.contains(".self_attn.") => self.config.attention_bias,
            None => self.config.mlp_bias && path.ends_with("_proj"),
        }
    }

    /// The device memory that this rank's share of the whole model's weights takes.
    pub(crate) fn weight_bytes(&self) -> usize {
        let Layout { heads, kv_heads, mlp_width, experts, expert_width, vocab } = self.layout;
        let (config, hidden) = (self.config, self.config.hidden_size);
        // `outputs` columns computed from the hidden state, and `inputs` of them projected back to it.
        let there_and_back = |outputs: usize, inputs: Share, bias: bool| {
            let biases = outputs + if inputs.start == 0 { hidden } else { 0 };
            (outputs + inputs.len) * hidden + usize::from(bias) * biases
        };
        let qkv_width = (heads.len + 2 * kv_heads.len) * config.head_dim;
        let attention = there_and_back(qkv_width, heads.times(config.head_dim), config.attention_bias);
        let norms = 2 * hidden + usize::from(config.qk_norm) * 2 * config.head_dim;
        let dense = there_and_back(2 * mlp_width.len, mlp_width, config.mlp_bias);
        let sparse = (experts.whole + experts.len * 3 * expert_width.len) * hidden;
        let layers = (0..config.num_layers).map(|layer| if config.is_sparse(layer) { sparse } else { dense });
        let vocab_rows = Embedding::rows(vocab) + if config.tie_word_embeddings { 0 } else { vocab.len };
        let elements = layers.fold((vocab_rows + 1) * hidden, |sum, mlp| sum.saturating_add(attention + norms + mlp));
        elements.saturating_mul(self.dtype.size())
    }

    /// One tensor of `shape` that holds the slices one after another.
    pub(super) fn joined(&self, shape: &[usize], slices: impl IntoIterator<Item = Slice>) -> Result<Tensor> {
        self.padded(shape, slices, 0)
    }

    /// Like [`joined`](Self::joined), with zeros in the last `padding` entries of the first axis.
    pub(super) fn padded(
        &self,
        shape: &[usize],
        slices: impl IntoIterator<Item = Slice>,
        padding: usize,
    ) -> Result<Tensor> {
        let tensor = Tensor::resident(self.stream, shape, self.dtype)?;
        let Some(weights) = self.weights else { return Ok(tensor) };
        let mut writer = Writer::new(&tensor)?;
        for (name, shares) in slices {
            let stored = weights.get_shaped(&name, &shares.iter().map(|share| share.whole).collect::<Vec<_>>())?;
            let stored_type = match stored.float_type()? {
                FloatType::Bf16 => DType::Bf16,
                FloatType::F16 => DType::F16,
                FloatType::F32 => DType::F32,
            };
            for_each_run(stored.bytes(), &shares, &mut |run| self.convert(run, stored_type, &mut writer))?;
            self.advance(shares.iter().map(|share| share.range().len()).product());
        }
        if padding > 0 {
            let zeros = padding * shape[1..].iter().product::<usize>();
            writer.put(&vec![0; zeros * self.dtype.size()])?;
            self.advance(zeros);
        }
        writer.finish()?;
        Ok(tensor)
    }

    fn convert(&self, bytes: &[u8], stored_type: DType, writer: &mut Writer) -> Result<()> {
        if stored_type == self.dtype {
            return Ok(writer.put(bytes)?);
        }
        for chunk in bytes.chunks(CONVERSION_CHUNK * stored_type.size()) {
            writer.put(&self.dtype.encode(&stored_type.decode(chunk)))?;
        }
        Ok(())
    }

    fn advance(&self, elements: usize) {
        self.bytes_loaded.set(self.bytes_loaded.get() + (elements * self.dtype.size()) as u64);
        (self.progress.borrow_mut())(self.bytes_loaded.get());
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
