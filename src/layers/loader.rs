//! Moves a checkpoint's tensors to the device, joining and converting them on the way.

use std::cell::{Cell, RefCell};

use crate::Result;
use crate::acl::{DType, Stream, Tensor, Writer};
use crate::checkpoint::{Checkpoint, Config, FloatType, StoredTensor};

/// Elements converted at a time, when a tensor is not stored in the model's dtype.
const CONVERSION_CHUNK: usize = 1 << 16;

type Progress<'a> = Box<dyn FnMut(u64) + 'a>;

/// Reads one checkpoint's weights onto one stream, straight from the mapped files.
pub struct Loader<'a> {
    stream: &'a Stream,
    checkpoint: &'a Checkpoint,
    dtype: DType,
    bytes_read: Cell<u64>,
    progress: RefCell<Progress<'a>>,
}

impl<'a> Loader<'a> {
    /// Prepares to load; nothing is read yet.
    pub fn new(stream: &'a Stream, checkpoint: &'a Checkpoint) -> Result<Self> {
        // The header is believed over config.json, which some releases get wrong. Attention has no f32 kernel.
        let dtype = match checkpoint.weights().get("model.embed_tokens.weight")?.float_type()? {
            FloatType::F16 => DType::F16,
            _ => DType::Bf16,
        };
        Ok(Self { stream, checkpoint, dtype, bytes_read: Cell::new(0), progress: RefCell::new(Box::new(drop)) })
    }

    /// Calls `progress` after each stored tensor, with the bytes read so far.
    pub(crate) fn on_progress(self, progress: impl FnMut(u64) + 'a) -> Self {
        Self { progress: RefCell::new(Box::new(progress)), ..self }
    }

    /// The stream that the weights go to.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The model's dimensions and options.
    pub fn config(&self) -> &'a Config {
        self.checkpoint.config()
    }

    /// The dtype of weights and activations: f16 for an f16 checkpoint, else bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Uploads the tensor called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.joined(shape, [(name, shape)])
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.checkpoint.weights().contains(name)
    }

    /// The device memory that all of the checkpoint's weights will take.
    pub(crate) fn total_device_bytes(&self) -> Result<usize> {
        let weights = self.checkpoint.weights();
        weights.names().map(|name| Ok(weights.get(name)?.shape().iter().product::<usize>() * self.dtype.size())).sum()
    }

    /// One tensor of `shape` that holds the named parts, each with its own stored shape, one after another.
    pub(super) fn joined(
        &self,
        shape: &[usize],
        parts: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[usize]>)>,
    ) -> Result<Tensor> {
        let tensor = Tensor::resident(self.stream, shape, self.dtype)?;
        let mut writer = Writer::new(&tensor)?;
        for (name, shape) in parts {
            self.copy(&self.checkpoint.weights().get_shaped(name.as_ref(), shape.as_ref())?, &mut writer)?;
        }
        writer.finish()?;
        Ok(tensor)
    }

    fn copy(&self, stored: &StoredTensor, writer: &mut Writer) -> Result<()> {
        let stored_type = match stored.float_type()? {
            FloatType::Bf16 => DType::Bf16,
            FloatType::F16 => DType::F16,
            FloatType::F32 => DType::F32,
        };
        if stored_type == self.dtype {
            writer.put(stored.bytes())?;
        } else {
            for chunk in stored.bytes().chunks(CONVERSION_CHUNK * stored_type.size()) {
                writer.put(&self.dtype.encode(&stored_type.decode(chunk)))?;
            }
        }
        self.bytes_read.set(self.bytes_read.get() + stored.bytes().len() as u64);
        (self.progress.borrow_mut())(self.bytes_read.get());
        Ok(())
    }
}
