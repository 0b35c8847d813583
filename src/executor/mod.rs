//! One rank's model and cache, and the one way to run a step on them. It knows tokens and blocks, but nothing of
//! requests or scheduling.
//!
//! Rank 0 is given a [`StepPlan`] and broadcasts it. Every rank then runs it through [`Executor::launch`], so ranks
//! cannot drift apart. That only queues work, and [`InFlight::wait`] is the step's one wait.

mod chooser;
mod graphs;
mod load;
mod readback;
mod reload;
mod sizing;
mod step;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::chooser::{Adjustment, Choice, Chooser, Mask, Penalties, Unseen};
use self::graphs::Replayer;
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
    Step { plan: StepPlan, is_observed: bool },
    Reload(Reload),
}

/// One rank's model, cache and graphs.
pub(crate) struct Executor {
    model: Model,
    replayer: Replayer,
    chooser: Chooser,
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
        model.stream().synchronize()?;
        if !group.all(replayer.is_on())? {
            replayer.turn_off();
        }
        Ok(Self {
            model,
            replayer,
            chooser,
            overrides: Overrides::default(),
            max_step_tokens: Sizing::default().max_step_tokens,
            group: group.clone(),
        })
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

    /// Whether `plan` is of the kind that is replayed as a graph.
    pub fn replays(&self, plan: &StepPlan) -> bool {
        self.replayer.is_on() && plan.batch.is_pure_decode()
    }

    /// Queues a step, and on rank 0 its downloads. `taps` see it on every rank, unless it replays a graph that
    /// was captured with them.
    pub fn launch(&mut self, plan: &StepPlan, taps: Option<&mut dyn Observer>) -> Result<InFlight> {
        self.group.broadcast(|| Order::Step { plan: plan.clone(), is_observed: taps.is_some() });
        let hidden = self.replayer.forward(&self.model, &plan.batch, taps, &self.group)?;
        InFlight::queue(&self.model, &self.chooser, &hidden, &plan.reads, None, self.group.rank() == 0)
    }

    /// On a follower, runs rank 0's steps until it ends. `taps` sees those that rank 0 observes.
    pub fn follow(&mut self, taps: &mut dyn Observer) -> Result<()> {
        while let Some(order) = self.group.next_broadcast()? {
            match order {
                Order::Step { plan, is_observed } => {
                    self.launch(&plan, if is_observed { Some(&mut *taps) } else { None })?.wait()?;
                }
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
