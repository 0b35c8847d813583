//! Puts the engine's own executor through each kind of step that it runs in use.
//!
//! Every module is fed what it was fed in the [`PlainRun`], so it should compute what it computed there. That needs
//! nothing of the reference, and a difference is the module's own.

mod rig;
mod script;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rig::Rig;
use script::{Row, Scripted};

use super::{PlainRun, Route, Stage};
use crate::executor::{Answer, Executor, Order};
use crate::group::Group;
use crate::layers::{Backdrop, Shard};
use crate::model::Model;
use crate::validate::tap::{Condition, LOGITS};
use crate::weights::Loader;
use crate::{Error, Result, acl};

/// The share of a device's free memory that weights may take, so that the steps still have room.
const WEIGHTS_SHARE: f64 = 0.8;
/// How many tokens are left of the embedding and the head when only some layers are loaded.
const STAND_IN_VOCABULARY: usize = 128;

/// One rank's row of a tap in one of the executor's steps.
pub(crate) struct StepRow<'a> {
    pub(crate) condition: Condition,
    pub(crate) name: &'a str,
    /// The token of the plain run that it should equal.
    pub(crate) token: usize,
    pub(crate) values: &'a [f32],
    /// Without the token axis.
    pub(crate) shape: &'a [usize],
    pub(crate) shard: Option<Shard>,
}

/// What there is to say of the steps besides their taps.
#[derive(Default)]
pub(crate) struct StepNotes {
    /// Whether the layers did not fit the device together.
    pub(crate) is_layer_by_layer: bool,
    /// What checks at load found to be wrong. The engine would fall back from it, or refuse to start.
    pub(crate) wrong_results: BTreeSet<String>,
}

pub(crate) struct Steps<'a, 'l> {
    /// The one that `route` was walked with.
    pub(crate) loader: &'a Loader<'l>,
    pub(crate) route: &'a Route<'a>,
    pub(crate) group: &'a Arc<Group<Order>>,
    pub(crate) plain: &'a PlainRun,
}

impl Steps<'_, '_> {
    /// Runs neighbouring layers together if they fit the device, and else one at a time.
    pub(crate) fn run(&self, see: &mut dyn FnMut(StepRow)) -> Result<StepNotes> {
        let layer = |stage: &Stage| if let Stage::Layer(index) = *stage { Some(index) } else { None };
        let layers: Vec<_> = self.route.stages.iter().filter_map(layer).collect();
        let mut notes = StepNotes::default();
        if self.layers_fit()? {
            let has_ends = self.route.stages.contains(&Stage::Head);
            let mut runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
            match runs.try_for_each(|run| self.run_layers(run, has_ends, see, &mut notes)) {
                // Other ranks would be left in the middle of a collective.
                Err(Error::Device(acl::Error::OutOfMemory { .. })) if self.group.ranks() == 1 => {}
                outcome => return outcome.map(|()| notes),
            }
        }
        notes.is_layer_by_layer = true;
        layers.iter().try_for_each(|&layer| self.run_layers(layer..layer + 1, false, see, &mut notes))?;
        Ok(notes)
    }

    fn layers_fit(&self) -> Result<bool> {
        let stream = self.loader.stream();
        stream.release_cached_memory()?;
        // Ranks can share their memory, so none looks before all have let go of theirs.
        self.group.all(true)?;
        let needed = self.loader.loaded_bytes() + Backdrop::table_bytes(self.loader);
        self.group.all(needed as f64 <= WEIGHTS_SHARE * stream.device().memory()?.free as f64)
    }

    /// Unless it `has_ends`, the embedding and the head are stand-ins whose results are not used.
    fn run_layers(
        &self,
        layers: Range<usize>,
        has_ends: bool,
        see: &mut dyn FnMut(StepRow),
        notes: &mut StepNotes,
    ) -> Result<()> {
        let (spec, stream) = (self.loader.spec(), self.loader.stream());
        stream.release_cached_memory()?;
        let input = spec.layers[..layers.start].last().map_or(&spec.embedding_path, |layer| &layer.path);
        let loader = self.loader.with_vocabulary(if has_ends { usize::MAX } else { STAND_IN_VOCABULARY });
        let model = match Model::load_layers(loader, layers) {
            Err(Error::WrongResult(result)) => {
                notes.wrong_results.insert(result);
                None
            }
            model => Some(model?),
        };
        let all_have_loaded = self.group.all(model.is_some())?;
        let Some(model) = model.filter(|_| all_have_loaded) else { return Ok(()) };
        notes.wrong_results.extend(model.backdrop().wrong_results().iter().cloned());
        let form = |keys| model.backdrop().attention_form(&[1], &[keys]);
        let long_has_own_kernel = self.group.all(form(script::LONG) != form(1))?;
        let mut executor = Executor::new(model, script::BLOCKS, true, self.group)?;
        notes.wrong_results.extend(executor.chooser().wrong_result().map(Into::into));
        let mut rig = Rig::new(self.plain, [&spec.embedding_path, input]);
        let ends = [spec.embedding_path.as_str(), &spec.norm.path, LOGITS];
        let mut see = |row: StepRow| {
            if has_ends || !ends.contains(&row.name) {
                see(row);
            }
        };
        let script = script::script(self.plain.tokens(), self.loader.config().max_context, long_has_own_kernel);
        script.iter().try_for_each(|step| self.run_step(&mut executor, &mut rig, step, &mut see))
    }

    fn run_step(
        &self,
        executor: &mut Executor,
        rig: &mut Rig,
        step: &Scripted,
        see: &mut dyn FnMut(StepRow),
    ) -> Result<()> {
        let (plan, mut rows, wanted) = (step.plan(self.route.token_ids), step.rows(), step.wanted_rows());
        let (unpadded, graph_rows) = (rows.clone(), executor.graph_rows(&plan));
        rows.resize(graph_rows.unwrap_or(rows.len()), Row::PADDING);
        rig.expect(self.loader.stream(), [&unpadded, &rows, &wanted], step.condition.is_some())?;
        if let Some(tokens) = step.carried_tokens(self.route.token_ids) {
            executor.set_chosen(&tokens)?;
        }
        if self.group.rank() > 0 {
            // It is this same plan.
            self.group.next_broadcast()?;
        }
        let answers = executor.launch(&plan, Some(&mut *rig))?.wait()?;
        let condition = match (step.condition, rig.was_called) {
            (Some(Condition::Decode), false) => Condition::Replay,
            (Some(condition), false) => condition,
            (None, _) => return Ok(()),
            // After a capture the copies are the graph's, which has yet to run.
            _ if graph_rows.is_some() => return Ok(()),
            (Some(Condition::MixedReplay | Condition::SpeculativeReplay), true) => Condition::Batch,
            (Some(condition), true) => condition,
        };

        let mut show = |name: &str, shard, shape: &[usize], row: &Row, values: &[f32]| {
            if row.is_known_at(name) {
                see(StepRow { condition, name, token: row.token, values, shape, shard });
            }
        };
        for (name, (shard, copy)) in &rig.copies {
            let rows = if copy.shape()[0] == rows.len() { &rows } else { &wanted };
            for (row, values) in rows.iter().zip(copy.to_f32()?.chunks(copy.len() / rows.len())) {
                show(name, *shard, &copy.shape()[1..], row, values);
            }
        }
        for (row, answer) in wanted.iter().zip(&answers) {
            if let Answer::Row(logits) = answer {
                show(LOGITS, None, &[logits.len()], row, logits);
            }
        }
        Ok(())
    }
}
