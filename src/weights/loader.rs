//! Takes the modules that layers ask for through the stages of loading.

use std::cell::RefCell;
use std::rc::Rc;

use super::fast::FastPaths;
use super::footprint::Footprint;
use super::int_format::Widening;
use super::lookup::Lookup;
use super::piece::Part;
use super::sharding::{Sharding, Share, Shares};
use super::slots::{Purpose, Slots};
use super::stack::{Stack, Storage};
use super::upload::{Fill, Upload};
use super::weight::Weight;
use crate::Result;
use crate::acl::{Communicator, DType, Device, Layout, Stream, Tensor};
use crate::checkpoint::draft::Eagle3Config;
use crate::checkpoint::spec::{ExpertsSpec, ModelSpec};
use crate::checkpoint::{Checkpoint, Config, FloatType, Weights};
use crate::tuner::Tuner;

type Progress<'a> = Box<dyn FnMut(usize) + 'a>;

/// Reads one checkpoint's weights onto one stream, straight from the mapped files.
pub struct Loader<'a> {
    stream: &'a Stream,
    /// `None` if only the layers keep their tensors.
    slots: Option<Rc<Slots>>,
    spec: ModelSpec,
    lookup: Lookup<'a>,
    /// `None` if tensors are only allocated.
    files: Option<&'a Weights>,
    dtype: DType,
    shares: Shares,
    communicator: Option<Communicator>,
    /// Whether layers use a kernel that its trial shows to be wrong, so that a validation can say where that tells.
    pub(crate) keeps_wrong_kernels: bool,
    tuner: Tuner,
    /// What the device has shown of them. Without it, only their plain twins are used.
    pub(super) fast_paths: Option<Rc<FastPaths>>,
    /// Of what has been loaded so far.
    footprint: RefCell<Footprint>,
    progress: RefCell<Progress<'a>>,
}

impl<'a> Loader<'a> {
    /// Prepares to load; nothing is read yet.
    pub fn new(stream: &'a Stream, checkpoint: &'a Checkpoint) -> Result<Self> {
        Ok(Self::over(
            stream,
            checkpoint.config(),
            checkpoint.has_weights().then_some(checkpoint),
            checkpoint.float_type(),
        ))
    }

    /// A loader that allocates every tensor and leaves it unwritten, for a device that computes nothing.
    pub(crate) fn weightless(stream: &'a Stream, config: &'a Config) -> Self {
        Self::over(stream, config, None, config.compute_type(config.dtype))
    }

    fn over(stream: &'a Stream, config: &'a Config, checkpoint: Option<&'a Checkpoint>, stored: FloatType) -> Self {
        Self {
            stream,
            slots: None,
            spec: config.spec(),
            lookup: Lookup::new(config, checkpoint),
            files: checkpoint.map(Checkpoint::weights),
            // Attention has no f32 kernel.
            dtype: if stored == FloatType::F16 { DType::F16 } else { DType::Bf16 },
            shares: Shares::whole(config),
            communicator: None,
            keeps_wrong_kernels: false,
            tuner: Tuner::default(),
            fast_paths: Some(Rc::new(FastPaths::of(stream))),
            footprint: RefCell::default(),
            progress: RefCell::new(Box::new(drop)),
        }
    }

    /// Makes the layers take only this rank's share, and sum their results over all ranks.
    pub(crate) fn sharded(self, sharding: Option<Sharding>) -> Result<Self> {
        let Some(sharding) = sharding else { return Ok(self) };
        let (shares, communicator) = Shares::of(self.config(), sharding)?;
        Ok(Self { shares, communicator, ..self })
    }

    /// Leaves the choices that depend on speed to `tuner`. Otherwise they are fixed.
    pub(crate) fn tuned_by(self, tuner: Tuner) -> Self {
        Self { tuner, ..self }
    }

    pub(crate) fn tuner(&self) -> &Tuner {
        &self.tuner
    }

    /// A loader like this one that keeps at most so many `tokens` of the embedding and the head.
    pub(crate) fn with_vocabulary(&self, tokens: usize) -> Self {
        let mut shares = self.shares;
        shares.vocab.len = shares.vocab.len.min(tokens);
        let fresh = Self::over(self.stream, self.config(), self.lookup.checkpoint, self.config().dtype);
        Self {
            dtype: self.dtype,
            shares,
            communicator: self.communicator.clone(),
            keeps_wrong_kernels: self.keeps_wrong_kernels,
            tuner: self.tuner.clone(),
            fast_paths: self.fast_paths.clone(),
            ..fresh
        }
    }

    /// Runs `load` with a loader of the model's EAGLE3 `head`, which divides `vocabulary` tokens among the ranks. What
    /// that loads counts as this one's.
    pub(crate) fn for_head<T>(
        &self,
        head: &Eagle3Config,
        vocabulary: usize,
        load: impl FnOnce(&Loader) -> Result<T>,
    ) -> Result<T> {
        let (checkpoint, mut progress) =
            (self.lookup.checkpoint.and_then(Checkpoint::eagle3), self.progress.borrow_mut());
        let loader = Loader {
            slots: self.slots.clone(),
            spec: head.spec().model,
            files: self.files.and(checkpoint).map(Checkpoint::weights),
            dtype: self.dtype,
            shares: self.shares.of_head(&head.layer, vocabulary),
            communicator: self.communicator.clone(),
            keeps_wrong_kernels: self.keeps_wrong_kernels,
            tuner: self.tuner.clone(),
            fast_paths: self.fast_paths.clone(),
            footprint: self.footprint.take().into(),
            progress: RefCell::new(Box::new(&mut **progress)),
            ..Loader::over(self.stream, &head.layer, checkpoint, head.layer.dtype)
        };
        let loaded = load(&loader);
        self.footprint.swap(&loader.footprint);
        loaded
    }

    /// The device memory of all that it has loaded, whether or not that is still there.
    pub(crate) fn loaded_bytes(&self) -> usize {
        self.footprint.borrow().bytes
    }

    /// Makes the layers take `shares`, with no ties to other ranks and no trials on the device: for loading over the
    /// weights of layers that have had them.
    pub(crate) fn with_shares(self, shares: Shares) -> Self {
        Self { shares, fast_paths: None, ..self }
    }

    /// Puts the weights into `slots`.
    pub(crate) fn filling(self, slots: &Rc<Slots>) -> Self {
        Self { slots: Some(slots.clone()), ..self }
    }

    /// Allocates every tensor as the checkpoint needs it, and writes none.
    pub(crate) fn without_values(self) -> Self {
        Self { files: None, ..self }
    }

    /// A loader that allocates on `nowhere` what this one would, and reads no values.
    pub(crate) fn dry_run<'b>(&'b self, nowhere: &'b Stream) -> Loader<'b> {
        Loader {
            files: None,
            dtype: self.dtype,
            shares: self.shares,
            keeps_wrong_kernels: self.keeps_wrong_kernels,
            tuner: self.tuner.clone(),
            fast_paths: self.fast_paths.clone(),
            ..Loader::over(nowhere, self.config(), self.lookup.checkpoint, self.config().dtype)
        }
    }

    /// Runs `load` twice: first on a device that holds nothing, to give `check` its footprint, and then for real.
    /// `progress` is told how many bytes are done, of how many.
    pub(crate) fn check_then_load<Checked, Loaded>(
        &self,
        check: impl FnOnce(&Footprint) -> Result<Checked>,
        load: impl Fn(&Loader) -> Result<Loaded>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<(Checked, Loaded)> {
        let nowhere = Stream::new(&Device::without_memory()?)?;
        let dry_run = self.dry_run(&nowhere);
        let (_weights, memory) = (load(&dry_run)?, nowhere.device().memory()?);
        let mut footprint = dry_run.footprint.take();
        footprint.allocated = memory.total - memory.free;
        // `plan` loads several cut-down models, whose figures would mislead.
        if !self.is_weightless() && self.communicator().is_none_or(|all| all.rank() == 0) {
            footprint.warn_if_widened(self.dtype, self.communicator.is_some());
        }
        let checked = check(&footprint)?;

        let (mut done, total) = (0u64, footprint.bytes as u64);
        let advance: Progress = Box::new(move |bytes| {
            done = done.saturating_add(bytes as u64);
            progress(done, total);
        });
        let (communicator, progress) = (self.communicator.clone(), RefCell::new(advance));
        let loaded = load(&Loader {
            stream: self.stream,
            slots: self.slots.clone(),
            files: self.files,
            communicator,
            progress,
            ..dry_run
        })?;
        Ok((checked, loaded))
    }

    /// The stream that the weights go to.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The model's dimensions and options.
    pub fn config(&self) -> &'a Config {
        self.lookup.config
    }

    pub(crate) fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// The dtype of weights and activations: f16 if the files hold that and the config names no other, else bf16.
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
        self.files.is_none()
    }

    /// Uploads the tensor called `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.tensor_as(name, shape, self.dtype)
    }

    pub(crate) fn tensor_as(&self, name: &str, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let purpose = if name.ends_with(".bias") { Purpose::Bias } else { Purpose::Floats };
        self.filled_for(purpose, shape, dtype, |fill| {
            fill.tensor(name, &shape.iter().copied().map(Share::all).collect::<Vec<_>>(), None)
        })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.lookup.has(name)
    }

    /// A float tensor of `shape`, whose elements `write` gives in order. Without weights, that is not called.
    pub(crate) fn filled(
        &self,
        shape: &[usize],
        dtype: DType,
        write: impl FnOnce(&mut Fill) -> Result<()>,
    ) -> Result<Tensor> {
        self.filled_for(Purpose::Floats, shape, dtype, write)
    }

    fn filled_for(
        &self,
        purpose: Purpose,
        shape: &[usize],
        dtype: DType,
        write: impl FnOnce(&mut Fill) -> Result<()>,
    ) -> Result<Tensor> {
        let tensor = self.upload(dtype, Layout::Nd, |upload| upload.filled(purpose, shape, write))?;
        self.footprint.borrow_mut().add_bytes(tensor.len() * dtype.size());
        Ok(tensor)
    }

    /// The fewest weights whose outputs, side by side, are those of `parts`.
    pub(crate) fn weights(&self, parts: &[Part], inputs: Share) -> Result<Vec<Weight>> {
        self.stacks(parts, inputs)?.iter().map(|stack| self.weight(stack)).collect()
    }

    /// Whether `parts` become a single weight.
    pub(crate) fn fuses(&self, parts: &[Part], inputs: Share) -> Result<bool> {
        Ok(self.stacks(parts, inputs)?.len() == 1)
    }

    /// These shares of the experts, of each module's outputs and of its inputs, as one weight.
    pub(crate) fn experts(&self, spec: &ExpertsSpec, [experts, outputs, inputs]: [Share; 3]) -> Result<Weight> {
        let modules = experts.range().flat_map(|expert| spec.modules(expert));
        let pieces = modules.map(|module| self.lookup.piece(Part { module, outputs, order: None }));
        self.weight(&Stack::of_experts(pieces.collect::<Result<_>>()?, inputs, experts.len))
    }

    /// `[outputs, inputs]` in the model's dtype however it is stored, for a matrix that is used head by head.
    pub(crate) fn per_head_matrix(&self, part: Part) -> Result<Tensor> {
        let (inputs, storage) = (Share::all(part.module.shape[1]), Storage::Float(Some(Widening::PerHead)));
        let stack = Stack { pieces: vec![self.lookup.piece(part)?], storage, inputs, experts: None };
        self.load(&stack, Layout::Nd, |upload| upload.floats(&stack))
    }

    /// The biases of `parts` side by side, if any has one. A sum over ranks must hold a bias once, so it goes with the
    /// first input column.
    pub(crate) fn bias(&self, parts: &[Part], inputs: Share) -> Result<Option<Tensor>> {
        if inputs.start > 0 || !parts.iter().any(|part| self.lookup.has_bias(&part.module)) {
            return Ok(None);
        }
        let bias =
            self.filled_for(Purpose::Bias, &[parts.iter().map(|part| part.outputs.len).sum()], self.dtype, |fill| {
                parts.iter().try_for_each(|Part { module, outputs, order }| {
                    if !self.lookup.has_bias(module) {
                        return fill.zeros(outputs.len);
                    }
                    fill.tensor(&module.bias_name(), &[*outputs], order.as_deref())?;
                    fill.zeros(outputs.len - outputs.range().len())
                })
            });
        bias.map(Some)
    }

    fn stacks(&self, parts: &[Part], inputs: Share) -> Result<Vec<Stack<'a>>> {
        let pieces = parts.iter().map(|part| self.lookup.piece(part.clone()));
        Ok(Stack::fused(pieces.collect::<Result<_>>()?, inputs))
    }

    fn weight(&self, stack: &Stack) -> Result<Weight> {
        self.load(stack, self.layout_of(stack)?, |upload| upload.weight(stack))
    }

    fn load<T>(&self, stack: &Stack, layout: Layout, run: impl FnOnce(Upload) -> Result<T>) -> Result<T> {
        let loaded = self.upload(self.dtype, layout, run)?;
        self.footprint.borrow_mut().add(stack, self.dtype);
        Ok(loaded)
    }

    fn upload<T>(&self, dtype: DType, layout: Layout, run: impl FnOnce(Upload) -> T) -> T {
        run(Upload {
            stream: self.stream,
            slots: self.slots.as_deref(),
            dtype,
            layout,
            files: self.files,
            progress: &mut *self.progress.borrow_mut(),
        })
    }
}
