//! The hook that repeats each call on the CPU device and counts the outcomes.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use acl_cpu::{Instance, Options, Profile};

use crate::Result;
use crate::acl::{self, Call, Case, Device, Hook, Stream};
use crate::validate::files::PendingFile;
use crate::validate::report::{Agreement, Disagreement, OperatorAgreement};

#[derive(Clone)]
pub(super) struct CallSite {
    pub(super) module: String,
    /// `prefill` or `decode`.
    pub(super) step: &'static str,
}

pub(super) struct Referee {
    device: Device,
    reference: Stream,
    case_path: Option<PathBuf>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// `None` lets calls pass unseen.
    site: Option<CallSite>,
    operators: Vec<OperatorAgreement>,
    first: Option<Disagreement>,
}

impl Referee {
    pub(super) fn new(device: &Device, case_path: Option<PathBuf>) -> Result<Self> {
        // Not from the environment, whose settings are for the device under test.
        let cpu = Device::on_cpu(&Instance::new(Options::default().profile(Profile::Current)))?;
        Ok(Self { device: device.clone(), reference: Stream::new(&cpu)?, case_path, tally: Mutex::default() })
    }

    pub(super) fn watch(&self, site: Option<CallSite>) {
        self.tally().site = site;
    }

    /// `run` is how the model's run ended. A failure after a disagreement most likely comes of it, so both are reported.
    pub(super) fn conclude(&self, prompt_ids: Vec<u32>, run: Result<()>) -> Result<Agreement> {
        let Tally { operators, first, .. } = std::mem::take(&mut *self.tally());
        let stopped_by = match run {
            Err(error) if first.is_none() => return Err(error),
            run => run.err().map(|error| error.to_string()),
        };
        Ok(Agreement {
            passed: first.is_none(),
            device: self.device.to_string(),
            is_card: self.device.is_card(),
            prompt_ids,
            operators,
            first_disagreement: first,
            stopped_by,
        })
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn disagreement(
        &self,
        CallSite { module, step }: CallSite,
        call: &Call,
        reason: String,
        case: Case,
    ) -> Disagreement {
        let saved = self.case_path.as_ref().map(|path| -> Result<String> {
            let mut file = PendingFile::create(path)?;
            file.write_at(0, &case.shrunk(&self.device, &self.reference).to_bytes()?)?;
            Ok(file.commit_as_new()?.display().to_string())
        });
        let (case, save_error) = match saved.transpose() {
            Ok(case) => (case, None),
            Err(error) => (None, Some(error.to_string())),
        };
        let (operator, arguments) = (call.operator.to_string(), call.to_string());
        Disagreement { module, step: step.into(), operator, arguments, reason, case, save_error }
    }
}

impl Hook for Referee {
    fn checks_results(&self) -> bool {
        true
    }

    fn around(&self, call: &Call, queue: &dyn Fn() -> acl::Result<()>) -> acl::Result<()> {
        let Some(site) = self.tally().site.clone() else { return queue() };
        let mut case = Case::of_call(call)?;
        case.expect_results_of(&self.reference).map_err(|error| {
            acl::Error::Invalid(format!("the CPU device cannot repeat a call of {}: {error}", site.module))
        })?;
        let results = queue().and_then(|()| call.results());
        let verdict = match &results {
            Ok(results) => case.compare(results).map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };

        let mut tally = self.tally();
        let name = call.operator.name();
        let row = tally.operators.iter().position(|row| row.operator == name).unwrap_or_else(|| {
            tally.operators.push(OperatorAgreement::new(name));
            tally.operators.len() - 1
        });
        tally.operators[row].count(verdict.as_ref().ok().copied(), case.limit(), &site.module);
        if let (Err(reason), None) = (verdict, &tally.first) {
            tally.first = Some(self.disagreement(site, call, reason, case));
        }
        results.map(drop)
    }
}
