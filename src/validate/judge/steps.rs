//! Measures the taps of the executor's steps against the plain run's.

use std::collections::BTreeMap;

use super::recorder::{TokenRecord, measure};
use crate::difference::{Difference, worst};
use crate::validate::drive::{PlainRun, StepRow};
use crate::validate::tap::{Condition, EXPERT_WEIGHTS, ROUTER_LOGITS, block_of_ids};

/// The rows of one tap under one condition, in the order in which they ran.
#[derive(Clone, Debug, Default)]
pub(super) struct StepRecord {
    /// The token that each is a copy of.
    pub(super) tokens: Vec<usize>,
    pub(super) rows: Vec<TokenRecord>,
    pub(super) has_heads: bool,
    is_sharded: bool,
}

#[derive(Debug, Default)]
pub(crate) struct StepRecords(pub(super) BTreeMap<(Condition, String), StepRecord>);

impl StepRecords {
    pub(crate) fn record(&mut self, plain: &PlainRun, row: StepRow) {
        let Some(expected) = plain.computed(row.name, row.token) else { return };
        let logits =
            block_of_ids(row.name).and_then(|block| plain.computed(&format!("{block}{ROUTER_LOGITS}"), row.token));
        // Experts that tie may change places, so a choice is measured by the logits and the weights that it has.
        let [ours, expected] = [row.values, expected].map(|values| {
            let mut values = values.to_vec();
            if let Some(logits) = logits {
                let logit = |id: f32| logits.get(id as usize).filter(|_| id >= 0.0).copied().unwrap_or(f32::NAN);
                values.iter_mut().for_each(|id| *id = logit(*id));
            }
            if logits.is_some() || row.name.ends_with(EXPERT_WEIGHTS) {
                values.sort_by(f32::total_cmp);
            }
            values
        });
        let mut measured = measure(&ours, &expected, ours.len() / row.shape[0], None);
        measured.worst_part += row.shard.map_or(0, |shard| shard.start);
        let record = self.0.entry((row.condition, row.name.into())).or_default();
        (record.has_heads, record.is_sharded) = (row.shape.len() > 1, row.shard.is_some());
        record.tokens.push(row.token);
        record.rows.push(measured);
    }

    /// Joins the parts of a sharded row, and takes the worst copy of any other. Only rank 0 has logits.
    pub(super) fn merge(ranks: &[&Self]) -> Self {
        let merged = ranks[0].0.iter().map(|(key, first)| {
            let rows = (0..first.rows.len()).map(|row| {
                let parts: Vec<_> = ranks.iter().filter_map(|rank| rank.0.get(key)?.rows.get(row)).collect();
                if !first.is_sharded {
                    return TokenRecord::worst_of(&parts);
                }
                let rank = worst(parts.iter().map(|part| part.difference.max_abs()));
                let mut whole = parts[rank].clone();
                whole.difference =
                    parts.iter().map(|part| part.difference).fold(Difference::default(), Difference::merge);
                whole.rank = Some(rank);
                whole
            });
            (key.clone(), StepRecord { rows: rows.collect(), ..first.clone() })
        });
        Self(merged.collect())
    }
}
