//! Verdicts on the probes of the experts and on the executor's steps.

use std::collections::{BTreeMap, BTreeSet};

use super::recorder::{Records, TokenRecord};
use super::steps::StepRecord;
use super::{Judge, Limits, ONE_ROUNDING, Scope, roundoff, sums};
use crate::checkpoint::Config;
use crate::validate::reference::Floors;
use crate::validate::report::{Coverage, Location, Measurement, TapReport, Verdict};
use crate::validate::tap::{Condition, EXPERT_IDS, Mode, PROBE_OUTPUT, split_name};

impl Judge<'_> {
    /// Adds what ran under each condition to `taps`. One that the reference lacks joins them only if it fails.
    pub(super) fn add_conditions(&self, taps: &mut Vec<TapReport>, records: &Records) {
        for tap in taps.iter_mut() {
            let probe = records.taps.get(&(Mode::Isolated, format!("{}{PROBE_OUTPUT}", tap.name)));
            if let Some((rows, floor)) = probe.zip(self.reference.probe_floor(&tap.name)) {
                tap.conditions.push((Condition::ExpertProbe, self.probe(floor, rows)));
            }
        }
        for ((condition, name), record) in &records.steps.0 {
            let measurement = self.step(name, record, records);
            match taps.iter_mut().find(|tap| tap.name == *name) {
                Some(tap) => tap.conditions.push((*condition, measurement)),
                None if measurement.verdict == Verdict::Failed => taps.push(TapReport {
                    name: name.clone(),
                    layer: split_name(name).map(|(layer, _)| layer),
                    isolated: None,
                    accumulated: None,
                    conditions: vec![(*condition, measurement)],
                }),
                None => {}
            }
        }
    }

    /// Any few tokens may be the worst ones, so all are held to `token_floor`.
    fn limits_of_a_few(&self, token_floor: f64, sums: &[TokenRecord]) -> Limits {
        let (isolated, isolated_worst_token) = (token_floor, token_floor);
        let floors = Floors {
            name: String::new(),
            isolated,
            isolated_worst_token,
            accumulated: 0.0,
            accumulated_worst_token: 0.0,
        };
        let limits = self.limits(&floors, Mode::Isolated, sums);
        Limits { floor: limits.token_floor, limit: self.tolerance * limits.token_floor, ..limits }
    }

    fn probe(&self, floor: f64, rows: &[TokenRecord]) -> Measurement {
        let limits = self.limits_of_a_few(floor, rows);
        let (mut measurement, mut expert) = limits.apply(rows, "expert");
        measurement.by_expert = std::mem::take(&mut measurement.by_token);
        // A NaN also spoils the rows just before, in which its expert has a slot of no weight.
        let is_spoilt = |row: usize| rows[row % rows.len()].difference.non_finite() > 0;
        expert = (0..rows.len()).find(|&row| is_spoilt(row) && !is_spoilt(row + 1)).unwrap_or(expert);
        if let Some(note) = &mut measurement.note {
            let failing = rows.iter().map(|row| row.difference.relative_l2());
            let failing = failing.filter(|error| error.is_nan() || *error > limits.token_limit).count();
            *note += &format!("; {failing} of {} experts fail, and the worst is expert {expert}", rows.len());
        }
        Measurement {
            worst: Some(Location { expert: Some(expert), ..self.locate(0, rows[expert].rank) }),
            ..measurement
        }
    }

    fn step(&self, name: &str, record: &StepRecord, records: &Records) -> Measurement {
        let isolated = records.taps.get(&(Mode::Isolated, name.into()));
        let floor = match self.reference.floors(name).filter(|_| isolated.is_some()) {
            Some(floors) => floors.isolated_worst_token,
            // Nothing has measured this module, so it is allowed a few roundings.
            None => 2.0 * ONE_ROUNDING * roundoff(self.reference.noise_dtype()) * sums::factor(name, self.ranks),
        };
        let limits = self.limits_of_a_few(floor, isolated.map_or(&[], Vec::as_slice));
        let (mut measurement, row) = limits.apply(&record.rows, "token");
        let mut worst_copies = BTreeMap::new();
        for &(row, ratio) in &measurement.by_token {
            let worst = worst_copies.entry(record.tokens[row]).or_insert(ratio);
            *worst = std::cmp::max_by(*worst, ratio.abs(), f64::total_cmp);
        }
        measurement.by_token = worst_copies.into_iter().collect();
        let head = record.has_heads.then_some(record.rows[row].worst_part);
        Measurement {
            worst: Some(Location { head, ..self.locate(record.tokens[row], record.rows[row].rank) }),
            ..measurement
        }
    }

    /// Counts the experts of the layers in `scope`, and lists the conditions that ran.
    pub(crate) fn coverage(&self, config: &Config, scope: &Scope, records: &Records) -> Coverage {
        let experts = config.moe.as_ref().map_or(0, |moe| moe.num_experts);
        let mut coverage = Coverage::default();
        coverage.conditions.extend(records.steps.0.keys().map(|(condition, _)| *condition));
        for block in scope.layers.iter().filter(|&&layer| config.is_sparse(layer)) {
            let block = format!("model.layers.{block}.mlp");
            coverage.experts += experts;
            if self.reference.probe_floor(&block).is_some() {
                coverage.conditions.insert(Condition::ExpertProbe);
                coverage.experts_reached += experts;
            } else if self.reference.floors(&block).is_some() {
                let ids = self.reference.rows(&format!("{block}{EXPERT_IDS}"), 0..self.reference.token_ids().len());
                coverage.experts_reached += BTreeSet::from_iter(ids.into_iter().flatten().map(|id| id as usize)).len();
            }
        }
        coverage
    }
}
