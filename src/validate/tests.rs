//! Faults that no checkpoint can express, planted in the model's options or between the device and the recorder.
//! Those that one can are in `tests/suite/validate.rs`.

use std::ops::Range;
use std::path::Path;

use super::judge::Recorder;
use super::reference::Dump;
use super::run::Outcome;
use super::tap::{Listener, Mode, Tap};
use super::{Report, Validation, drive, validation};
use crate::acl::{Device, Operator, Stream, faulty};
use crate::checkpoint::{Checkpoint, Config};
use crate::weights::Loader;
use crate::{Result, difference};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Changes taps as a faulty kernel would: the recorder sees the wrong values, and the run carries on with them.
struct Faulty<'a, F> {
    inner: &'a mut dyn Listener,
    fault: F,
    /// What the run carried on with at each tap.
    carried: Carried,
}

type Carried = std::collections::HashMap<String, Vec<f32>>;

impl<F: FnMut(&mut Tap, &Carried)> Listener for Faulty<'_, F> {
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>> {
        self.inner.input(mode, name, tokens)
    }

    fn tap(&mut self, mut tap: Tap) -> Result<Option<Vec<f32>>> {
        (self.fault)(&mut tap, &self.carried);
        let (name, own) = (tap.name.to_owned(), tap.values.clone());
        let values = self.inner.tap(tap)?.unwrap_or(own);
        self.carried.insert(name, values.clone());
        Ok(Some(values))
    }
}

fn validate(edit: impl FnOnce(&mut Config), fault: impl FnMut(&mut Tap, &Carried)) -> Report {
    let instance = acl_cpu::Instance::new(acl_cpu::Options::from_env().unwrap().strict(true).memory(256 << 20));
    let stream = Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap();
    let golden = Dump::open(&Path::new(ROOT).join("test-data/golden/tiny-qwen3-moe.safetensors")).unwrap();
    let mut checkpoint = Checkpoint::open(Path::new(ROOT).join("test-data/tiny-qwen3-moe")).unwrap();
    edit(checkpoint.config_mut());
    let settings = Validation::new("", "");
    let scope = settings.scope(&golden).unwrap();
    let route = validation::route(&golden, &scope, checkpoint.config().num_layers);
    let mut recorder = Recorder::new(&golden);
    let mut faulty = Faulty { inner: &mut recorder, fault, carried: Carried::new() };
    let loader = Loader::new(&stream, &checkpoint).unwrap();
    drive::listen(&loader, &route, &mut faulty, &mut |_, _| {}).unwrap();
    let outcome = Outcome { dtype: loader.dtype(), records: recorder.finish(), notes: Default::default() };
    settings.report(&golden, checkpoint.config(), scope, outcome, &[stream.device().clone()]).unwrap()
}

fn failing_alone(report: &Report) -> Vec<&str> {
    report.taps.iter().filter(|tap| tap.fails_alone()).map(|tap| tap.name.as_str()).collect()
}

#[test]
fn a_skipped_qk_norm_is_pinned_to_the_norm() {
    let report = validate(|config| config.qk_norm = false, |_, _| {});
    assert_eq!(report.first_failure().unwrap().name, "model.layers.0.self_attn.q_norm");
    assert!(report.to_string().contains("the model never computed it"), "{report}");

    let pass_through = |tap: &mut Tap, carried: &Carried| {
        if tap.name == "model.layers.2.self_attn.k_norm" {
            tap.values = carried["model.layers.2.self_attn.k_proj"].clone();
        }
    };
    assert_eq!(failing_alone(&validate(|_| {}, pass_through)), ["model.layers.2.self_attn.k_norm"]);
}

#[test]
fn the_wrong_rope_style_is_pinned_to_rope() {
    let with_pairs = |pair: fn(usize) -> (usize, usize)| {
        let rotate = |tap: &mut Tap, carried: &Carried| {
            let Some(prefix) = tap.name.strip_suffix("_rope").filter(|name| name.contains(".1.")) else { return };
            let input = &carried[&format!("{prefix}_norm")];
            for (row, (input, output)) in input.chunks(128).zip(tap.values.chunks_mut(128)).enumerate() {
                let position = (tap.tokens.start + row / tap.shape[0]) as f32;
                for index in 0..64 {
                    let (a, b) = pair(index);
                    let (sin, cos) = (position * 10_000f32.powf(-(index as f32) / 64.0)).sin_cos();
                    (output[a], output[b]) = (input[a] * cos - input[b] * sin, input[b] * cos + input[a] * sin);
                }
            }
        };
        validate(|_| {}, rotate)
    };
    let halves = with_pairs(|index| (index, index + 64));
    assert!(halves.passed(), "{halves}");
    let interleaved = with_pairs(|index| (2 * index, 2 * index + 1));
    assert_eq!(failing_alone(&interleaved), ["model.layers.1.self_attn.q_rope", "model.layers.1.self_attn.k_rope"]);
}

#[test]
fn a_fault_of_one_head_in_one_decode_step_is_located() {
    let name = "model.layers.3.self_attn.attention";
    let spoil = |tap: &mut Tap, _: &Carried| {
        if tap.name == name && tap.tokens == (15..16) {
            tap.values[2 * 128..3 * 128].fill(0.0);
        }
    };
    let report = validate(|_| {}, spoil);
    assert_eq!(failing_alone(&report), [name]);
    let worst = report.first_failure().unwrap().isolated.clone().unwrap().worst.unwrap();
    assert_eq!((worst.token, worst.step, worst.head), (15, report.steps.len() - 1, Some(2)));
}

#[test]
fn a_wrong_expert_fails_but_another_order_does_not() {
    let reverse = |tap: &mut Tap, _: &Carried| {
        if tap.name.contains(".expert_") {
            tap.values.chunks_mut(2).for_each(<[f32]>::reverse);
        }
    };
    let reversed = validate(|_| {}, reverse);
    assert!(reversed.passed(), "{reversed}");

    let choose_the_least_likely = |tap: &mut Tap, carried: &Carried| {
        if tap.name == "model.layers.1.mlp.expert_ids" {
            let logits = &carried["model.layers.1.mlp.gate"][..8];
            tap.values[1] = difference::worst(logits.iter().map(|&logit| -f64::from(logit))) as f32;
        }
    };
    assert_eq!(failing_alone(&validate(|_| {}, choose_the_least_likely)), ["model.layers.1.mlp.expert_ids"]);
}

#[test]
fn without_an_isolated_failure_the_first_accumulated_one_is_named() {
    let drift = |tap: &mut Tap, _: &Carried| {
        if tap.mode == Mode::Accumulated && tap.name == "model.layers.2.self_attn.v_proj" {
            tap.values.iter_mut().for_each(|value| *value *= 1.2);
        }
    };
    let report = validate(|_| {}, drift);
    assert_eq!(failing_alone(&report), [""; 0]);
    assert_eq!(report.first_failure().unwrap().name, "model.layers.2.self_attn.v_proj");
}

fn validate_on(devices: &[Device]) -> Result<Report> {
    let data = Path::new(ROOT).join("test-data");
    Validation::new(data.join("tiny-qwen3-moe"), data.join("golden/tiny-qwen3-moe.safetensors")).run_sharded(devices)
}

/// Rank 3's norms include one that every rank computes, and the second copy of a key-value head.
#[test]
fn a_faulty_kernel_on_one_rank_is_pinned_to_the_rank() {
    let report = validate_on(&faulty::among(4, 3, &faulty::wrong_epsilon())).unwrap();
    assert!(failing_alone(&report).iter().all(|name| name.ends_with("norm")), "{report}");
    for (module, head) in [("input_layernorm", None), ("self_attn.q_norm", Some(3)), ("self_attn.k_norm", Some(1))] {
        let tap = report.taps.iter().find(|tap| tap.name == format!("model.layers.0.{module}")).unwrap();
        let worst = tap.isolated.clone().unwrap().worst.unwrap();
        assert_eq!((tap.fails_alone(), worst.rank, worst.head), (true, Some(3), head), "{report}");
    }
}

#[test]
fn a_rank_that_fails_ends_the_others_and_is_named() {
    let at_load = faulty::lacking(&[Operator::GroupedMatmulV4, Operator::GroupedMatmulV5]);
    let in_mid_step = faulty::idle::<561_000>(Operator::Matmul);
    for (rank, fault, cause) in
        [(1, &at_load, "GroupedMatmulV4"), (1, &in_mid_step, "aclnnMatmul"), (0, &in_mid_step, "aclnnMatmul")]
    {
        let error = validate_on(&faulty::among(2, rank, fault)).unwrap_err().to_string();
        assert!(error.contains(&format!("rank {rank}")) && error.contains(cause), "{error}");
    }
}
