//! Validation of gated DeltaNet and its state, against a dump of one layer.

use std::path::{Path, PathBuf};

use acl_cpu::Profile;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::layers::GatedDeltaNet;
use ascend_llm::validate::{AgainstCpu, Condition, Golden, Report, Validation, Verdict};

use crate::common;
use crate::hybrid_fixture::{Kind, data, write, write_with};
use crate::validate::{dump_with, edit_values};

const BLOCK: &str = "model.layers.0.linear_attn";
const STATE: &str = "model.layers.0.linear_attn.state";

fn golden() -> PathBuf {
    data(Kind::Moe, "golden.safetensors")
}

fn run(validation: Validation, ranks: usize, profile: Profile) -> Report {
    let options = common::strict_options().profile(profile);
    common::with_cpu_devices(options, ranks, |devices, _| validation.run_sharded(devices).unwrap())
}

fn failing_alone(model: &Path, golden: &Path, ranks: usize) -> (Vec<String>, Report) {
    let report = run(Validation::new(model, golden).layers([0]), ranks, Profile::Current);
    let taps =
        report.taps().iter().filter(|tap| tap.isolated.as_ref().is_some_and(|run| run.verdict == Verdict::Failed));
    (taps.map(|tap| tap.name.trim_start_matches(BLOCK).to_owned()).collect(), report)
}

#[test]
fn every_tap_and_the_state_pass_on_each_release_that_has_the_delta_rule() {
    let model = write(Kind::Moe);
    for (ranks, profile) in [(1, "current"), (2, "9.1"), (1, "9.0")] {
        let report = run(Validation::new(model.path(), golden()), ranks, profile.parse().unwrap());
        assert!(report.passed(), "{report}");
        let tap = |name: &str| report.taps().iter().find(|tap| tap.name == name).unwrap();
        assert!(tap(STATE).isolated.is_some() && tap(STATE).accumulated.is_some());
        let conditions = Vec::from_iter(tap(&format!("{BLOCK}.attention")).conditions.iter().map(|(it, _)| *it));
        assert!(
            conditions.starts_with(&[Condition::Chunks, Condition::PrefixHit, Condition::Batch, Condition::Replay]),
            "{report}"
        );
    }
}

#[test]
fn a_wrong_weight_is_pinned_to_its_tap() {
    for (tensor, taps) in [
        ("in_proj_z.weight", &[".in_proj_z"][..]),
        ("conv1d.weight", &[".q_conv", ".k_conv", ".v_conv"]),
        ("dt_bias", &[".log_decay"]),
        ("norm.weight", &[".norm"]),
    ] {
        let model = write_with(Kind::Moe, |name, values| {
            if name.ends_with(&format!("layers.0.linear_attn.{tensor}")) {
                values.iter_mut().for_each(|value| *value *= 1.1);
            }
        });
        let (failing, report) = failing_alone(model.path(), &golden(), 1);
        assert_eq!(failing, taps, "{report}");
    }
}

#[test]
fn a_state_that_differs_is_pinned_to_its_step_head_and_rank() {
    let dir = tempfile::tempdir().unwrap();
    let dump = dump_with(golden(), dir.path(), |_| {});
    // The last of four heads, after the last step.
    edit_values(&dump, STATE, |values: &mut [f32]| {
        let last_head = values.len() / 8 * 7;
        values[last_head..].iter_mut().for_each(|value| *value *= 1.2);
    });
    let (failing, report) = failing_alone(write(Kind::Moe).path(), &dump, 2);
    assert_eq!(failing, [".state"], "{report}");
    let worst = report.first_failure().unwrap().isolated.clone().unwrap().worst.unwrap();
    assert_eq!((worst.token, worst.step, worst.head, worst.rank), (10, 2, Some(3), Some(1)));
}

#[test]
fn a_saved_run_keeps_its_states() {
    let (model, dir) = (write(Kind::Moe), tempfile::tempdir().unwrap());
    let saved = dir.path().join("saved.safetensors");
    assert!(run(Validation::new(model.path(), golden()).save_taps(&saved), 1, Profile::Current).passed());
    let (failing, report) = failing_alone(model.path(), &saved, 1);
    assert!(failing.is_empty() && report.taps().iter().any(|tap| tap.name == STATE), "{report}");
}

#[test]
fn the_layer_can_be_checked_alone() {
    let (model, device) = (write(Kind::Moe), common::cpu_device(common::strict_options().profile(Profile::Current)));
    let golden = Golden::open_on(&device, model.path(), golden()).unwrap();
    let (layer, mut cache) = (GatedDeltaNet::load(&golden.loader().unwrap(), BLOCK).unwrap(), golden.cache().unwrap());
    let report = golden.check(BLOCK, |step, x| layer.forward(step, x, &mut cache)).unwrap();
    assert!(report.passed() && report.taps().len() == 16, "{report}");
}

#[test]
fn a_device_can_be_held_to_the_cpu() {
    let (model, device) = (write(Kind::Next), common::cpu_device(common::strict_options().profile(Profile::Current)));
    let agreement = AgainstCpu::new().run(&Checkpoint::open(model.path()).unwrap(), &device).unwrap();
    assert!(agreement.passed, "{agreement}");
}
