//! Listens to both runs: measures each tap against the golden one, and decides what the run carries on with.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::experts::{self, Swap};
use super::steps::StepRecords;
use super::sums::Terms;
use crate::Result;
use crate::difference::{Difference, worst};
use crate::layers::Shard;
use crate::validate::reference::{Reference, reweigh};
use crate::validate::tap::{EXPERT_WEIGHTS, Listener, Mode, ROUTER_LOGITS, Tap, block_of_ids};

/// One token's share of one tap.
#[derive(Clone, Debug, Default)]
pub(super) struct TokenRecord {
    pub(super) difference: Difference,
    /// The worst place on the axis after the tokens': a head, or an element.
    pub(super) worst_part: usize,
    /// The experts of each rank that chose other ones than the reference.
    pub(super) other_choices: Vec<Vec<f32>>,
    /// Whether `worst_part` was gathered from another rank.
    is_foreign: bool,
    /// The first rank that computed the worst part, unless all did alike.
    pub(super) rank: Option<usize>,
    pub(super) terms: Terms,
}

impl TokenRecord {
    /// The worst of each rank's record of one token.
    pub(super) fn worst_of(ranks: &[&Self]) -> Self {
        let badness = |record: &Self| record.difference.relative_l2() + record.other_choices.len() as f64;
        let worst = ranks[worst(ranks.iter().map(|record| badness(record)))];
        let is_source = |record: &Self| !record.is_foreign && badness(record).total_cmp(&badness(worst)).is_eq();
        let all_alike = ranks.iter().all(|record| is_source(record));
        Self {
            rank: ranks.iter().position(|record| is_source(record)).filter(|_| !all_alike),
            other_choices: ranks.iter().flat_map(|record| record.other_choices.iter().cloned()).collect(),
            terms: ranks.iter().map(|record| record.terms).fold(Terms::default(), Terms::merge),
            ..worst.clone()
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Records {
    pub(super) taps: HashMap<(Mode, String), Vec<TokenRecord>>,
    /// Taps of checked modules that the dump does not have.
    pub(crate) unchecked: BTreeSet<String>,
    pub(crate) steps: StepRecords,
}

impl Records {
    /// Judges each token by its worst rank, so that a fault is seen where ranks should all compute the same. `ranks`
    /// is not empty, and all ran the same taps.
    pub(crate) fn merge(ranks: &[Self]) -> Self {
        let taps = ranks[0].taps.iter().map(|(key, tokens)| {
            let of_token = |token| ranks.iter().map(|rank| &rank.taps[key][token]).collect::<Vec<_>>();
            (key.clone(), (0..tokens.len()).map(|token| TokenRecord::worst_of(&of_token(token))).collect())
        });
        let steps = StepRecords::merge(&Vec::from_iter(ranks.iter().map(|rank| &rank.steps)));
        Self { taps: taps.collect(), unchecked: ranks[0].unchecked.clone(), steps }
    }
}

pub(crate) struct Recorder<'a> {
    reference: &'a dyn Reference,
    records: Records,
    /// The order that puts the weights of the latest choice of experts beside the golden ids.
    weight_order: Vec<usize>,
    /// The latest router logits.
    logits: Vec<f32>,
    /// The tokens of the latest step that chose other experts, with their golden ones.
    overruled: Vec<(usize, Vec<f32>)>,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(reference: &'a dyn Reference) -> Self {
        Self {
            reference,
            records: Records::default(),
            weight_order: Vec::new(),
            logits: Vec::new(),
            overruled: Vec::new(),
        }
    }

    pub(crate) fn finish(self) -> Records {
        self.records
    }

    /// Makes the router's weights those of the golden experts, with which the run carries on.
    fn align_weights(&mut self, tap: &mut Tap) {
        tap.values = std::mem::take(&mut self.weight_order).into_iter().map(|slot| tap.values[slot]).collect();
        // Under softmax, experts that nearly tie have nearly the same weight.
        if self.reference.grouped_routing().is_some() {
            let experts = self.logits.len() / tap.tokens.len();
            for (token, ids) in &self.overruled {
                let weights = &mut tap.values[token * ids.len()..][..ids.len()];
                reweigh(weights, ids, &self.logits[token * experts..][..experts]);
            }
        }
    }

    fn golden_rows(&self, tap: &Tap) -> Result<Option<Vec<f32>>> {
        match self.reference.shape(tap.name) {
            Some(shape) if shape != tap.shape => Err(self.reference.refusal(format!(
                "holds {shape:?} for each token of {}, but the model computes {:?}; dump this model",
                tap.name, tap.shape
            ))),
            _ => Ok(self.reference.rows(tap.name, tap.tokens.clone())),
        }
    }
}

impl Listener for Recorder<'_> {
    fn input(&mut self, _: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>> {
        let missing = || self.reference.refusal(format!("lacks {name}, the input of a layer; dump it again"));
        self.reference.rows(name, tokens).ok_or_else(missing)
    }

    fn has_probe(&self, block: &str) -> bool {
        self.reference.probe_floor(block).is_some()
    }

    fn has_state(&self, name: &str) -> bool {
        self.reference.states().iter().any(|state| state.name == name)
    }

    fn tap(&mut self, mut tap: Tap) -> Result<Option<Vec<f32>>> {
        let reordered = tap.name.ends_with(EXPERT_WEIGHTS) && self.weight_order.len() == tap.values.len();
        if reordered {
            self.align_weights(&mut tap);
        }
        let golden = self.golden_rows(&tap)?;
        if tap.name.ends_with(ROUTER_LOGITS) {
            self.logits.clone_from(golden.as_ref().filter(|_| tap.mode == Mode::Isolated).unwrap_or(&tap.values));
        }
        let Some(golden) = golden else {
            if tap.mode == Mode::Isolated {
                self.records.unchecked.insert(tap.name.into());
            }
            return Ok(reordered.then_some(tap.values));
        };

        let width = golden.len() / tap.tokens.len();
        let rows = tap.values.chunks(width).zip(golden.chunks(width));
        let records = self.records.taps.entry((tap.mode, tap.name.into())).or_default();
        let is_choice = block_of_ids(tap.name).is_some();
        if is_choice {
            self.weight_order.clear();
            self.overruled.clear();
            for (token, (ours, golden)) in rows.enumerate() {
                self.weight_order.extend(experts::match_slots(ours, golden).iter().map(|slot| token * width + slot));
                let mut record = TokenRecord::default();
                if !Swap::all(ours, golden).is_empty() {
                    record.other_choices.push(ours.to_vec());
                    self.overruled.push((token, golden.to_vec()));
                }
                records.push(record);
            }
        } else {
            let mut terms = tap.term.iter().flat_map(|term| term.chunks(width));
            records.extend(rows.map(|(ours, golden)| TokenRecord {
                terms: terms.next().map(|term| Terms::of_one_rank(term, ours)).unwrap_or_default(),
                ..measure(ours, golden, width / tap.shape[0], tap.shard)
            }));
        }

        // The floors were measured with the golden experts, and one flipped near-tie would swamp every later tap.
        let forced = is_choice || tap.mode == Mode::Isolated;
        let values = if forced { golden } else { tap.values };
        Ok((forced || reordered).then_some(values))
    }
}

pub(super) fn measure(ours: &[f32], golden: &[f32], part_len: usize, shard: Option<Shard>) -> TokenRecord {
    let errors = ours.iter().zip(golden).map(|(&ours, &golden)| (f64::from(ours) - f64::from(golden)).powi(2));
    let errors: Vec<_> = errors.collect();
    let worst_part = worst(errors.chunks(part_len).map(|part| part.iter().sum()));
    let is_foreign = shard.is_some_and(|own| !(own.start..own.start + own.len).contains(&(worst_part % own.whole)));
    TokenRecord { difference: Difference::between(ours, golden), worst_part, is_foreign, ..TokenRecord::default() }
}
