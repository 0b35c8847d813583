//! A model against a golden dump: joins the reference, the driver and the judge.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use super::drive::{Route, Stage};
use super::files::{self, PendingFile};
use super::foreign;
use super::judge::{self, Judge, Scope};
use super::prompt::Prompt;
use super::reference::{Dump, DumpWriter, Reference};
use super::report::{self, Coverage, Report};
use super::run::{Outcome, Run};
use super::tap::{DRAFT, EMBEDDING, LOGITS};
use crate::acl::Device;
use crate::checkpoint::{self, Checkpoint, Config};
use crate::error::ensure;
use crate::weights::Sharding;
use crate::{Error, Result};

/// A comparison of one model with one golden dump.
#[must_use]
pub struct Validation {
    model: PathBuf,
    overrides: checkpoint::Overrides,
    golden: PathBuf,
    prompt: Option<Prompt>,
    layers: Option<BTreeSet<usize>>,
    tolerance: f64,
    expert_parallel: bool,
    save: Option<PathBuf>,
    html: Option<PathBuf>,
    progress: Box<dyn FnMut(usize, usize) + Send>,
}

impl Validation {
    /// `model` is a folder or a hub id. `golden` must not change during [`run`](Self::run).
    ///
    /// It is a dump, or any of transformers' module outputs under their paths: in a safetensors file or, with the
    /// `tensor-files` feature, in a PyTorch dict, a folder of `.npy` files or an msprobe dump.
    pub fn new(model: impl Into<PathBuf>, golden: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            overrides: checkpoint::Overrides::default(),
            golden: golden.into(),
            prompt: None,
            layers: None,
            tolerance: judge::DEFAULT_TOLERANCE,
            expert_parallel: false,
            save: None,
            html: None,
            progress: Box::new(|_, _| {}),
        }
    }

    /// The text that the golden tensors are of, if they are no dump and have no `input_ids`. It is taken as it stands.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: Some(Prompt::Text(text.into())), ..self }
    }

    /// Like [`prompt`](Self::prompt), as token ids.
    pub fn prompt_ids(self, ids: impl Into<Vec<u32>>) -> Self {
        Self { prompt: Some(Prompt::Ids(ids.into())), ..self }
    }

    /// Loads and checks only these layers. After a gap, the accumulated run starts again from the golden input.
    pub fn layers(self, layers: impl IntoIterator<Item = usize>) -> Self {
        Self { layers: Some(layers.into_iter().collect()), ..self }
    }

    /// Sets how many times its noise floor a tap's isolated error may be, 3 by default. The other limits follow.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Gives each rank of [`run_sharded`](Self::run_sharded) whole experts, instead of a part of every expert.
    pub fn expert_parallel(self, expert_parallel: bool) -> Self {
        Self { expert_parallel, ..self }
    }

    /// Changes the model's config, for a dump that was made with the same changes. With a
    /// [`draft_method`](checkpoint::Overrides::draft_method), the head's logits are checked too.
    pub fn overrides(self, overrides: checkpoint::Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// Also writes the accumulated run's taps as a dump, which can be the golden one of a later validation.
    pub fn save_taps(self, path: impl Into<PathBuf>) -> Self {
        Self { save: Some(path.into()), ..self }
    }

    /// Also writes the report as one self-contained web page.
    pub fn save_html(self, path: impl Into<PathBuf>) -> Self {
        Self { html: Some(path.into()), ..self }
    }

    /// Calls `progress` with the number of layers done and to do in all.
    pub fn on_progress(self, progress: impl FnMut(usize, usize) + Send + 'static) -> Self {
        Self { progress: Box::new(progress), ..self }
    }

    /// Runs the model on `device`. Wrong numbers are no error, but a report that has not [passed](Report::passed).
    ///
    /// # Errors
    /// If the dump is damaged or of another architecture or shape, the model cannot be run, or a file cannot be
    /// written.
    pub fn run(self, device: &Device) -> Result<Report> {
        self.run_sharded(std::slice::from_ref(device))
    }

    /// Like [`run`](Self::run), with the model divided among `devices` as [`Sharding`] describes. The floors then
    /// include the rounding of sums over ranks, and every rank is held to the limits.
    ///
    /// # Errors
    /// Also if the model cannot be divided among that many, or a rank fails, which ends the others.
    pub fn run_sharded(mut self, devices: &[Device]) -> Result<Report> {
        ensure!(!devices.is_empty(), "no device is given; give one for each rank");
        self.check_settings()?;
        let checkpoint = Checkpoint::open_with(checkpoint::locate(&self.model)?, &self.overrides)?;
        self.check_outputs(&checkpoint)?;
        Sharding::check(checkpoint.config(), devices.len(), self.expert_parallel)?;
        // Opened first, so that a wrong path does not cost a run.
        let page = self.html.as_deref().map(PendingFile::create).transpose()?;
        let (golden, origin) = foreign::open(&self.golden, &checkpoint, self.prompt.as_ref(), self.layers.as_ref())?;
        let scope = self.scope(&golden)?;
        let unchecked_head = check_draft_head(&golden, checkpoint.config())?;
        let mut route = route(&golden, &scope, checkpoint.config().num_layers);
        if self.layers.is_none() && origin.as_ref().is_some_and(|origin| origin.holds(EMBEDDING)) {
            route.stages.insert(Stage::Embedding);
            route.isolated.insert(Stage::Embedding);
        }
        let mut dump = self.save.as_deref().map(|path| DumpWriter::create(path, &golden)).transpose()?;

        let run =
            Run { checkpoint: &checkpoint, reference: &golden, route: &route, expert_parallel: self.expert_parallel };
        let outcome = run.on(devices, dump.as_mut(), &mut self.progress)?;

        let mut report = self.report(&golden, checkpoint.config(), scope, outcome, devices)?;
        if let Some(origin) = origin {
            origin.relabel(&mut report);
        }
        report.notes.extend(unchecked_head);
        report.spell_failing_tokens(&checkpoint);
        if let Some(dump) = dump {
            dump.finish(&report.layers, &report.device)?;
        }
        if let Some(mut page) = page {
            page.write_at(0, report.to_html().as_bytes())?;
            page.commit()?;
        }
        Ok(report)
    }

    pub(super) fn report(
        &self,
        golden: &Dump,
        config: &Config,
        scope: Scope,
        Outcome { dtype, records, notes }: Outcome,
        devices: &[Device],
    ) -> Result<Report> {
        let judge = Judge::new(golden, dtype, self.tolerance).on_ranks(devices.len());
        Ok(Report {
            taps: judge.verdicts(&scope, &records)?,
            coverage: Coverage {
                is_layer_by_layer: notes.is_layer_by_layer,
                wrong_results: notes.wrong_results,
                ..judge.coverage(config, &scope, &records)
            },
            unchecked: records.unchecked.into_iter().collect(),
            unused: Vec::new(),
            notes: Vec::new(),
            model: self.model.display().to_string(),
            golden: self.golden.display().to_string(),
            producer: golden.producer().into(),
            device: self.describe(devices),
            dtype,
            steps: golden.steps().to_vec(),
            layers: scope.layers,
            tolerance: self.tolerance,
        })
    }

    fn describe(&self, devices: &[Device]) -> String {
        let mut names: Vec<_> = devices.iter().map(Device::to_string).collect();
        names.dedup();
        let (names, kind) = (names.join(", "), if self.expert_parallel { "expert" } else { "tensor" });
        if devices.len() == 1 { names } else { format!("{names}; {} ranks, {kind} parallel", devices.len()) }
    }

    fn check_settings(&self) -> Result<()> {
        if !(self.tolerance > 0.0 && self.tolerance.is_finite()) {
            let value = self.tolerance.to_string();
            return Err(Error::BadSetting { name: "tolerance", value, expected: "a number above 0" });
        }
        ensure!(
            self.layers.as_ref().is_none_or(|layers| !layers.is_empty()),
            "no layer is chosen; choose at least one"
        );
        let paths: Vec<_> =
            [Some(&self.golden), self.save.as_ref(), self.html.as_ref()].into_iter().flatten().collect();
        for (index, path) in paths.iter().enumerate() {
            ensure!(
                !paths[..index].iter().any(|earlier| files::resolve(earlier) == files::resolve(path)),
                "{} is named twice and would be overwritten; give the golden dump, the saved taps and the report a \
                 file each",
                path.display()
            );
        }
        Ok(())
    }

    fn check_outputs(&self, checkpoint: &Checkpoint) -> Result<()> {
        for output in self.save.iter().chain(&self.html) {
            for (input, whose) in [(checkpoint.dir(), "the model"), (self.golden.as_path(), "the golden tensors")] {
                let problem = format!("is a file of {whose} and would be overwritten; give another name");
                ensure!(!files::would_replace(output, input), "{} {problem}", output.display());
            }
        }
        Ok(())
    }

    pub(super) fn scope(&self, golden: &Dump) -> Result<Scope> {
        let layers = self.layers.clone().unwrap_or_else(|| golden.layers.clone());
        if layers.is_empty() {
            return Err(golden.refusal("holds no layer; dump it again".into()));
        }
        if let Some(layer) = layers.difference(&golden.layers).next() {
            let held = report::ranges(&golden.layers);
            return Err(golden.refusal(format!("has no layer {layer}; choose among {held}, or dump it again")));
        }
        let whole_model = self.layers.is_none() && golden.shape(LOGITS).is_some();
        Ok(Scope { layers, whole_model })
    }
}

/// Refuses a dump without the taps of the head that is to be checked. Gives a note if it has some that are not checked.
fn check_draft_head(golden: &Dump, config: &Config) -> Result<Option<String>> {
    let has_head = golden.taps().iter().any(|tap| tap.name.starts_with(DRAFT));
    if config.draft.is_some() && !has_head {
        let flag = if config.eagle3().is_some() { "--draft-model" } else { "--draft-method mtp" };
        return Err(golden.refusal(format!("has no taps of a draft head; give scripts/dump_golden.py {flag} too")));
    }
    let note = "Not checked: the dump's draft head, which needs --draft-model or --draft-method mtp.";
    Ok((has_head && config.draft.is_none()).then(|| note.into()))
}

/// The walk through a model of `depth` layers that computes every tap in `scope`.
pub(super) fn route<'a>(reference: &'a dyn Reference, scope: &Scope, depth: usize) -> Route<'a> {
    let is_due = |stage: &Stage| match stage {
        Stage::Layer(index) => scope.layers.contains(index),
        Stage::Embedding | Stage::Head => scope.whole_model,
    };
    Route {
        token_ids: reference.token_ids(),
        steps: reference.steps(),
        stages: Stage::all(depth).filter(|stage| scope.whole_model || is_due(stage)).collect(),
        isolated: Stage::all(depth).filter(is_due).collect(),
        fuses_stages: true,
        logits_from: 0,
    }
}

impl fmt::Debug for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Validation").field("model", &self.model).field("golden", &self.golden).finish_non_exhaustive()
    }
}
