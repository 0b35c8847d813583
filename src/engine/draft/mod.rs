//! Guesses at a sequence's next tokens, and how many of them are worth a step's time. It touches no device.
//!
//! The scheduler only says how much room a step has left, and `Chunk::verify` how many guesses were right.

mod lookup;
mod pace;

use self::lookup::Lookup;
pub(super) use self::pace::Pace;
use self::pace::Rate;

/// A sequence drafts well while this share of its first guesses are right. It is far enough under 80% that chance
/// does not pause one that is.
const GOOD_RATE: f64 = 0.6;
/// It is taken to have begun with so many right ones.
const CREDIT: f64 = 4.0;

/// One sequence's guesses.
#[derive(Debug)]
pub(super) struct Drafter {
    source: Source,
    first_guesses: Rate,
}

#[derive(Debug)]
enum Source {
    Lookup(Lookup),
    /// The model's draft head, whose guesses the executor makes and runs.
    Head(Option<HeadState>),
}

/// Where the executor has the head's state for a sequence's last token. It keeps them for one step.
#[derive(Clone, Copy, Debug)]
struct HeadState {
    step: u64,
    row: u32,
}

impl Drafter {
    pub fn new(max_draft: usize, has_head: bool) -> Self {
        let source = if has_head { Source::Head(None) } else { Source::Lookup(Lookup::new(max_draft)) };
        Self { source, first_guesses: Rate::default() }
    }

    /// Whether the next step should wait for the token that follows `tokens`, so that it can have a draft.
    pub fn needs_next_token(&mut self, tokens: &[u32]) -> bool {
        match &mut self.source {
            Source::Lookup(lookup) => lookup.expects_match(tokens),
            Source::Head(_) => false,
        }
    }

    /// At most `limit` guesses for the step numbered `step`. A head's are zeros, which stand in for them until the step
    /// has run. `tokens` lack the last one unless they `are_all`.
    pub fn propose(&mut self, step: u64, tokens: &[u32], are_all: bool, limit: usize) -> Vec<u32> {
        match &mut self.source {
            Source::Lookup(lookup) => lookup.propose(tokens, if are_all { limit } else { 0 }),
            Source::Head(state) => vec![0; state.filter(|state| state.step + 1 == step).map_or(0, |_| limit)],
        }
    }

    /// For a head, the row of the last step's chosen tokens that it drafts from.
    pub fn head_state(&self) -> Option<u32> {
        if let Source::Head(state) = self.source { state.map(|state| state.row) } else { None }
    }

    /// Notes that the head runs in `step`, whose chosen tokens have this sequence's first at `row`.
    pub fn ran_head(&mut self, step: u64, row: u32) {
        if let Source::Head(state) = &mut self.source {
            *state = Some(HeadState { step, row });
        }
    }

    /// Takes the outcome of a draft that was not empty.
    pub fn record(&mut self, proposed: usize, accepted: usize) {
        self.first_guesses.add(usize::from(accepted > 0), 1);
        let may_pause = !self.drafts_well();
        match &mut self.source {
            Source::Lookup(lookup) => lookup.record(proposed, accepted, may_pause),
            Source::Head(state) => state.iter_mut().for_each(|state| state.row += accepted as u32),
        }
    }

    pub fn drafts_well(&self) -> bool {
        self.first_guesses.with_prior(1.0, CREDIT) >= GOOD_RATE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_that_is_right_four_times_in_five_never_pauses() {
        let (mut drafter, mut tokens) = (Drafter::new(4, false), vec![7; 3]);
        for step in 0..200 {
            tokens.push(7);
            let length = drafter.propose(step, &tokens, true, 9).len();
            assert!(length > 0 && drafter.drafts_well(), "step {step}");
            drafter.record(length, if step % 10 < 2 { 0 } else { length });
        }
    }

    #[test]
    fn a_head_drafts_from_the_last_right_row_of_the_step_before() {
        let mut drafter = Drafter::new(3, true);
        assert_eq!(drafter.propose(1, &[5], true, 3).len(), 0);
        drafter.ran_head(1, 10);
        drafter.record(3, 2);
        assert_eq!((drafter.propose(2, &[5], false, 3).len(), drafter.head_state()), (3, Some(12)));
        assert_eq!(drafter.propose(3, &[5], true, 3).len(), 0);
    }
}
