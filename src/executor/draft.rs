//! A draft head's passes, before and after the target's.
//!
//! The head's row `j` pairs the target's features at `j` with the token at `j + 1`. So it runs once a step's tokens are
//! chosen, over the very rows of that step. Those after a wrong guess are wrong too, but no earlier row sees them, and
//! later steps overwrite them.
//!
//! The next step begins by drafting from the head's state at the last row that was right. The host has learnt by then
//! which that is, so it knows every length that attention needs, and the guesses need not leave the device to be run.

use super::Executor;
use super::chooser::select_rows;
use super::pass::{Feed, Part, Pass};
use super::step::{Read, StepPlan};
use crate::Result;
use crate::acl::{DType, Tensor, ops};
use crate::group::out_of_step;
use crate::model::Batch;

impl Executor {
    /// Queues the passes that make `plan`'s guesses, and returns those as [`StepPlan::guess_index`] lays them out.
    pub(super) fn guess(&mut self, plan: &StepPlan) -> Result<Option<Tensor>> {
        let (guessers, sequences) = (&plan.guessers[..], plan.guessers.len());
        let Some(depth) = guessers.last().map(|longest| longest.count) else { return Ok(None) };
        let rows: Vec<_> = guessers.iter().map(|guesser| guesser.state as usize).collect();
        let mut states = select_rows(&self.head_states.take().ok_or_else(out_of_step)?, &rows)?;
        let guesses = Tensor::empty(self.model.stream(), &[depth * sequences], DType::I32)?;
        if guessers[0].count < depth {
            guesses.zero()?;
        }
        let pushed: Vec<_> = plan.batch.sequences().collect();
        let in_order: Vec<_> = (0..sequences as u32).map(|row| [row; 2]).collect();
        let mut batch = Batch::new();
        for made in 0..depth {
            // Those that still guess are the last ones.
            let first = guessers.partition_point(|guesser| guesser.count <= made);
            let (active, place) = (sequences - first, |guess| plan.guess_index(first, guess));
            if made > 0 {
                batch.clear();
                for sequence in guessers[first..].iter().map(|guesser| pushed[guesser.sequence]) {
                    batch.push(&[0], sequence.past + made - 1, sequence.blocks, 1);
                }
                let earlier = states.narrow(0, states.shape()[0] - active, active)?;
                let tokens = guesses.narrow(0, place(made - 1), active)?;
                states = self.run_head(&batch, &earlier, Some((&tokens, &in_order[..active])))?;
            }
            ops::copy_into(&guesses.narrow(0, place(made), active)?, &self.model.draft_tokens(&states)?)?;
        }
        Ok(Some(guesses))
    }

    /// Queues the head over all the rows of `plan`, and keeps its state for each token that the step has chosen.
    pub(super) fn follow_with_head(&mut self, plan: &StepPlan, features: &Tensor) -> Result<()> {
        let (mut batch, mut shifted, mut fed) = (Batch::new(), Vec::new(), Vec::new());
        let mut reads = plan.reads.iter();
        for (sequence, &next) in plan.batch.sequences().zip(&plan.next_tokens) {
            let chosen = match reads.next() {
                Some(Read::Token(_)) => sequence.wanted_rows,
                _ => 0,
            };
            // A draft has a read for each row.
            reads.by_ref().take(chosen.saturating_sub(1)).for_each(drop);
            shifted.clear();
            shifted.extend(sequence.tokens[1..].iter().chain([&next]));
            batch.push(&shifted, sequence.past, sequence.blocks, chosen);
            for row in batch.len() - chosen..batch.len() {
                fed.push([row as u32, fed.len() as u32]);
            }
        }
        let tokens = self.chosen.clone();
        self.head_states = Some(self.run_head(&batch, features, tokens.as_ref().map(|tokens| (tokens, &fed[..])))?);
        Ok(())
    }

    fn run_head(&mut self, batch: &Batch, features: &Tensor, fed: Option<(&Tensor, &[[u32; 2]])>) -> Result<Tensor> {
        let feed = fed.map(|(tokens, rows)| Feed { tokens, rows, embedding_rows: self.embedding_rows.as_ref() });
        let pass = Pass { feed, features: Some(features), ..Pass::new(Part::Head, batch) };
        Ok(self.replayer.run(&self.model, &pass, None, &self.group)?.hidden)
    }
}
