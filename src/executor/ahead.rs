//! A step in two halves, so that the device has the next one before the host has seen this one's tokens.
//!
//! [`Executor::forward`] needs only where in the last step's tokens each of its own is. [`Executor::read`] needs the
//! settings of each row, which can depend on those tokens, and so the host waits for them in between:
//!
//! ```text
//! host     forward N+1 | wait for N, take its tokens | read N+1 | forward N+2 | wait for N+1 ...
//! device   ... layers of N, choice of N | layers of N+1 ..................... | choice of N+1 | layers of N+2
//! ```

use std::borrow::Cow;

use super::pass::{Feed, Output, Part, Pass};
use super::readback::InFlight;
use super::step::{Answer, StepPlan};
use super::{Executor, Order};
use crate::Result;
use crate::acl::{Download, Mark, Tensor, ops};
use crate::layers::Observer;

/// A step whose layers are queued. It must be [read](Executor::read) before another is begun.
#[must_use]
pub(crate) struct Forwarded {
    output: Output,
    guesses: Option<Tensor>,
}

/// A step that is queued whole.
#[must_use]
pub(crate) struct Launched {
    reads: InFlight,
    guesses: Option<Download>,
    end: Mark,
}

/// What a step has brought back.
pub(crate) struct Answers {
    /// One for each read, in order.
    pub reads: Vec<Answer>,
    /// The draft head's, as [`StepPlan::guess_index`] lays them out.
    pub guesses: Vec<i32>,
}

impl Executor {
    /// Whether the launch of `plan` takes little time beside the step before, whose tokens it would hold up.
    pub fn is_quick(&self, plan: &StepPlan) -> bool {
        match self.replayer.is_on() {
            true => self.replayer.has_graph(&self.model, plan.part(), &plan.batch),
            false => plan.batch.tokens_each() == Some(1),
        }
    }

    /// Whether steps may overlap. A hook times or checks each call, and wants one step at a time.
    pub fn may_run_ahead(&self) -> bool {
        !self.model.stream().has_hook()
    }

    /// How many graphs it has tried to capture. A step that adds to it is slower than its like.
    pub fn captures(&self) -> u64 {
        self.replayer.captures()
    }

    /// Queues any draft passes and the layers. Of `plan`'s reads, only the kinds count yet.
    pub fn forward(&mut self, plan: &StepPlan) -> Result<Forwarded> {
        self.group.broadcast(|| Order::Forward(plan.clone()));
        self.followers_wait = true;
        self.queue_layers(plan, None)
    }

    /// Queues the choice of tokens, the downloads and any pass of the draft head.
    pub fn read(&mut self, step: Forwarded, plan: &StepPlan) -> Result<Launched> {
        self.group.broadcast(|| Order::Read(plan.reads.clone()));
        self.followers_wait = false;
        let reads = self.queue_reads(&step, plan)?;
        let guesses = step.guesses.as_ref().filter(|_| self.group.rank() == 0).map(Tensor::download).transpose()?;
        // The host does not wait for the head, which keeps the device busy while the next step is planned.
        let end = self.model.stream().mark()?;
        self.queue_head(&step, plan)?;
        Ok(Launched { reads, guesses, end })
    }

    /// The step's one wait. The next may be [forwarded](Self::forward) already.
    pub fn wait(&mut self, step: Launched) -> Result<Answers> {
        // A follower learns of a fault on its device only by waiting, and the others would wait for it in a collective.
        if !std::mem::replace(&mut self.followers_wait, true) {
            self.group.broadcast(|| Order::Wait);
        }
        step.end.wait()?;
        let guesses = step.guesses.map_or(Ok(Vec::new()), Download::wait)?;
        Ok(Answers { reads: step.reads.answers()?, guesses })
    }

    pub(super) fn queue_layers(&mut self, plan: &StepPlan, taps: Option<&mut dyn Observer>) -> Result<Forwarded> {
        let guesses = self.guess(plan)?;
        let carried = self.chosen.as_ref().filter(|_| !plan.carried.is_empty());
        let mut rows = Cow::from(&plan.carried[..]);
        let tokens = match (carried, &guesses) {
            (Some(carried), Some(guesses)) => Some(ops::concat(&[carried, guesses], 0)?),
            (carried, guesses) => carried.or(guesses.as_ref()).cloned(),
        };
        for (index, guesser) in plan.guessers.iter().enumerate() {
            let place = |guess| carried.map_or(0, Tensor::len) + plan.guess_index(index, guess);
            rows.to_mut()
                .extend((0..guesser.count).map(|guess| [guesser.row + guess, place(guess)].map(|it| it as u32)));
        }
        let feed =
            tokens.as_ref().map(|tokens| Feed { tokens, rows: &rows, embedding_rows: self.embedding_rows.as_ref() });
        let pass = Pass { feed, is_eager: plan.is_eager, ..Pass::new(plan.part(), &plan.batch) };
        Ok(Forwarded { output: self.replayer.run(&self.model, &pass, taps, &self.group)?, guesses })
    }

    pub(super) fn queue_reads(&mut self, step: &Forwarded, plan: &StepPlan) -> Result<InFlight> {
        let (hidden, downloads) = (&step.output.hidden, self.group.rank() == 0);
        let reads = InFlight::queue(&self.model, &self.chooser, hidden, &plan.reads, step.guesses.as_ref(), downloads)?;
        self.chosen = reads.tokens().cloned();
        Ok(reads)
    }

    pub(super) fn queue_head(&mut self, step: &Forwarded, plan: &StepPlan) -> Result<()> {
        self.head_states = None;
        step.output.features.as_ref().map_or(Ok(()), |features| self.follow_with_head(plan, features))
    }
}

impl StepPlan {
    fn part(&self) -> Part {
        if self.runs_head { Part::Tapped } else { Part::Target }
    }
}
