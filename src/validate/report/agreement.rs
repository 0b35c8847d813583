//! The outcome of a comparison with the CPU device. The field names are those of `validate --against cpu --json`.

use std::fmt;

use serde::Serialize;

/// How far a device agrees with the CPU device. It prints as a table and serialises.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Agreement {
    /// Whether every call agreed.
    pub passed: bool,
    /// The device under test.
    pub device: String,
    /// False if that is the CPU device too.
    pub is_card: bool,
    /// The tokens that were run.
    pub prompt_ids: Vec<u32>,
    /// In the order of their first calls.
    pub operators: Vec<OperatorAgreement>,
    /// The earliest call that disagreed.
    pub first_disagreement: Option<Disagreement>,
    /// The error that ended the run early, at or after that call.
    pub stopped_by: Option<String>,
}

/// All the compared calls of one operator.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperatorAgreement {
    /// Its C name.
    pub operator: String,
    /// How many there were.
    pub calls: usize,
    /// How many disagreed.
    pub disagreements: usize,
    /// The largest relative L2 error of those that agreed.
    pub worst_rel_l2: f64,
    /// What that call was allowed.
    pub limit: f64,
    /// The module that made that call, unless its error is zero.
    pub worst_in: Option<String>,
}

impl OperatorAgreement {
    pub(crate) fn new(operator: &str) -> Self {
        Self { operator: operator.into(), calls: 0, disagreements: 0, worst_rel_l2: 0.0, limit: 0.0, worst_in: None }
    }

    /// `error` is `None` for a call that disagreed.
    pub(crate) fn count(&mut self, error: Option<f64>, limit: f64, module: &str) {
        self.calls += 1;
        self.disagreements += usize::from(error.is_none());
        if self.worst_in.is_none() {
            self.limit = limit;
        }
        if let Some(error) = error.filter(|&error| error > self.worst_rel_l2) {
            (self.worst_rel_l2, self.limit, self.worst_in) = (error, limit, Some(module.into()));
        }
    }
}

/// A call whose result is wrong, or that the device refused or faulted on.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Disagreement {
    /// Such as `model.layers.3.self_attn`, which counts the norm before it as its own.
    pub module: String,
    /// `prefill` or `decode`.
    pub step: String,
    /// The operator's C name.
    pub operator: String,
    /// The arguments by name, tensors with dtype and shape.
    pub arguments: String,
    /// What is wrong.
    pub reason: String,
    /// The file that the call was saved in.
    pub case: Option<String>,
    /// Why it could not be saved.
    pub save_error: Option<String>,
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} against the CPU device, on {} tokens\n", self.device, self.prompt_ids.len())?;
        writeln!(
            f,
            "{:<32} {:>6} {:>9} {:>16} {:>6}  worst in",
            "operator", "calls", "disagree", "worst agreeing", "limit"
        )?;
        for OperatorAgreement { operator, calls, disagreements, worst_rel_l2, limit, worst_in } in &self.operators {
            let place = worst_in.as_deref().unwrap_or("-");
            writeln!(f, "{operator:<32} {calls:>6} {disagreements:>9} {worst_rel_l2:>16.1e} {limit:>6.0e}  {place}")?;
        }
        writeln!(f)?;
        if !self.is_card {
            writeln!(f, "The device under test is no card, but the CPU device too.")?;
        }
        let Some(first) = &self.first_disagreement else {
            return writeln!(
                f,
                "PASSED: all {} calls agree",
                self.operators.iter().map(|row| row.calls).sum::<usize>()
            );
        };
        writeln!(f, "FAILED: the first call that disagrees is in {} ({})", first.module, first.step)?;
        writeln!(f, "  {}({})\n  {}", first.operator, first.arguments, first.reason)?;
        if let Some(path) = &first.case {
            writeln!(f, "  saved as {path:?}; `ascend-llm doctor --cases` runs that file")?;
        }
        if let Some(error) = &first.save_error {
            writeln!(f, "  not saved: {}", error.escape_debug())?;
        }
        if let Some(error) = &self.stopped_by {
            writeln!(f, "The run ended early: {error}")?;
        }
        Ok(())
    }
}
