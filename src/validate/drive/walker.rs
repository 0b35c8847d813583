//! Runs a model with one layer on the device at a time, so that it may be larger than the device.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;

use crate::acl::Tensor;
use crate::checkpoint::spec::LayerSpec;
use crate::layers::{BLOCK_SIZE, Backdrop, Batch, Embedding, LayerCache, Observer, Residual, Shard, Step};
use crate::model::{DecoderLayer, load_head};
use crate::validate::tap::{LOGITS, Mode, STATE, state_steps};
use crate::weights::Loader;
use crate::{Error, Result};

/// What is on the device at one time, in the model's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Embedding,
    Layer(usize),
    /// With the final norm.
    Head,
}

impl Stage {
    /// Those of a model of so many `layers`.
    pub(crate) fn all(layers: usize) -> impl Iterator<Item = Self> {
        [Self::Embedding].into_iter().chain((0..layers).map(Self::Layer)).chain([Self::Head])
    }
}

/// Which parts of a model to run, and on what.
pub(crate) struct Route<'a> {
    pub(crate) token_ids: &'a [u32],
    /// The number of tokens in each forward pass.
    pub(crate) steps: &'a [usize],
    /// After a gap, the run starts again from the visitor's input.
    pub(crate) stages: BTreeSet<Stage>,
    /// Those that first run in isolation too.
    pub(crate) isolated: BTreeSet<Stage>,
    /// Whether a layer's last addition goes through the next stage's fused norm, as in the engine. If not, a stage's
    /// operator calls are all its own.
    pub(crate) fuses_stages: bool,
    /// The first step that goes through the head.
    pub(crate) logits_from: usize,
}

/// One step in one run.
pub(crate) struct Pass {
    pub(crate) mode: Mode,
    pub(crate) tokens: Range<usize>,
}

/// Follows a walk. By default it changes nothing.
pub(crate) trait Visitor {
    /// The operator calls from here on belong to `module` in step number `step`.
    fn enter(&mut self, _stage: Stage, _module: &str, _step: usize) {}

    /// The values of the tap `name`, for a run that starts there.
    fn input(&mut self, _mode: Mode, name: &str, _tokens: Range<usize>) -> Result<Vec<f32>> {
        Err(Error::InvalidInput(format!("a run cannot start at {name} without a reference")))
    }

    /// Whether to call [`tap`](Self::tap). Showing a tap can take operator calls that the engine does not make.
    fn wants_taps(&self) -> bool {
        false
    }

    /// Returns the tensor to carry on with.
    fn tap(&mut self, _pass: Pass, _name: &str, _shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    /// Whether to call [`state`](Self::state) with the recurrent state called `name`.
    fn wants_state(&self, _name: &str) -> bool {
        false
    }

    /// Sees a state as `[1, heads, value width, key width]`. The `pass` has its row in place of tokens.
    fn state(&mut self, _pass: Pass, _name: &str, _shard: Option<Shard>, _state: &Tensor) -> Result<()> {
        Ok(())
    }

    /// Sees this rank's term of a sum over ranks, just before the sum is a tap.
    fn term(&mut self, _term: &Tensor) -> Result<()> {
        Ok(())
    }

    /// May run a layer in a way of its own, before that runs in isolation.
    fn isolate(&mut self, _backdrop: &Backdrop, _layer: &DecoderLayer, _spec: &LayerSpec) -> Result<()> {
        Ok(())
    }

    /// Sees one step's logits, `[tokens, vocabulary]`.
    fn logits(&mut self, _logits: &Tensor) -> Result<()> {
        Ok(())
    }

    /// The stage has run, and is about to be unloaded.
    fn leave(&mut self, _stage: Stage) {}
}

pub(crate) fn walk(loader: &Loader, route: &Route, visitor: &mut dyn Visitor) -> Result<()> {
    let (backdrop, spec) = (&Backdrop::new(loader)?, loader.spec());
    let (visitor, mode) = (&RefCell::new(visitor), &Cell::new(Mode::Accumulated));
    let starts = route.steps.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len)));
    let tokens: Vec<_> = starts.zip(route.steps).map(|(start, len)| start..start + len).collect();
    // Backwards, so that a kernel that ignores the block table is caught.
    let blocks: Vec<_> = (0..route.token_ids.len().div_ceil(BLOCK_SIZE) as u32).rev().collect();

    let mut observers: Vec<_> = tokens.iter().map(|tokens| StepObserver { visitor, mode, tokens }).collect();
    let show_term = |term: &Tensor| visitor.borrow_mut().term(term);
    let mut steps = Vec::new();
    for (number, observer) in observers.iter_mut().enumerate() {
        let (mut batch, tokens) = (Batch::new(), observer.tokens);
        batch.push(&route.token_ids[tokens.clone()], tokens.start, &blocks, tokens.len());
        // Looking up a step's rotary angles counts as part of embedding it.
        visitor.borrow_mut().enter(Stage::Embedding, &spec.embedding_path, number);
        let step = backdrop.step(&batch)?;
        steps.push(if visitor.borrow().wants_taps() {
            step.observed_by(observer).showing_terms(&show_term)
        } else {
            step
        });
    }
    let walker = Walker { loader, backdrop, route, visitor, mode, tokens: &tokens, steps, blocks: blocks.len() };

    // The accumulated run's residual stream in each step.
    let mut carried = Vec::new();
    for &stage in &route.stages {
        loader.stream().release_cached_memory()?;
        carried = match stage {
            Stage::Embedding => walker.embedding()?,
            Stage::Layer(index) => walker.layer(index, carried)?,
            Stage::Head => walker.head(carried)?,
        };
        visitor.borrow_mut().leave(stage);
    }
    Ok(())
}

/// Tells the visitor which pass a tap is of.
struct StepObserver<'a, 'v> {
    visitor: &'a RefCell<&'v mut dyn Visitor>,
    mode: &'a Cell<Mode>,
    tokens: &'a Range<usize>,
}

impl StepObserver<'_, '_> {
    fn visit(&self, name: &str, shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        let pass = Pass { mode: self.mode.get(), tokens: self.tokens.clone() };
        self.visitor.borrow_mut().tap(pass, name, shard, tensor)
    }
}

impl Observer for StepObserver<'_, '_> {
    fn tap(&mut self, name: &str, tensor: Tensor) -> Result<Tensor> {
        self.visit(name, None, tensor)
    }

    fn tap_shard(&mut self, name: &str, shard: Shard, tensor: Tensor) -> Result<Tensor> {
        self.visit(name, Some(shard), tensor)
    }
}

/// The residual stream in each step.
type Hidden<'a> = Vec<Residual<'a>>;

struct Walker<'a, 'l, 'v> {
    loader: &'a Loader<'l>,
    backdrop: &'a Backdrop,
    route: &'a Route<'a>,
    visitor: &'a RefCell<&'v mut dyn Visitor>,
    mode: &'a Cell<Mode>,
    tokens: &'a [Range<usize>],
    steps: Vec<Step<'a>>,
    blocks: usize,
}

impl<'a> Walker<'a, '_, '_> {
    fn embedding(&self) -> Result<Hidden<'a>> {
        let embedding = Embedding::load(self.loader)?;
        self.in_each_mode(Stage::Embedding, Vec::new(), |_| {
            let steps = self.steps.iter().enumerate().map(|(number, step)| {
                self.enter(Stage::Embedding, &self.loader.spec().embedding_path, number);
                embedding.start(step)
            });
            steps.collect()
        })
    }

    fn layer(&self, index: usize, carried: Hidden<'a>) -> Result<Hidden<'a>> {
        let (stage, specs) = (Stage::Layer(index), &self.loader.spec().layers);
        let (layer, spec) = (DecoderLayer::load(self.loader, index)?, &specs[index]);
        if self.route.isolated.contains(&stage) {
            self.visitor.borrow_mut().isolate(self.backdrop, &layer, spec)?;
        }
        let next = if index + 1 < specs.len() { Stage::Layer(index + 1) } else { Stage::Head };
        self.in_each_mode(stage, carried, |inputs| {
            let continues = self.mode.get() == Mode::Accumulated && self.route.stages.contains(&next);
            let mut cache = LayerCache::new(self.backdrop, self.blocks)?;
            let mut outputs = Vec::new();
            for (number, (step, mut hidden)) in self.steps.iter().zip(inputs).enumerate() {
                self.enter(stage, spec.mixer.path(), number);
                layer.attend(step, &mut hidden, &mut cache)?;
                self.show_state(spec, number, &cache)?;
                self.enter(stage, spec.mlp.path(), number);
                layer.feed_forward(step, &mut hidden)?;
                if !(continues && self.route.fuses_stages) {
                    hidden.settle(step)?;
                }
                if continues {
                    outputs.push(hidden.pending_as(&spec.path));
                }
            }
            Ok(outputs)
        })
    }

    fn show_state(&self, spec: &LayerSpec, number: usize, cache: &LayerCache) -> Result<()> {
        let name = format!("{}{STATE}", spec.mixer.path());
        let row = state_steps(self.steps.len()).iter().position(|&step| step == number);
        let Some(row) = row.filter(|_| self.visitor.borrow().wants_state(&name)) else { return Ok(()) };
        let state = cache.recurrent_state(&self.steps[number], 0)?;
        let state = state.reshape(&[&[1], state.shape()].concat())?;
        let pass = Pass { mode: self.mode.get(), tokens: row..row + 1 };
        self.visitor.borrow_mut().state(pass, &name, Shard::of(self.backdrop.shares().linear_value_heads), &state)
    }

    fn head(&self, carried: Hidden<'a>) -> Result<Hidden<'a>> {
        let (norm, head) = load_head(self.loader, None)?;
        self.in_each_mode(Stage::Head, carried, |inputs| {
            for (number, (step, mut hidden)) in self.steps.iter().zip(inputs).enumerate().skip(self.route.logits_from) {
                self.enter(Stage::Head, &self.loader.spec().norm.path, number);
                let normed = hidden.normed(step, &norm)?;
                self.enter(Stage::Head, LOGITS, number);
                let logits = step.tap(LOGITS, "", head.forward(&normed)?)?;
                self.visitor.borrow_mut().logits(&logits)?;
            }
            Ok(Vec::new())
        })
    }

    /// Has `run` take every step through `stage`: in isolation if the route says so, and then from `carried`.
    fn in_each_mode(
        &self,
        stage: Stage,
        carried: Hidden<'a>,
        run: impl Fn(Hidden<'a>) -> Result<Hidden<'a>>,
    ) -> Result<Hidden<'a>> {
        if self.route.isolated.contains(&stage) {
            self.mode.set(Mode::Isolated);
            run(self.inputs(stage)?)?;
        }
        self.mode.set(Mode::Accumulated);
        run(if carried.is_empty() { self.inputs(stage)? } else { carried })
    }

    /// The visitor's values for the tap that `stage` starts from.
    fn inputs(&self, stage: Stage) -> Result<Hidden<'a>> {
        let spec = self.loader.spec();
        let earlier = match stage {
            Stage::Embedding => return Ok(Vec::new()),
            Stage::Layer(index) => &spec.layers[..index],
            Stage::Head => &spec.layers,
        };
        let name = earlier.last().map_or(&spec.embedding_path, |layer| &layer.path);
        let input = |tokens: &Range<usize>| {
            let values = self.visitor.borrow_mut().input(self.mode.get(), name, tokens.clone())?;
            Residual::from_f32(self.backdrop, &values)
        };
        self.tokens.iter().map(input).collect()
    }

    fn enter(&self, stage: Stage, module: &str, step: usize) {
        self.visitor.borrow_mut().enter(stage, module, step);
    }
}
