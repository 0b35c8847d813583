//! What a validation reached and what it left out, and how its conditions read.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Measurement;
use crate::validate::tap::Condition;

#[derive(Clone, Debug, Default)]
pub(crate) struct Coverage {
    /// In the checked layers together.
    pub(crate) experts: usize,
    pub(crate) experts_reached: usize,
    pub(crate) conditions: BTreeSet<Condition>,
    /// Whether the executor ran one layer at a time.
    pub(crate) is_layer_by_layer: bool,
    /// Whether a caller ran one module, to which no condition applies.
    pub(crate) is_one_module: bool,
    /// What checks at load found wrong. Each fails the validation.
    pub(crate) wrong_results: BTreeSet<String>,
}

impl Coverage {
    /// A sentence for each fact.
    pub(super) fn findings(&self) -> Vec<String> {
        let wrong = self.wrong_results.iter().map(|result| format!("A check at load found a wrong result: {result}."));
        let mut lines: Vec<_> = wrong.collect();
        if self.experts > 0 {
            lines.push(format!("Experts reached: {} of {}.", self.experts_reached, self.experts));
        }
        let steps = self.conditions.iter().filter(|&&condition| condition != Condition::ExpertProbe);
        let steps: Vec<_> = steps.map(Condition::to_string).collect();
        if !steps.is_empty() {
            lines.push(format!("The engine's own steps ran {}.", steps.join(", ")));
        }
        lines.extend(self.left_out().iter().map(|what| format!("Not checked: {what}.")));
        lines
    }

    fn left_out(&self) -> Vec<String> {
        let (unreached, lacks) = (self.experts - self.experts_reached, |condition| {
            !self.is_one_module && !self.conditions.contains(&condition)
        });
        let experts = format!(
            "{unreached} experts that no token chose, since the golden values have no probe rows (as in a dump of version \
             1, or other tensors); scripts/dump_golden.py makes a dump that reaches all"
        );
        let has_stepped = self.conditions.contains(&Condition::Chunks);
        let facts = [
            (unreached > 0, experts.as_str()),
            (lacks(Condition::Chunks), "the engine's own steps, since it could not load the model"),
            (has_stepped && lacks(Condition::PrefixHit), "a prefix hit, for which the context is too short"),
            (has_stepped && lacks(Condition::Replay), "graph replay, since this device captured no decode step"),
            (self.is_layer_by_layer, "engine steps through several layers, which do not fit the device together"),
        ];
        facts.into_iter().filter(|(holds, _)| *holds).map(|(_, what)| what.into()).collect()
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "experts": self.experts,
            "experts_reached": self.experts_reached,
            "conditions": Vec::from_iter(self.conditions.iter().map(|condition| condition.key())),
            "left_out": self.left_out(),
        })
    }
}

impl Condition {
    pub(super) fn key(self) -> &'static str {
        match self {
            Self::ExpertProbe => "expert_probe",
            Self::Chunks => "chunks",
            Self::PrefixHit => "prefix_hit",
            Self::Batch => "batch",
            Self::Decode => "decode",
            Self::Replay => "graph_replay",
            Self::RunAhead => "run_ahead",
            Self::MixedReplay => "mixed_replay",
            Self::LongDecode => "long_decode",
            Self::SpeculativeReplay => "speculative_replay",
        }
    }

    /// The condition, and where in it the error of `run` is largest.
    pub(super) fn place(self, run: &Measurement) -> String {
        match (self, &run.worst) {
            (Self::ExpertProbe, Some(worst)) => format!("{self}, expert {}", worst.expert.unwrap_or(0)),
            (_, Some(worst)) => format!("{self}, {worst}"),
            (_, None) => self.to_string(),
        }
    }

    pub(super) fn json(self, run: &Measurement) -> Value {
        let mut object = run.json();
        object["condition"] = json!(self.key());
        if self == Self::ExpertProbe {
            // A probe's rows are no tokens.
            ["token", "token_id", "step"].into_iter().for_each(|key| object["worst"][key] = Value::Null);
        }
        object
    }
}
