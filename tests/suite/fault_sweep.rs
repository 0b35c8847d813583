//! A failure at every ABI function that the crate calls, one life cycle for each.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use acl_cpu::{Fault, Instance, Options, Profile};
use acl_sys::{Api, Operator};
use ascend_llm::acl::{AbortSignal, Case, DType, Device, Event, Stream, Tensor};
use ascend_llm::checkpoint::IntType;
use ascend_llm::{Engine, EngineBuilder, Error, Request, Result};

use crate::common::{self, within};

/// Groups of numbers that a life cycle computes: token ids, log-probabilities or tensors.
type Answers = Vec<Vec<f32>>;
type Work = dyn Fn(&[Device]) -> Result<Answers> + Send + Sync;

/// All that a program does with its devices between opening and dropping them.
#[derive(Clone)]
struct Cycle {
    ranks: usize,
    profile: Profile,
    work: Arc<Work>,
}

#[derive(Clone, Copy, Debug)]
struct Trial {
    function: &'static str,
    is_task: bool,
    after: u64,
    is_lasting: bool,
    device: Option<usize>,
}

impl Trial {
    fn fault(self) -> Fault {
        let fault = if self.is_task { Fault::task(self.function) } else { Fault::call(self.function) };
        let fault = self.device.into_iter().fold(fault.after(self.after), Fault::on_device);
        if self.is_lasting { fault.lasting() } else { fault }
    }

    /// Whether an engine on one device must go on serving.
    fn is_passing(self) -> bool {
        let kinds = ["aclrtMalloc", "aclnn", "aclCreate", "aclmdlRICaptureBegin", "aclmdlRICaptureTaskGrp"];
        let is_refusal =
            kinds.iter().any(|kind| self.function.starts_with(kind)) || self.function == "aclmdlRICaptureEnd";
        is_refusal && !self.is_task && !self.is_lasting
    }

    fn allowed_leaks(self, failures: u64) -> usize {
        match self.function {
            // A graph that lives on keeps what it uses, and so does a replay that waits for ever for its events.
            "aclmdlRIDestroy" => usize::MAX,
            "aclrtRecordEvent" | "aclrtSetCurrentContext" if self.is_lasting => usize::MAX,
            name if name.contains("Destroy") || name.contains("Free") => failures as usize,
            _ => 0,
        }
    }
}

impl Cycle {
    fn new(work: impl Fn(&[Device]) -> Result<Answers> + Send + Sync + 'static) -> Self {
        Self { ranks: 1, profile: Profile::Current, work: Arc::new(work) }
    }

    fn instance(&self) -> Instance {
        let options = Options::default().strict(true).profile(self.profile).threads(1).devices(self.ranks);
        Instance::new(options.memory(self.ranks << 27).collective_timeout(Duration::from_secs(60)))
    }

    fn run(&self, instance: &Instance) -> Result<Answers> {
        let open = |index| Ok(Device::on_cpu_index(instance, index)?);
        (self.work)(&(0..self.ranks).map(open).collect::<Result<Vec<_>>>()?)
    }

    /// The right answers, and for each function that is met a trial that comes after its last match.
    fn census(&self, device: Option<usize>) -> (Answers, Vec<Trial>) {
        let instance = self.instance();
        let never = |function, is_task| Trial { function, is_task, after: u64::MAX, is_lasting: false, device };
        let trials = Api::default().missing().into_iter().flat_map(|name| [never(name, false), never(name, true)]);
        let counters: Vec<_> = trials.filter_map(|trial| Some((trial, instance.inject(trial.fault()).ok()?))).collect();
        let answers = self.run(&instance).unwrap();
        assert_eq!((instance.leaks(), instance.violations()), (vec![], vec![]));
        let counted = counters.into_iter().map(|(trial, counter)| Trial { after: counter.matches(), ..trial });
        (answers, counted.filter(|trial| trial.after > 0).collect())
    }

    /// What is wrong with the way that `trial` ends.
    fn flaws(&self, trial: Trial, expected: &Answers) -> Vec<String> {
        let instance = self.instance();
        let injection = instance.inject(trial.fault()).unwrap();
        let (cycle, its_instance) = (self.clone(), instance.clone());
        let outcome = within(Duration::from_secs(50), &format!("{trial:?}"), move || cycle.run(&its_instance));

        let (mut flaws, mut leaks) = (instance.violations(), instance.leaks());
        // How often a rank waits in slices depends on the others' pace.
        let is_paced = self.ranks > 1 && trial.function.ends_with("WithTimeout");
        if injection.failures() == 0 && !is_paced {
            flaws.push("the fault never struck".into());
        }
        match &outcome {
            Ok(answers) if agree(answers, expected) => {}
            Ok(answers) => flaws.push(format!("{answers:?} in place of {expected:?}")),
            Err(error @ (Error::EngineStopped { .. } | Error::StepFailed { .. }))
                if self.ranks == 1 && trial.is_passing() =>
            {
                flaws.push(format!("no recovery from: {error}"));
            }
            Err(error)
                if ["injected", "out of device memory"].iter().any(|cause| error.to_string().contains(cause)) => {}
            Err(error) => flaws.push(format!("the error does not name its cause: {error}")),
        }
        if self.ranks > 1 && outcome.is_err() {
            // A rank that is still in a collective when it gives up must leave its stream and memory behind.
            leaks.retain(|leak| leak.starts_with("an acl"));
        }
        if leaks.len() > trial.allowed_leaks(injection.failures()) {
            flaws.push(format!("{} leaks, the first {}", leaks.len(), leaks[0]));
        }
        flaws.iter().take(2).map(|flaw| format!("{} rank(s), {trial:?}: {flaw}", self.ranks)).collect()
    }

    /// Runs the trials that `choose` makes of each entry of the census, and returns their functions.
    fn sweep(&self, device: Option<usize>, choose: impl Fn(Trial) -> Vec<Trial>) -> BTreeSet<&'static str> {
        let (expected, census) = self.census(device);
        let trials: Vec<_> = census.into_iter().flat_map(choose).collect();
        let (queue, flaws) = (Mutex::new(trials.iter()), Mutex::new(Vec::new()));
        let next = || queue.lock().unwrap().next().copied();
        let work = || {
            while let Some(trial) = next() {
                let found = self.flaws(trial, &expected);
                flaws.lock().unwrap().extend(found);
            }
        };
        // Ranks spend most of a failure asleep.
        thread::scope(|scope| (0..2 * self.ranks * self.ranks).for_each(|_| _ = scope.spawn(work)));
        let flaws = flaws.into_inner().unwrap();
        assert!(flaws.is_empty(), "{} flaws in {} trials:\n{}", flaws.len(), trials.len(), flaws.join("\n"));
        trials.iter().map(|trial| trial.function).collect()
    }
}

/// An operator that is refused at load may be replaced by others that round differently.
fn agree(answers: &Answers, expected: &Answers) -> bool {
    let is_close = |(got, expected): (&f32, &f32)| (got - expected).abs() < 0.2;
    answers
        .iter()
        .zip(expected)
        .all(|(got, expected)| got.len() == expected.len() && got.iter().zip(expected).all(is_close))
}

fn middle(counted: Trial) -> Trial {
    Trial { after: counted.after / 2, ..counted }
}

/// The first, a middle and the last match fail once, and from a late one on all do.
fn throughout(counted: Trial) -> Vec<Trial> {
    let places = BTreeSet::from([0, counted.after / 2, counted.after - 1]);
    let lasting = Trial { after: counted.after * 3 / 4, is_lasting: true, ..counted };
    places.into_iter().map(|after| Trial { after, ..counted }).chain([lasting]).collect()
}

/// Loads two layers of the tiny model, prefills in chunks, captures and replays decode steps, samples and scores.
fn engine(configure: fn(EngineBuilder) -> EngineBuilder) -> Cycle {
    let model = common::tiny_with_two_layers();
    Cycle::new(move |devices| {
        let builder = Engine::builder(model.path()).on_devices(devices.to_vec()).deterministic(true);
        let engine = configure(builder.max_model_len(16).kv_blocks(1).max_batch(1).max_step_tokens(3)).build()?;
        let prompt = || Request::ids([5, 700, 9, 600, 41]).temperature(0.0).ignore_eos(true);
        let generate = |request: Request| {
            let ids = again_if_failed(|| engine.submit(request.clone())?.wait())?.token_ids;
            Result::Ok(ids.into_iter().map(|id| id as f32).collect())
        };
        Ok(vec![
            generate(prompt().max_tokens(4))?,
            generate(Request::ids([5]).temperature(0.0).max_tokens(1).logprobs(2))?,
            again_if_failed(|| engine.score(Request::ids([5, 700, 9])))?.logprobs,
        ])
    })
}

fn again_if_failed<T>(request: impl Fn() -> Result<T>) -> Result<T> {
    request().or_else(|error| if matches!(error, Error::StepFailed { .. }) { request() } else { Err(error) })
}

/// What only large models, profiling and other users of the safe layer call.
fn uploads_and_events(devices: &[Device]) -> Result<Answers> {
    let device = &devices[0];
    let (streams, bytes) = ([Stream::new(device)?, Stream::new(device)?], vec![7u8; 10 << 20]);
    let (start, end) = (Event::timed(device)?, Event::timed(device)?);
    streams[1].set_abort_signal(&AbortSignal::new())?;
    streams[0].record(&start)?;
    let mut answers = Vec::new();
    for stream in &streams {
        stream.wait_for(&start)?;
        answers.push(Tensor::from_slice(stream, &bytes, &[bytes.len()])?.narrow(0, bytes.len() - 1, 1)?.to_f32()?);
        stream.record(&end)?;
    }
    Tensor::empty(&streams[0], &[bytes.len()], DType::U8)?.zero()?;
    end.synchronize()?;
    end.is_complete()?;
    end.since(&start)?;
    Ok(answers)
}

/// The smallest stored call of `operator`.
fn stored_call(operator: Operator) -> Option<Cycle> {
    let paths = fs::read_dir(common::repository_path("test-data/vectors")).unwrap().map(|entry| entry.unwrap().path());
    let own = paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with(&format!("{operator}.")));
    let path = own
        .filter(|path| !path.to_string_lossy().contains("refus"))
        .min_by_key(|path| path.metadata().unwrap().len())?;
    let case = Case::read(path).unwrap();
    Some(Cycle::new(move |devices| Ok(vec![vec![case.check(&Stream::new(&devices[0])?)? as f32]])))
}

/// Every function that the safe layer's source calls, through which all of the crate's calls go.
fn functions_in_use() -> BTreeSet<&'static str> {
    // `inspect/` only stands in for functions, or asks for what a report can do without.
    let folders = ["src/acl", "src/acl/device", "src/acl/ops"]
        .map(|folder| fs::read_dir(common::repository_path(folder)).unwrap());
    let paths = folders.into_iter().flatten().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let source: String = paths.map(|path| fs::read_to_string(path).unwrap()).collect();
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let words: BTreeSet<_> = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric())).collect();
    let is_used = |name: &&str| {
        let operator = name.strip_prefix("aclnn").map(|rest| rest.trim_end_matches("GetWorkspaceSize"));
        words.contains(name) || operator.is_some_and(|operator| words.contains(operator))
    };
    Api::default().missing().into_iter().filter(is_used).collect()
}

#[test]
fn every_function_can_fail() {
    let mut swept = engine(|builder| builder).sweep(None, throughout);
    let two_ranks = Cycle { ranks: 2, ..engine(|builder| builder.expert_parallel(true)) };
    let others = [
        (two_ranks, throughout as fn(_) -> _),
        // These ask for AIV mode.
        (Cycle { ranks: 2, ..engine(|builder| builder.deterministic(false)) }, |counted| vec![middle(counted)]),
        (Cycle::new(uploads_and_events), throughout),
        (Cycle { profile: Profile::Cann8_1, ..engine(|builder| builder) }, |counted| vec![middle(counted)]),
        (Cycle { profile: Profile::Next, ..engine(|builder| builder.quantize(IntType::Int4)) }, |counted| {
            vec![middle(counted)]
        }),
    ];
    let mut sweep_the_rest = |cycle: Cycle, choose: fn(Trial) -> Vec<Trial>| {
        // With several ranks, the first's faults and the last's.
        let devices = if cycle.ranks == 1 { vec![None] } else { vec![Some(0), Some(cycle.ranks - 1)] };
        let choose = |counted: Trial| if swept.contains(counted.function) { Vec::new() } else { choose(counted) };
        let new: Vec<_> = devices.into_iter().flat_map(|device| cycle.sweep(device, choose)).collect();
        swept.extend(new);
    };
    others.into_iter().for_each(|(cycle, choose)| sweep_the_rest(cycle, choose));
    Operator::ALL
        .iter()
        .filter_map(|&operator| stored_call(operator))
        .for_each(|call| sweep_the_rest(call, throughout));

    // They are called only to explain another's failure.
    swept.extend(["aclGetRecentErrMsg", "HcclGetErrorString"]);
    // Only an installed CANN is finalised.
    swept.extend(["aclFinalize", "aclnnFinalize"]);
    // Only operators that the CPU device does not have take these.
    swept.extend(["aclCreateFloatArray", "aclDestroyFloatArray", "aclCreateBoolArray", "aclDestroyBoolArray"]);
    let in_use = functions_in_use();
    assert!(in_use.len() > 100, "the scan of the source found only {in_use:?}");
    assert_eq!(in_use.difference(&swept).collect::<Vec<_>>(), [&""; 0], "no life cycle calls these");
}

fn sweep_two_ranks(choose: impl Fn(Trial) -> Vec<Trial>) {
    let cycle = Cycle { ranks: 2, ..engine(|builder| builder) };
    for device in [0, 1] {
        assert!(cycle.sweep(Some(device), &choose).len() > 20);
    }
}

#[test]
fn either_of_two_ranks_can_fail_anywhere() {
    // The ranks take turns.
    let is_its_turn = |counted: Trial| counted.device == Some(counted.function.len() % 2);
    sweep_two_ranks(|counted| if is_its_turn(counted) { vec![middle(counted)] } else { Vec::new() });
}

#[test]
#[ignore = "runs eight times as many life cycles as either_of_two_ranks_can_fail_anywhere"]
fn each_of_two_ranks_can_fail_at_any_time() {
    sweep_two_ranks(throughout);
}
