//! Verdicts on linear attention's recurrent states.

use super::{Judge, Records};
use crate::validate::reference::Floors;
use crate::validate::report::{Location, Measurement, TapReport};
use crate::validate::tap::{Mode, STATE, split_name, state_steps};

impl Judge<'_> {
    /// Puts each state that was compared after the tap that the same call gives.
    pub(super) fn add_states(&self, taps: &mut Vec<TapReport>, records: &Records) {
        for floors in self.reference.states() {
            let [isolated, accumulated] =
                [Mode::Isolated, Mode::Accumulated].map(|mode| self.state(floors, mode, records));
            if accumulated.is_some() {
                let (name, output) = (floors.name.clone(), floors.name.replace(STATE, ".attention"));
                let at = taps.iter().position(|tap| tap.name == output).map_or(taps.len(), |at| at + 1);
                let layer = split_name(&name).map(|(layer, _)| layer);
                taps.insert(at, TapReport { name, layer, isolated, accumulated, conditions: Vec::new() });
            }
        }
    }

    /// A row counts as the last token of its step.
    fn state(&self, floors: &Floors, mode: Mode, records: &Records) -> Option<Measurement> {
        let mut measurement = self.values(floors, mode, records.taps.get(&(mode, floors.name.clone()))?);
        let steps = self.reference.steps();
        let token_of = |row: usize| steps[..=state_steps(steps.len())[row]].iter().sum::<usize>() - 1;
        measurement.by_token.iter_mut().for_each(|(row, _)| *row = token_of(*row));
        let place = |worst: Location| Location { head: worst.head, ..self.locate(token_of(worst.token), worst.rank) };
        Some(Measurement { worst: measurement.worst.map(place), ..measurement })
    }
}
