//! Keeps the device fed: the next step is launched before the host has the tokens of the one that is running.
//!
//! A sequence's next token is then taken from the device. One that turns out to have stopped has a row in one step too
//! many, whose answer nobody reads and which is never committed to the prefix cache.
//!
//! Nothing is planned past a step with drafts, since attention takes its lengths from the host.

use std::sync::Arc;
use std::time::Instant;

use super::Worker;
use crate::engine::handle::Task;
use crate::engine::schedule::{Chunk, Sequence};
use crate::engine::score::Scorer;
use crate::executor::{Answer, Answers, Forwarded, Read, StepPlan, Unseen};
use crate::{Error, Result};

/// One step, as the scheduler and the executor see it.
#[derive(Debug, Default)]
pub(crate) struct Step {
    pub chunks: Vec<Chunk>,
    /// Whether it was launched before the tokens of the step before had reached the host.
    pub is_ahead: bool,
    plan: StepPlan,
    number: u64,
    /// The length that its drafts were allowed, or 0 if it has none.
    depth: usize,
    scheduled_at: Option<Instant>,
    /// The executor's count of them then.
    captures: u64,
}

/// Three, which take turns and keep their memory.
#[derive(Default)]
pub(super) struct Steps {
    next: Step,
    running: Step,
    pub finished: Step,
    count: u64,
    last_finish: Option<Instant>,
}

impl Worker {
    /// Finishes one step, and launches the next before that if it can.
    pub(super) fn run_step(&mut self) -> Result<()> {
        if self.launched.is_none() {
            self.schedule();
            let forwarded = self.forward();
            self.read(forwarded)?;
            if self.launched.is_none() {
                std::mem::swap(&mut self.steps.next, &mut self.steps.finished);
                return Ok(());
            }
        }
        if !(self.may_run_ahead() && self.schedule()) {
            return self.finish();
        }
        let early = self.executor.is_quick(&self.steps.next.plan).then(|| self.executor.forward(&self.steps.next.plan));
        self.steps.next.is_ahead = early.is_some();
        self.finish()?;
        let forwarded = early.unwrap_or_else(|| self.forward());
        self.read(forwarded)
    }

    fn may_run_ahead(&mut self) -> bool {
        let running = &self.steps.running;
        if running.depth > 0 || !self.executor.may_run_ahead() {
            return false;
        }
        let needs_token = |Sequence { tokens, task, awaited, .. }: &mut Sequence<Task>| {
            awaited.is_some() && task.drafter.as_mut().is_some_and(|drafter| drafter.needs_next_token(tokens))
        };
        !(self.pace.may_draft(running.chunks.len()) && self.scheduler.running_mut().any(needs_token))
    }

    /// Plans the next step, and says whether it has anything to run.
    fn schedule(&mut self) -> bool {
        let Steps { next, count, .. } = &mut self.steps;
        self.scheduler.schedule(&mut next.chunks);
        if next.chunks.is_empty() {
            return false;
        }
        *count += 1;
        (next.number, next.is_ahead) = (*count, false);
        (next.scheduled_at, next.captures) = (Some(Instant::now()), self.executor.captures());
        next.plan.clear();
        self.add_drafts();

        let next = &mut self.steps.next;
        for chunk in &next.chunks {
            let Some(sequence) = self.scheduler.get(chunk) else { continue };
            let Task { ticket, job, drafter } = &sequence.task;
            ticket.mark_started();
            let tokens = if chunk.carried.is_some() { &[0] } else { &sequence.tokens[chunk.positions.clone()] };
            next.plan.push(tokens, &chunk.draft, chunk.positions.start, sequence.blocks(), job.read(chunk));
            next.plan.hold(sequence.state());
            if let Some(token) = chunk.carried {
                next.plan.carry(token, chunk.draft.len());
            }
            if next.plan.runs_head {
                let following =
                    sequence.tokens.get(chunk.positions.end).copied().or(job.scorer().map(Scorer::last_token));
                next.plan.follow_with(following.unwrap_or(0));
                if let Some(state) = drafter.as_ref().and_then(|it| it.head_state()).filter(|_| !chunk.draft.is_empty())
                {
                    next.plan.guess(state, chunk.draft.len());
                }
            }
        }
        self.publish_stats();
        true
    }

    fn add_drafts(&mut self) {
        let Step { chunks, plan, number, depth, .. } = &mut self.steps.next;
        let lone = if let [only] = &chunks[..] { self.scheduler.get(only) } else { None };
        let is_lone_and_good = lone.and_then(|it| it.task.drafter.as_ref()).is_some_and(|it| it.drafts_well());
        let (allowed, has_head) = (self.pace.depth(chunks.len(), is_lone_and_good), self.executor.has_draft_head());
        let is_drafting = allowed > 0 || self.pace.may_draft(chunks.len());
        plan.runs_head = has_head && (is_drafting || self.pace.is_hopeful() || chunks.iter().any(Chunk::is_prompt));
        *depth = 0;
        if allowed == 0 {
            return;
        }

        // A step yields one token beyond its draft. A head's drafts are equally long if they can be, which a model
        // without graphs for mixed steps needs, and so may run past the end of a request that is nearly over.
        let useful = |sequence: &Sequence<Task>| sequence.task.job.max_length().saturating_sub(sequence.len() + 1);
        let most_useful = chunks.iter().filter_map(|chunk| self.scheduler.get(chunk)).map(useful).max().unwrap_or(0);
        let max_context = self.executor.max_context();
        self.scheduler.add_drafts(chunks, |sequence, chunk, room| {
            let limit = if has_head { most_useful.min(max_context - sequence.len()) } else { useful(sequence) };
            // After a preemption the head's cache is not there to draft from.
            let limit = if has_head && chunk.is_prompt() { 0 } else { limit.min(room).min(allowed) };
            let Sequence { tokens, task, .. } = sequence;
            let drafter = task.drafter.as_mut().filter(|_| task.job.scorer().is_none());
            drafter.map_or(Vec::new(), |drafter| drafter.propose(*number, tokens, chunk.carried.is_none(), limit))
        });
        if chunks.iter().any(|chunk| !chunk.draft.is_empty()) {
            *depth = allowed;
        }
    }

    /// A launch that is not quick can take as long as its step, and so does not go ahead of the readers.
    fn forward(&mut self) -> Result<Forwarded> {
        if !self.executor.is_quick(&self.steps.next.plan) {
            self.deliver();
        }
        self.executor.forward(&self.steps.next.plan)
    }

    /// Completes the launch of the next step, once every earlier token is known.
    fn read(&mut self, forwarded: Result<Forwarded>) -> Result<()> {
        self.choose_reads();
        let launched = forwarded.and_then(|forwarded| self.executor.read(forwarded, &self.steps.next.plan));
        self.deliver();
        match launched {
            Ok(launched) => {
                self.launched = Some(launched);
                std::mem::swap(&mut self.steps.next, &mut self.steps.running);
                Ok(())
            }
            Err(error) => self.abandon_step(error),
        }
    }

    /// Gives each row that chooses a token its request's settings, random number and mask. The layers run meanwhile.
    fn choose_reads(&mut self) {
        let Step { chunks, plan, number, .. } = &mut self.steps.next;
        let (mut read, mut token, mut guesser, mut unseen) = (0, 0, 0, Vec::new());
        for chunk in &*chunks {
            let rows = 1 + chunk.draft.len();
            unseen.clear();
            if plan.runs_head && rows > 1 {
                unseen.extend((0..rows - 1).map(|guess| Unseen::OnDevice(plan.guess_index(guesser, guess))));
                guesser += 1;
            } else {
                unseen.extend(chunk.draft.iter().copied().map(Unseen::Known));
            }
            let chooses = matches!(plan.reads[read], Read::Token(_));
            if let Some(Sequence { task, awaited, .. }) = self.scheduler.get_mut(chunk).filter(|_| chooses) {
                for row in 0..rows {
                    plan.reads[read + row] = task.job.choice(&unseen[..row]);
                }
                *awaited = (rows == 1 && chunk.positions.end + 1 < task.job.max_length()).then_some(token);
                if let Some(drafter) = task.drafter.as_mut().filter(|_| plan.runs_head) {
                    drafter.ran_head(*number, token);
                }
            }
            read += rows;
            token += if chooses { rows as u32 } else { 0 };
        }
    }

    /// Fails only the step's requests, if the engine can go on. What the step wrote is in blocks that are theirs alone,
    /// since nothing of it was committed.
    fn abandon_step(&mut self, error: Error) -> Result<()> {
        let cause = Arc::new(self.executor.recover(error)?);
        let chunks = &self.steps.next.chunks;
        tracing::warn!("a step failed, and with it {} request(s): {cause}", chunks.len());
        for chunk in chunks {
            if let Some(sequence) = self.scheduler.get_mut(chunk) {
                sequence.task.job.fail(Error::StepFailed { cause: cause.clone() });
            }
        }
        self.scheduler.abandon(chunks);
        Ok(())
    }

    fn deliver(&mut self) {
        self.scheduler.started_tasks().for_each(|task| task.job.deliver());
    }

    /// Waits for the running step, and takes its answers.
    fn finish(&mut self) -> Result<()> {
        let Some(launched) = self.launched.take() else { return Ok(()) };
        let Answers { reads, guesses } = self.executor.wait(launched)?;
        let Steps { running, finished, last_finish, .. } = &mut self.steps;
        std::mem::swap(running, finished);
        let Step { chunks, plan, depth, scheduled_at, captures, .. } = finished;

        let now = Instant::now();
        let start = last_finish.replace(now).max(*scheduled_at).unwrap_or(now);
        if *captures == self.executor.captures() && !chunks.iter().any(Chunk::is_prompt) {
            self.pace.record_time(chunks.len(), *depth, now - start);
        }
        let drafted = chunks.iter_mut().filter(|chunk| plan.runs_head && !chunk.draft.is_empty());
        for (guesser, chunk) in drafted.enumerate() {
            for (guess, token) in chunk.draft.iter_mut().enumerate() {
                *token = guesses[plan.guess_index(guesser, guess)] as u32;
            }
        }

        let (mut answers, mut outcomes) = (&reads[..], Vec::new());
        for chunk in &*chunks {
            let own = answers.split_off(..=chunk.draft.len()).expect("every read has its answer");
            // It has stopped in the step before, or been cancelled.
            let Some(sequence) = self.scheduler.get_mut(chunk) else { continue };
            sequence.task.ticket.set_cached_tokens(sequence.cached_tokens());
            let Sequence { tokens, task: Task { ticket, job, drafter }, .. } = sequence;
            let chosen =
                |row: usize| if let Answer::Token(Some(chosen)) = &own[row] { Some(chosen.token) } else { None };
            let (accepted, flow) = chunk.verify(chosen, |row, was_guessed| {
                if was_guessed {
                    ticket.count_accepted_token();
                }
                job.advance(chunk, &own[row], tokens)
            });
            if let Some(drafter) = drafter.as_mut().filter(|_| !chunk.draft.is_empty()) {
                drafter.record(chunk.draft.len(), accepted);
            }
            // A request's end, and a prompt, say nothing of what drafts yield.
            if *depth > 0 && flow.is_continue() && !(chunk.is_prompt() && chunk.draft.is_empty()) {
                outcomes.push((!chunk.draft.is_empty()).then_some(accepted));
            }
            self.scheduler.commit(chunk, accepted);
            if flow.is_break() {
                self.scheduler.remove(chunk);
            }
        }
        self.pace.record_drafts(*depth, &outcomes);
        Ok(())
    }
}
