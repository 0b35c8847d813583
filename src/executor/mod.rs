//! One rank's model and cache, and the one way to run a step on them. It knows tokens and blocks, but nothing of
//! requests or scheduling.
//!
//! Rank 0 is given a [`StepPlan`] and broadcasts it. Every rank then runs it through the same functions, so ranks cannot
//! drift apart. [`Executor::launch`] queues a whole step, and `ahead` has the same in halves, for steps that overlap.

mod ahead;
mod chooser;
mod draft;
mod graphs;
mod load;
mod pass;
mod readback;
mod reload;
mod sizing;
mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::ahead::{Answers, Forwarded, Launched};
pub(crate) use self::chooser::{Adjustment, Choice, Chooser, Mask, Penalties, Unseen};
use self::graphs::Replayer;
pub(crate) use self::graphs::{sequence_bucket, trial as replay_trial};
pub(crate) use self::load::{LoadOptions, RankSetup};
pub(crate) use self::readback::InFlight;
use self::reload::Reload;
pub(crate) use self::sizing::{MAX_COUNT, Sizing};
pub(crate) use self::step::{Answer, Chosen, Read, Scored, StepPlan};
use crate::acl::Tensor;
use crate::checkpoint::Overrides;
use crate::error::catch_panic;
use crate::group::{Group, out_of_step};
use crate::layers::{CacheSize, Observer};
use crate::model::Model;
use crate::{Error, Result};

/// What rank 0's executor tells the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Load(Sizing),
    Step {
        plan: StepPlan,
        is_observed: bool,
    },
    /// The first half of a step, and then the wait for the step before, unless that has been waited for.
    Forward(StepPlan),
    Read(Vec<Read>),
    Wait,
    Reload(Reload),
}

/// One rank's model, cache and graphs.
pub(crate) struct Executor {
    model: Model,
    replayer: Replayer,
    chooser: Chooser,
    /// The last step's tokens, and the draft head's state for each if that has run.
    chosen: Option<Tensor>,
    head_states: Option<Tensor>,
    embedding_rows: Option<Tensor>,
    /// Whether the other ranks have been told to wait for the last step that was read.
    followers_wait: bool,
    /// What the checkpoint was opened with, as the next one will be.
    overrides: Overrides,
    /// What the load left room for.
    max_step_tokens: usize,
    /// Last, so that the job ends after this rank's work has.
    group: Arc<Group<Order>>,
}

impl Executor {
    /// Gives `model` a cache of that `size`, and returns once every rank of `group` has done so.
    pub fn new(model: Model, size: impl Into<CacheSize>, use_graphs: bool, group: &Arc<Group<Order>>) -> Result<Self> {
        let chooser = Chooser::new(model.backdrop(), group)?;
        let mut replayer = Replayer::new(&model, size.into(), use_graphs)?;
        let embedding_rows = model.backdrop().embedding_rows()?;
        model.stream().synchronize()?;
        if !group.all(replayer.is_on())? {
            replayer.turn_off();
        }
        Ok(Self {
            model,
            replayer,
            chooser,
            chosen: None,
            head_states: None,
            embedding_rows,
            followers_wait: false,
            overrides: Overrides::default(),
            max_step_tokens: Sizing::default().max_step_tokens,
            group: group.clone(),
        })
    }

    /// Every rank must be given the same.
    pub fn with_mixed_graphs(mut self, are_allowed: bool) -> Self {
        if !are_allowed {
            self.replayer.turn_off_mixed();
        }
        self
    }

    /// With several ranks, captures the graphs for up to `sequences` now. Capturing a collective sets up links, which is
    /// slow and can fail, and no request should meet that.
    fn with_graphs_ready(mut self, sequences: usize) -> Result<Self> {
        if self.group.ranks() > 1 {
            self.replayer.capture_ahead(&self.model, sequences, &self.group)?;
        }
        Ok(self)
    }

    pub fn group(&self) -> &Group<Order> {
        &self.group
    }

    pub fn chooser(&self) -> &Chooser {
        &self.chooser
    }

    /// The most tokens that a plan may hold.
    pub fn max_step_tokens(&self) -> usize {
        self.max_step_tokens
    }

    /// The cache blocks that a plan may use.
    pub fn blocks(&self) -> usize {
        self.replayer.blocks()
    }

    /// The recurrent states that a plan may use. A loaded model without linear attention has none.
    pub fn slots(&self) -> usize {
        self.replayer.slots
    }

    pub fn max_context(&self) -> usize {
        self.model.config().max_context
    }

    pub fn has_draft_head(&self) -> bool {
        self.model.has_draft_head()
    }

    /// The rows, with padding, of the graph that serves plans like this one, if any does.
    pub fn graph_rows(&self, plan: &StepPlan) -> Option<usize> {
        self.replayer.graph_rows(&self.model, &plan.batch).filter(|_| !plan.is_eager)
    }

    /// Puts `tokens` on this rank's device as if the last step had chosen them, for a check of what carries them on.
    pub fn set_chosen(&mut self, tokens: &[i32]) -> Result<()> {
        self.chosen = Some(Tensor::from_slice(self.model.stream(), tokens, &[tokens.len()])?);
        Ok(())
    }

    /// Queues a step, and on rank 0 its downloads. `taps` see it on every rank, unless it replays a graph that
    /// was captured with them.
    pub fn launch(&mut self, plan: &StepPlan, taps: Option<&mut dyn Observer>) -> Result<InFlight> {
        self.group.broadcast(|| Order::Step { plan: plan.clone(), is_observed: taps.is_some() });
        let step = self.queue_layers(plan, taps)?;
        let reads = self.queue_reads(&step, plan)?;
        self.queue_head(&step, plan).map(|()| reads)
    }

    /// On a follower, runs rank 0's steps until it ends. `taps` sees those that rank 0 observes.
    pub fn follow(&mut self, taps: &mut dyn Observer) -> Result<()> {
        let (mut forwarded, mut launched) = (None, None);
        while let Some(order) = self.group.next_broadcast()? {
            match order {
                Order::Step { plan, is_observed } => {
                    self.launch(&plan, if is_observed { Some(&mut *taps) } else { None })?.wait()?;
                }
                Order::Forward(plan) => {
                    forwarded = Some((self.forward(&plan)?, plan));
                    launched.take().map(|step| self.wait(step)).transpose()?;
                }
                Order::Read(reads) => {
                    let (step, mut plan) = forwarded.take().ok_or_else(out_of_step)?;
                    plan.reads = reads;
                    launched = Some(self.read(step, &plan)?);
                }
                Order::Wait => drop(self.wait(launched.take().ok_or_else(out_of_step)?)?),
                Order::Reload(reload) => self.follow_reload(&reload)?,
                Order::Load(_) => return Err(out_of_step()),
            }
        }
        Ok(())
    }

    /// A follower's whole life: loads what `prepare` gives, and follows.
    pub fn load_and_follow(group: &Arc<Group<Order>>, prepare: impl FnOnce() -> Result<RankSetup>) -> Result<()> {
        let loaded = catch_panic(|| {
            let setup = prepare()?;
            Ok((setup.cores.clone(), Self::load(setup, group, &mut |_, _| {})?))
        });
        let (cores, mut executor) = loaded.map_err(|error| group.fail(error))?;
        // Only now, since loading may use every core.
        let _pinned = cores.pin();
        // The others are told before the model is dropped, which a failed device may be slow to do.
        catch_panic(|| executor.follow(&mut |_: &str, tensor: Tensor| Ok(tensor))).map_err(|error| group.fail(error))
    }

    /// Hands back the `error` of a launch if further steps can run, and fails if not. Other ranks would be left in the
    /// middle of the step's collectives.
    pub fn recover(&self, error: Error) -> Result<Error> {
        if self.group.ranks() > 1 || !matches!(&error, Error::Device(error) if error.is_refusal()) {
            return Err(error);
        }
        self.model.stream().synchronize()?;
        Ok(error)
    }
}
