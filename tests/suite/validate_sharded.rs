//! Validation of a model that is divided among ranks.

use std::path::Path;

use acl_cpu::Profile;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::Sharding;
use ascend_llm::validate::{Report, Validation, Verdict};
use half::bf16;

use crate::cli::{Run, command};
use crate::common::{self, TINY};
use crate::validate::{GOLDEN, edit_values, perturb, tiny_with};

fn validate(validation: Validation, ranks: usize, profile: Profile) -> Report {
    let options = common::strict_options().profile(profile);
    common::with_cpu_devices(options, ranks, |devices, _| validation.run_sharded(devices).unwrap())
}

#[test]
fn every_tap_passes_in_every_layout() {
    for (ranks, expert_parallel, profile) in [
        (2, false, Profile::Cann8_1),
        (4, false, Profile::Current),
        (2, true, Profile::Current),
        (4, true, Profile::Cann8_1),
    ] {
        let report = validate(Validation::new(TINY, GOLDEN).expert_parallel(expert_parallel), ranks, profile);
        assert!(report.passed(), "{report}");
        assert_eq!(report.taps().iter().filter(|tap| tap.isolated.is_some() && tap.accumulated.is_some()).count(), 71);
    }
}

#[test]
fn a_fault_in_one_ranks_shard_is_pinned_to_its_module() {
    let pinned = |module: &str, model: &Path| {
        let report = validate(Validation::new(model, GOLDEN).layers([2]), 4, Profile::Current);
        let failing = report.taps().iter().filter(|tap| tap.isolated.as_ref().unwrap().verdict == Verdict::Failed);
        assert_eq!(failing.map(|tap| &tap.name).collect::<Vec<_>>(), [module], "{report}");
        let worst = report.first_failure().unwrap().isolated.clone().unwrap().worst.unwrap();
        (worst.head, worst.rank)
    };
    // Rank 2 has the third quarter of this weight's rows, and of the next one's columns.
    let module = "model.layers.2.self_attn.q_proj";
    let model = tiny_with(module, |weights| perturb(0.2)(&mut weights[256 * 128..384 * 128]));
    assert_eq!(pinned(module, model.path()), (Some(2), Some(2)));

    let module = "model.layers.2.self_attn.o_proj";
    let model = tiny_with(module, |weights| weights.chunks_mut(512).for_each(|row| perturb(0.2)(&mut row[256..384])));
    assert_eq!(pinned(module, model.path()), (None, None));
}

#[test]
fn taps_saved_by_ranks_are_a_dump_for_one_device() {
    let dir = tempfile::tempdir().unwrap();
    let saved = dir.path().join("saved.safetensors");
    assert!(validate(Validation::new(TINY, GOLDEN).save_taps(&saved), 2, Profile::Current).passed());
    let report = Validation::new(TINY, saved).run(&common::device()).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn the_command_takes_the_layout_flags() {
    let run = |flags: &[&str]| Run::from(command("validate", TINY, flags).output().unwrap());
    let object = run(&["--golden", GOLDEN, "--tp", "2", "--expert-parallel", "--json"]).json();
    assert!(object["passed"] == true && object["device"].as_str().unwrap().ends_with("2 ranks, expert parallel"));
    run(&["--golden", GOLDEN, "--tp", "3"]).fails_with("rank counts: 1, 2, 4");
    run(&["--against", "cpu", "--tp", "2"]).fails_with("use --golden");
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn the_random_models_match_their_dumps_in_every_layout() {
    let mut layouts = 0;
    for dir in common::random_models() {
        let checkpoint = Checkpoint::open(&dir).unwrap();
        for (ranks, expert_parallel) in [2, 4, 8].into_iter().flat_map(|ranks| [(ranks, false), (ranks, true)]) {
            if Sharding::check(checkpoint.config(), ranks, expert_parallel).is_ok() {
                let validation = Validation::new(&dir, dir.join("golden.safetensors")).expert_parallel(expert_parallel);
                let report = validate(validation, ranks, Profile::Current);
                assert!(report.passed(), "{report}");
                layouts += 1;
            }
        }
    }
    assert!(layouts >= 20, "{layouts}");
}

/// Both ranks compute the same heads, and their shares of `o_proj` all but cancel. One device sums them unrounded.
#[test]
fn terms_that_cancel_are_no_false_alarm_and_hide_no_fault() {
    let (attention, model) = ("model.layers.2.self_attn", common::copy_of_tiny());
    let edit = |module: &str, edit: &dyn Fn(&mut [bf16])| {
        edit_values(&model.path().join("model.safetensors"), &format!("{attention}.{module}.weight"), edit);
    };
    for module in ["q_proj", "k_proj", "v_proj"] {
        edit(module, &|weights| weights.copy_within(..weights.len() / 2, weights.len() / 2));
    }
    let cancel_but_for = |rest: f32| {
        edit("o_proj", &|weights| {
            for row in weights.chunks_mut(512) {
                (0..256).for_each(|column| row[256 + column] = bf16::from_f32(row[column].to_f32() * (rest - 1.0)));
            }
        });
    };
    cancel_but_for(0.1);
    let saved = model.path().join("one-device.dump");
    drop(validate(Validation::new(model.path(), GOLDEN).layers([2]).save_taps(&saved), 1, Profile::Current));

    let report = validate(Validation::new(model.path(), &saved), 2, Profile::Current);
    let o_proj = report.taps().iter().find(|tap| tap.name.ends_with("o_proj")).unwrap().isolated.clone().unwrap();
    // Ten times the error of one device, and about what the floor expects.
    assert!(o_proj.difference.unwrap().relative_l2() > 0.015 && o_proj.ratio().unwrap() > 0.5, "{report}");
    assert!(report.passed(), "{report}");

    cancel_but_for(0.12);
    let report = validate(Validation::new(model.path(), &saved), 2, Profile::Current);
    assert_eq!(report.first_failure().unwrap().name, format!("{attention}.o_proj"));
}

#[test]
fn a_kernel_that_the_engine_would_fall_back_from_fails_the_command_with_its_json() {
    let mut command = command("validate", TINY, &["--golden", GOLDEN, "--layers", "0", "--tp", "2", "--json"]);
    let output = command.env("ACL_CPU_PLANT", "wrong:aclnnApplyRotaryPosEmb").output().unwrap();
    let object: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &object["passed"]), (Some(1), &false.into()));
    assert!(object["wrong_results"][0].as_str().unwrap().contains("aclnnApplyRotaryPosEmb"), "{object}");
    assert!(object["first_failure"].as_str().unwrap().ends_with("_rope"), "{object}");
}
