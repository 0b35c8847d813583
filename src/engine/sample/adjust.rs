//! The tokens whose logits a request's bias and penalties change.

use std::collections::HashMap;

use super::Sampling;
use crate::executor::{Adjustment, Penalties};

#[derive(Debug)]
pub(super) struct Adjustments {
    pub penalties: Penalties,
    /// Only tokens that some setting affects, so it stays empty for most requests.
    tokens: Vec<Adjustment>,
    /// Each id's place in `tokens`.
    places: HashMap<u32, usize>,
}

impl Adjustments {
    pub fn new(settings: &Sampling, prompt: &[u32]) -> Self {
        let Sampling {
            repetition_penalty: repetition, presence_penalty: presence, frequency_penalty: frequency, ..
        } = *settings;
        let penalties = Penalties { repetition, frequency, presence };
        let mut adjustments = Self { penalties, tokens: Vec::new(), places: HashMap::new() };
        for &(id, bias) in &settings.logit_bias {
            adjustments.entry(id).bias = bias;
        }
        if repetition != 1.0 {
            prompt.iter().for_each(|&id| adjustments.entry(id).is_in_prompt = true);
        }
        adjustments
    }

    fn entry(&mut self, id: u32) -> &mut Adjustment {
        let place = *self.places.entry(id).or_insert_with(|| {
            self.tokens.push(Adjustment { id, ..Adjustment::default() });
            self.tokens.len() - 1
        });
        &mut self.tokens[place]
    }

    pub fn counts_output(&self) -> bool {
        self.penalties != Penalties::NONE
    }

    pub fn count(&mut self, output: u32) {
        if self.counts_output() {
            self.entry(output).times_output += 1;
        }
    }

    /// All of them, with the `barred` tokens too, which are distinct.
    pub fn barring(&self, barred: &[u32]) -> Vec<Adjustment> {
        let mut tokens = self.tokens.clone();
        for &id in barred {
            match self.places.get(&id) {
                Some(&place) => tokens[place].is_barred = true,
                None => tokens.push(Adjustment { id, is_barred: true, ..Adjustment::default() }),
            }
        }
        tokens
    }
}
