//! Turns measured errors into verdicts. `docs/guide/validation.md` gives the reasons for the limits.

mod alone;
mod conditions;
mod experts;
mod recorder;
mod states;
mod steps;
mod sums;

use std::collections::BTreeSet;

pub(super) use experts::match_slots;
use experts::{Blame, Swap};
use recorder::TokenRecord;
pub(super) use recorder::{Recorder, Records};

use super::reference::{Floors, Reference};
use super::report::{Location, Measurement, TapReport, Verdict};
use super::tap::{DRAFT, EXPERT_IDS, EXPERT_WEIGHTS, Mode, ROUTER_LOGITS, block_of_ids, split_name};
use crate::Result;
use crate::acl::DType;
use crate::difference::{Difference, worst};

/// Independent roundings add in squares, so this leaves room for nine times as many as the reference makes.
pub(super) const DEFAULT_TOLERANCE: f64 = 3.0;
/// An accumulated error is one draw from a wider spread, since later layers amplify a few early roundings.
const ACCUMULATED_MARGIN: f64 = 1.5;
/// So is a maximum over tokens.
const WORST_TOKEN_MARGIN: f64 = 1.5;
/// The relative L2 error of rounding a tensor once, as a share of the largest relative error of one element.
pub(super) const ONE_ROUNDING: f64 = 0.42;

/// The largest relative error of rounding to `dtype`.
pub(super) fn roundoff(dtype: DType) -> f64 {
    if dtype == DType::F16 { 0.5f64.powi(11) } else { 0.5f64.powi(8) }
}

/// The taps that are due, and so fail if the model never computes them.
pub(super) struct Scope {
    pub(super) layers: BTreeSet<usize>,
    /// Whether the embedding and the head are due too. The other layers then run, to connect them.
    pub(super) whole_model: bool,
}

pub(super) struct Judge<'a> {
    reference: &'a dyn Reference,
    dtype: DType,
    tolerance: f64,
    ranks: usize,
}

/// What one tap is held to in one run.
struct Limits {
    floor: f64,
    limit: f64,
    token_floor: f64,
    token_limit: f64,
}

impl Limits {
    /// The verdict on `rows`, each of which is one `unit`, with no location yet. Also the worst row.
    fn apply(&self, rows: &[TokenRecord], unit: &str) -> (Measurement, usize) {
        let difference = rows.iter().map(|row| row.difference).fold(Difference::default(), Difference::merge);
        let errors: Vec<_> = rows.iter().map(|row| row.difference.relative_l2()).collect();
        let row = worst(errors.iter().copied());
        let (error, row_error) = (difference.relative_l2(), errors[row]);
        let (ratio, row_ratio) = (error / self.floor, row_error / self.token_floor);
        let over = |error: f64, ratio: f64, limit: f64| {
            format!("relative L2 {error:.2e} is {ratio:.1} times the noise floor, over the limit of {limit:.2e}")
        };
        let problem = if difference.non_finite() > 0 {
            Some(format!("{} values are NaN or infinite", difference.non_finite()))
        } else if error > self.limit {
            Some(over(error, ratio, self.limit))
        } else if row_error > self.token_limit {
            Some(format!("one {unit}'s {}", over(row_error, row_ratio, self.token_limit)))
        } else {
            None
        };
        let measurement = Measurement {
            verdict: if problem.is_some() { Verdict::Failed } else { Verdict::Passed },
            difference: Some(difference),
            floor: Some(self.floor),
            limit: Some(self.limit),
            worst_token_ratio: Some(row_ratio),
            token_floor: Some(self.token_floor),
            token_limit: Some(self.token_limit),
            by_token: errors.iter().map(|error| error / self.token_floor).enumerate().collect(),
            by_expert: Vec::new(),
            worst: None,
            note: problem,
        };
        (measurement, row)
    }
}

impl<'a> Judge<'a> {
    pub(super) fn new(reference: &'a dyn Reference, dtype: DType, tolerance: f64) -> Self {
        Self { reference, dtype, tolerance, ranks: 1 }
    }

    /// For a model that is divided among so many.
    pub(super) fn on_ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// In execution order.
    pub(super) fn verdicts(&self, scope: &Scope, records: &Records) -> Result<Vec<TapReport>> {
        let mut taps = Vec::new();
        for floors in self.reference.taps() {
            let layer = split_name(&floors.name).map(|(layer, _)| layer);
            let outside_layers = scope.whole_model && !floors.name.starts_with(DRAFT);
            let is_due = layer.map_or(outside_layers, |layer| scope.layers.contains(&layer));
            let [isolated, accumulated] = [Mode::Isolated, Mode::Accumulated].map(|mode| {
                let tokens = records.taps.get(&(mode, floors.name.clone()))?;
                match block_of_ids(&floors.name) {
                    Some(block) => self.choice(block, mode, tokens),
                    None => Some(self.values(floors, mode, tokens)),
                }
            });
            if is_due || accumulated.is_some() {
                taps.push(TapReport {
                    name: floors.name.clone(),
                    layer,
                    isolated,
                    accumulated,
                    conditions: Vec::new(),
                });
            }
        }
        if let Some(layer) = scope.layers.iter().find(|&&layer| !taps.iter().any(|tap| tap.layer == Some(layer))) {
            return Err(self.reference.refusal(format!("lists layer {layer} but has no tap of it; dump it again")));
        }
        self.add_states(&mut taps, records);
        self.add_conditions(&mut taps, records);
        Ok(taps)
    }

    /// `tokens` tell what was summed over ranks to give the tap, if anything.
    fn limits(&self, floors: &Floors, mode: Mode, tokens: &[TokenRecord]) -> Limits {
        let (floor, token_floor, multiple) = match mode {
            Mode::Isolated => (floors.isolated, floors.isolated_worst_token, self.tolerance),
            Mode::Accumulated => {
                let growth = sums::growth(self.ranks);
                (
                    growth * floors.accumulated,
                    growth * floors.accumulated_worst_token,
                    self.tolerance * ACCUMULATED_MARGIN,
                )
            }
        };
        // Where the reference happens to be exact, a device may still round once.
        let rescale = roundoff(self.dtype) / roundoff(self.reference.noise_dtype());
        let [floor, token_floor] =
            [floor, token_floor].map(|floor| (floor * rescale).max(ONE_ROUNDING * roundoff(self.dtype)));
        let [added, token_added] = sums::added_errors(tokens, roundoff(self.dtype));
        let (floor, token_floor) = (floor.hypot(added), token_floor.hypot(token_added));
        Limits { floor, limit: multiple * floor, token_floor, token_limit: multiple * WORST_TOKEN_MARGIN * token_floor }
    }

    fn locate(&self, token: usize, rank: Option<usize>) -> Location {
        let mut end = 0;
        let step = self.reference.steps().iter().position(|len| {
            end += len;
            token < end
        });
        let (token_id, step) = (self.reference.token_ids()[token], step.unwrap_or(0));
        Location { token, token_id, text: None, step, head: None, expert: None, rank }
    }

    fn values(&self, floors: &Floors, mode: Mode, tokens: &[TokenRecord]) -> Measurement {
        let (name, limits) = (floors.name.as_str(), self.limits(floors, mode, tokens));
        let (mut measurement, token) = limits.apply(tokens, "token");

        let mut location = self.locate(token, tokens[token].rank);
        let part = tokens[token].worst_part;
        let ids_of = |block: &str, token| self.reference.row(&format!("{block}{EXPERT_IDS}"), token);
        if mode == Mode::Isolated {
            let uses = measurement.by_token.iter().filter_map(|&(token, ratio)| Some((ids_of(name, token)?, ratio)));
            measurement.by_expert = experts::mean_by_expert(uses);
        }
        if self.reference.shape(name).is_some_and(|shape| shape.len() > 1) {
            location.head = Some(part);
        } else if name.strip_suffix(ROUTER_LOGITS).is_some_and(|block| ids_of(block, token).is_some()) {
            location.expert = Some(part);
        } else if let Some(ids) = name.strip_suffix(EXPERT_WEIGHTS).and_then(|block| ids_of(block, token)) {
            location.expert = ids.get(part).map(|&id| id as usize);
        } else if let Some(problem) = measurement.note.as_mut().filter(|_| mode == Mode::Isolated) {
            // Only with the golden input is a token's error down to the experts that it uses.
            let errors: Vec<_> = tokens.iter().map(|token| token.difference.relative_l2()).collect();
            let fails = |index: usize| index == token || errors[index].is_nan() || errors[index] > limits.token_limit;
            let uses = (0..tokens.len()).filter_map(|index| Some((ids_of(name, index)?, fails(index))));
            if let Some(Blame { experts, failing_users, passing_users }) = Blame::assign(uses) {
                location.expert = experts.first().copied();
                let suspects = experts.iter().map(usize::to_string).collect::<Vec<_>>().join(" or ");
                let failing = (0..tokens.len()).filter(|&index| fails(index)).count();
                *problem += &format!(
                    "; expert {suspects} serves {failing_users} of the {failing} failing tokens and {passing_users} of the others"
                );
            }
        }
        Measurement { worst: Some(location), ..measurement }
    }

    /// Gives no verdict without the golden logits, which a dump holds only for its chosen layers.
    fn choice(&self, block: &str, mode: Mode, tokens: &[TokenRecord]) -> Option<Measurement> {
        let logits_name = format!("{block}{ROUTER_LOGITS}");
        let floors = self.reference.floors(&logits_name)?;
        // In isolation the router is given the golden logits, so only their rounding can reorder them.
        let noise = if mode == Mode::Isolated { 0.0 } else { self.limits(floors, mode, &[]).token_limit };
        let mut differing = Vec::new();
        for (token, record) in tokens.iter().enumerate().filter(|(_, record)| !record.other_choices.is_empty()) {
            let logits = self.reference.row(&logits_name, token)?;
            let ids = self.reference.row(&format!("{block}{EXPERT_IDS}"), token)?;
            let wrong = record.other_choices.iter().find_map(|choice| {
                Swap::all(choice, &ids).into_iter().find(|swap| match self.reference.grouped_routing() {
                    Some(routing) => !routing.could_choose(block, choice, &logits, noise),
                    None => !swap.is_near_tie(&logits, noise, 2.0 * roundoff(self.dtype)),
                })
            });
            let swap = wrong.unwrap_or_else(|| Swap::all(&record.other_choices[0], &ids)[0]);
            differing.push((token, swap, wrong.is_some(), logits));
        }
        if differing.iter().any(|&(_, _, wrong, _)| wrong) {
            differing.retain(|&(_, _, wrong, _)| wrong);
        }
        let agreed = Measurement {
            verdict: Verdict::Passed,
            difference: None,
            floor: None,
            limit: None,
            worst_token_ratio: None,
            token_floor: None,
            token_limit: None,
            by_token: Vec::new(),
            by_expert: Vec::new(),
            worst: None,
            note: None,
        };
        let Some(&(token, swap, wrong, ref logits)) = differing.first() else { return Some(agreed) };
        let logit = |expert: i64| {
            let logit = usize::try_from(expert).ok().and_then(|expert| logits.get(expert));
            logit.map_or("no such expert".into(), |logit| format!("logit {logit:.4}"))
        };
        let note = format!(
            "{} of {} tokens choose other experts{}: token {token} has {} ({}) for {} ({})",
            differing.len(),
            tokens.len(),
            if wrong { "" } else { " in a near-tie" },
            swap.ours,
            if swap.repeated { "twice".into() } else { logit(swap.ours) },
            swap.golden,
            logit(swap.golden as i64),
        );
        Some(Measurement {
            verdict: if wrong { Verdict::Failed } else { Verdict::NearTie },
            worst: Some(Location { expert: Some(swap.golden), ..self.locate(token, tokens[token].rank) }),
            note: Some(note),
            ..agreed
        })
    }
}
