//! Planning a decode step while the one before it still runs.

use super::{Chunk, Scheduler};

/// The step after the one in flight, supposing that each sequence gains one token and none ends or begins.
///
/// Making one changes nothing, so a wrong one costs no block and is simply dropped.
#[derive(Debug, Default)]
pub(in super::super) struct Forecast {
    chunks: Vec<Chunk>,
    /// The running sequences whose next token starts a block.
    growing: Vec<usize>,
}

impl<Job> Scheduler<Job> {
    /// Fills `forecast`, or leaves it empty unless `in_flight` decodes one token of every running sequence.
    pub fn forecast(&self, in_flight: &[Chunk], forecast: &mut Forecast) {
        forecast.chunks.clear();
        forecast.growing.clear();
        // A draft is made from the token that is still awaited.
        let is_plain_decode =
            |chunk: &Chunk| chunk.is_last && chunk.rows() == 1 && self.get(chunk).shortcuts.drafter.is_none();
        if in_flight.len() != self.running.len() || !in_flight.iter().all(is_plain_decode) {
            return;
        }
        for (index, sequence) in self.running.iter().enumerate() {
            let positions = sequence.planned..sequence.planned + 1;
            if self.pool.is_short(&sequence.table, positions.end) {
                forecast.growing.push(index);
            }
            forecast.chunks.push(Chunk { id: sequence.id, index, positions, is_last: true, draft: Vec::new() });
        }
    }

    /// Once the step in flight is committed: makes `forecast` the plan if it is what [`plan`](Self::plan) would give.
    pub fn adopt(&mut self, forecast: &mut Forecast, plan: &mut Vec<Chunk>) -> bool {
        let none_ended = !forecast.chunks.is_empty() && forecast.chunks.len() == self.running.len();
        let none_begins = self.waiting.is_empty() || self.running.len() == self.limits.sequences;
        let holds = none_ended && none_begins && forecast.growing.len() <= self.pool.room();
        if holds {
            self.running.iter_mut().for_each(|sequence| sequence.planned += 1);
            for &index in &forecast.growing {
                let sequence = &mut self.running[index];
                self.pool.grow(&mut sequence.table, sequence.planned);
            }
            std::mem::swap(plan, &mut forecast.chunks);
        }
        forecast.chunks.clear();
        holds
    }
}
