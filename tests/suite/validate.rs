//! Validation against golden dumps: clean runs pass, planted faults are pinned, and bad dumps are refused.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ascend_llm::acl::DType;
use ascend_llm::validate::{Difference, Location, Report, Validation, Verdict, raw};
use half::{bf16, f16};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::common::{self, TINY};

pub const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/golden/tiny-qwen3-moe.safetensors");

fn validate(validation: Validation) -> Report {
    validation.run(&common::device()).unwrap()
}

#[track_caller]
fn assert_passes(report: &Report) {
    assert!(report.passed(), "{report}");
}

/// Changes the bytes of one tensor of a safetensors file.
fn edit_bytes(file: &Path, name: &str, edit: impl FnOnce(&mut [u8])) {
    let mut bytes = fs::read(file).unwrap();
    let (header_len, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = header.info(name).unwrap().data_offsets;
    edit(&mut bytes[8 + header_len..][start..end]);
    fs::write(file, bytes).unwrap();
}

pub fn edit_values<T: bytemuck::Pod>(file: &Path, name: &str, edit: impl FnOnce(&mut [T])) {
    edit_bytes(file, name, |bytes| {
        let mut values: Vec<T> = bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect();
        edit(&mut values);
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
    });
}

pub fn values<T: bytemuck::Pod>(file: impl AsRef<Path>, name: &str) -> Vec<T> {
    let bytes = fs::read(file).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

pub fn tiny_with(module: &str, edit: impl FnOnce(&mut [bf16])) -> tempfile::TempDir {
    let model = common::copy_of_tiny();
    edit_values(&model.path().join("model.safetensors"), &format!("{module}.weight"), edit);
    model
}

/// Moves each weight by `share` of itself, up and down in turn.
pub fn perturb(share: f32) -> impl Fn(&mut [bf16]) {
    move |weights| {
        for (weight, sign) in weights.iter_mut().zip([1.0, -1.0].into_iter().cycle()) {
            *weight = bf16::from_f32(weight.to_f32() * (1.0 + sign * share));
        }
    }
}

/// Checks that `tap` is the first failure and that no other fails in isolation, and says where it is worst.
#[track_caller]
fn assert_pinned(model: &Path, tap: &str) -> Location {
    let report = validate(Validation::new(model, GOLDEN));
    let failing = report.taps().iter().filter(|tap| tap.isolated.as_ref().unwrap().verdict == Verdict::Failed);
    assert_eq!(failing.map(|tap| &tap.name).collect::<Vec<_>>(), [tap], "{report}");
    let first = report.first_failure().unwrap();
    assert_eq!(first.name, tap);
    first.isolated.clone().unwrap().worst.unwrap()
}

fn golden_with(dir: &Path, edit: impl FnOnce(&mut HashMap<String, String>)) -> PathBuf {
    dump_with(GOLDEN, dir, edit)
}

/// Copies `dump` into `dir`, with other metadata.
pub fn dump_with(dump: impl AsRef<Path>, dir: &Path, edit: impl FnOnce(&mut HashMap<String, String>)) -> PathBuf {
    let bytes = fs::read(dump).unwrap();
    let mut metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    edit(&mut metadata);
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let path = dir.join("golden.safetensors");
    fs::write(&path, safetensors::serialize(tensors, Some(metadata)).unwrap()).unwrap();
    path
}

/// `ASCEND_LLM_MODEL` and `ASCEND_LLM_GOLDEN` point this at other files, and `ASCEND_LLM_DEVICE` at a card.
#[test]
fn the_model_matches_its_golden_dump() {
    let [model, golden] = [("ASCEND_LLM_MODEL", TINY), ("ASCEND_LLM_GOLDEN", GOLDEN)]
        .map(|(variable, default)| env::var_os(variable).unwrap_or(default.into()));
    // Only a limit: what is allocated is one layer.
    let device = common::device_with_memory(64 << 30);
    assert_passes(&Validation::new(model, golden).run(&device).unwrap());
}

#[test]
fn every_tap_passes_under_every_profile() {
    for profile in ["8.1", "current", "next"] {
        let device = common::cpu_device(common::strict_options().profile(profile.parse().unwrap()));
        let report = Validation::new(TINY, GOLDEN).run(&device).unwrap();
        assert_passes(&report);
        assert_eq!(report.taps().len(), 1 + 4 * 17 + 2);
        assert!(report.taps().iter().all(|tap| tap.isolated.is_some() && tap.accumulated.is_some()));
    }
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn the_random_models_match_their_dumps() {
    let models = common::random_models();
    assert!(!models.is_empty());
    for model in models {
        assert_passes(&validate(Validation::new(&model, model.join("golden.safetensors"))));
    }
}

#[test]
fn a_perturbed_projection_is_pinned() {
    for module in ["model.layers.0.self_attn.k_proj", "model.layers.2.self_attn.o_proj", "lm_head"] {
        assert_pinned(tiny_with(module, perturb(0.05)).path(), module);
    }
    let module = "model.layers.1.self_attn.q_proj";
    let last_head = tiny_with(module, |weights| perturb(0.1)(&mut weights[3 * 128 * 128..]));
    assert_eq!(assert_pinned(last_head.path(), module).head, Some(3));
}

#[test]
fn a_perturbed_expert_is_named() {
    let ids: Vec<i32> = values(GOLDEN, "model.layers.2.mlp.expert_ids");
    for expert in [ids[0], ids[1]] {
        let model = tiny_with(&format!("model.layers.2.mlp.experts.{expert}.down_proj"), perturb(0.3));
        let worst = assert_pinned(model.path(), "model.layers.2.mlp");
        assert_eq!(worst.expert, Some(expert as usize));
        assert!(ids[2 * worst.token..][..2].contains(&expert));
    }
}

#[test]
fn a_model_larger_than_the_device_is_checked_a_layer_at_a_time() {
    let run = |memory| Validation::new(TINY, GOLDEN).run(&common::device_with_memory(memory));
    let least = (1..256).map(|megabytes| megabytes << 20).find_map(|memory| run(memory).ok()).unwrap();
    assert_passes(&least);
    assert!(
        ["do not fit the device together", "under graph replay"].iter().all(|words| least.to_string().contains(words))
    );
}

#[test]
fn swapped_gate_and_up_are_pinned() {
    let model = common::copy_of_tiny();
    for expert in 0..8 {
        let [gate, up] = ["gate", "up"].map(|part| format!("model.layers.1.mlp.experts.{expert}.{part}_proj.weight"));
        for (to, from) in [(&gate, &up), (&up, &gate)] {
            let other: Vec<u8> = values(Path::new(TINY).join("model.safetensors"), from);
            edit_bytes(&model.path().join("model.safetensors"), to, |bytes| bytes.copy_from_slice(&other));
        }
    }
    assert_pinned(model.path(), "model.layers.1.mlp");
}

#[test]
fn wrong_options_are_pinned() {
    for (key, value, module) in [
        ("norm_topk_prob", json!(false), "model.layers.0.mlp.expert_weights"),
        ("rope_parameters", json!({ "rope_theta": 1e6, "rope_type": "default" }), "model.layers.0.self_attn.q_rope"),
    ] {
        let model = common::copy_of_tiny();
        common::edit_config(model.path(), key, value);
        assert_eq!(validate(Validation::new(model.path(), GOLDEN)).first_failure().unwrap().name, module);
    }
}

#[test]
fn nan_and_infinity_fail_at_any_tolerance() {
    let module = "model.layers.1.self_attn.v_proj";
    for bad in [bf16::NAN, bf16::INFINITY] {
        let model = tiny_with(module, |weights| weights[128 * 128] = bad);
        let report = validate(Validation::new(model.path(), GOLDEN).tolerance(1e30));
        let first = report.first_failure().unwrap();
        assert_eq!((first.name.as_str(), first.isolated.clone().unwrap().worst.unwrap().head), (module, Some(1)));
        assert_eq!(serde_json::from_str::<Value>(&report.to_json()).unwrap()["passed"], false);
        assert!(report.to_html().contains("NaN or infinite"));
    }
}

#[test]
fn a_near_tie_is_reported_and_passes() {
    // With this router every expert ties, and the saved dump still holds the trained one's choices.
    let model = tiny_with("model.layers.3.mlp.gate", |rows| (1..8).for_each(|row| rows.copy_within(..128, row * 128)));
    let tied = model.path().join("tied.dump");
    assert!(!validate(Validation::new(model.path(), GOLDEN).save_taps(&tied)).passed());

    let report = validate(Validation::new(model.path(), &tied));
    assert_passes(&report);
    let choice = report.taps().iter().find(|tap| tap.name == "model.layers.3.mlp.expert_ids").unwrap();
    assert_eq!([&choice.isolated, &choice.accumulated].map(|run| run.as_ref().unwrap().verdict), [Verdict::NearTie; 2]);
    assert!(report.to_string().contains("near-tie: token"), "{report}");
}

#[test]
fn only_the_chosen_layers_count() {
    let model = tiny_with("model.layers.1.self_attn.o_proj", perturb(0.5));
    let report = validate(Validation::new(model.path(), GOLDEN).layers([0, 2, 3]));
    assert_passes(&report);
    assert_eq!(report.taps().len(), 3 * 17);
    assert!(!validate(Validation::new(model.path(), GOLDEN).layers([1])).passed());
}

#[test]
fn saved_taps_are_a_golden_dump() {
    let dir = tempfile::tempdir().unwrap();
    let saved = dir.path().join("ours.safetensors");
    let first = validate(Validation::new(TINY, GOLDEN).save_taps(&saved));
    let logits = Difference::between(&values(&saved, "lm_head"), &values(GOLDEN, "lm_head"));
    let reported = first.taps().last().unwrap().accumulated.clone().unwrap().difference.unwrap();
    approx::assert_relative_eq!(logits.relative_l2(), reported.relative_l2(), max_relative = 1e-9);

    let again = validate(Validation::new(TINY, &saved));
    assert_passes(&again);
    assert_eq!(again.taps().len(), first.taps().len());
    assert_eq!(again.taps().last().unwrap().accumulated.clone().unwrap().difference.unwrap().max_abs(), 0.0);

    assert_passes(&validate(Validation::new(TINY, GOLDEN).layers([0, 2]).save_taps(&saved)));
    assert_passes(&validate(Validation::new(TINY, &saved)));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn unusable_dumps_and_settings_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let refused = |validation: Validation, expected: &str| {
        let error = validation.run(&common::device()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    };
    for (key, from, to, expected) in [
        ("version", "2", "3", "format version 3"),
        ("probes", ":", ":-", "negative noise floor for model.layers.0.mlp"),
        ("probes", "layers.3", "layers.4", "lacks the tensor model.layers.4.mlp.probe_input"),
        ("model", "qwen3_moe", "llama", "architecture is \"llama\" in the dump and \"qwen3_moe\" in the model"),
        ("model", "768", "769", "vocab_size is 769 in the dump and 768"),
        ("steps", "[", "[1,", "for 17 tokens"),
        ("steps", "[", "[0,", "a step without tokens"),
        ("layers", "3", "9", "layer 9 outside the model"),
        ("taps", "lm_head", "head", "lacks the tensor head"),
        ("taps", "[", "", "damaged `taps`"),
    ] {
        let golden =
            golden_with(dir.path(), |metadata| drop(metadata.insert(key.into(), metadata[key].replace(from, to))));
        refused(Validation::new(TINY, golden), expected);
    }
    for (tensor, expected) in
        [("token_ids", "token id 800 outside"), ("model.layers.1.mlp.expert_ids", "expert 800 of")]
    {
        let golden = golden_with(dir.path(), |_| {});
        edit_values(&golden, tensor, |ids: &mut [i32]| ids[3] = 800);
        refused(Validation::new(TINY, golden), expected);
    }
    let golden = golden_with(dir.path(), |_| {});
    refused(Validation::new(TINY, &golden).save_taps(dir.path().join("./golden.safetensors")), "would be overwritten");
    refused(Validation::new(TINY, &golden).save_html(dir.path().join("absent/report.html")), "cannot write");
    refused(Validation::new(TINY, &golden).layers([4]), "has no layer 4; choose among 0-3");
    refused(Validation::new(TINY, &golden).tolerance(f64::NAN), "tolerance is NaN");
    for len in [0, 100, 500_000] {
        fs::write(&golden, &fs::read(GOLDEN).unwrap()[..len]).unwrap();
        refused(Validation::new(TINY, &golden), "is truncated");
    }
    refused(Validation::new(TINY, Path::new(TINY).join("model.safetensors")), "no golden dump");
    refused(Validation::new(TINY, dir.path()), "a folder");
    refused(Validation::new(TINY, GOLDEN).prompt("Hi"), "has its own tokens");
    refused(Validation::new(TINY, dir.path().join("absent")), "cannot be read");
}

#[test]
fn a_run_that_ends_in_an_error_leaves_the_old_file() {
    let dir = tempfile::tempdir().unwrap();
    let golden = golden_with(dir.path(), |metadata| {
        let mut taps: Vec<Value> = serde_json::from_str(&metadata["taps"]).unwrap();
        taps.retain(|tap| tap["name"] != "model.layers.2");
        metadata.insert("taps".into(), json!(taps).to_string());
    });
    let saved = dir.path().join("saved");
    fs::write(&saved, "old").unwrap();
    let error = Validation::new(TINY, golden).save_taps(&saved).run(&common::device()).unwrap_err();
    assert!(error.to_string().contains("lacks model.layers.2"), "{error}");
    assert_eq!((fs::read(&saved).unwrap(), fs::read_dir(&dir).unwrap().count()), (b"old".to_vec(), 2));
}

#[test]
fn raw_goldens_load() {
    let dir = common::repository_path("test-data/golden");
    assert_eq!(raw::read_token_ids(dir.join("token_ids.bin")).unwrap(), values::<u32>(GOLDEN, "token_ids"));
    let output = raw::read_tensor(dir.join("final_out.bin"), &[16, 128], DType::Bf16).unwrap();
    let expected = values::<f32>(GOLDEN, "model.layers.0.attention_residual");
    assert_eq!(output, expected.iter().map(|&value| bf16::from_f32(value).to_f32()).collect::<Vec<_>>());

    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, dtype) in [(&f16::from_f32(1.5).to_le_bytes()[..], DType::F16), (&1.5f32.to_le_bytes(), DType::F32)] {
        fs::write(&file, bytes).unwrap();
        assert_eq!(raw::read_tensor(&file, &[1], dtype).unwrap(), [1.5]);
        assert!(raw::read_tensor(&file, &[3], dtype).unwrap_err().to_string().contains("[3] takes"));
    }
    for words in [&[][..], &[0], &[2, 5], &[1, -5]] {
        fs::write(&file, bytemuck::cast_slice::<i32, u8>(words)).unwrap();
        assert!(raw::read_token_ids(&file).is_err(), "{words:?}");
    }
}

#[cfg(feature = "cli")]
#[test]
fn the_command_prints_its_verdict_and_exits_with_it() {
    let run = |model: &Path, golden: &Path, flags: &[&str]| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
        command.args(["validate", "--device", "cpu", "--model"]).arg(model).arg("--golden").arg(golden);
        let output = command.args(flags).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let (status, table) = run(TINY.as_ref(), GOLDEN.as_ref(), &["--layers", "0,2-3"]);
    assert!(status == 0 && table.contains("PASSED: all 51 taps") && table.contains("layers 0,2-3"), "{table}");
    assert_eq!(run(TINY.as_ref(), GOLDEN.as_ref(), &["--layers", "3-1"]).0, 2);

    let module = "model.layers.2.self_attn.o_proj";
    let model = tiny_with(module, perturb(0.2));
    let golden = model.path().join("<img src=x>&.dump");
    fs::rename(
        golden_with(model.path(), |metadata| drop(metadata.insert("producer".into(), "<script>".into()))),
        &golden,
    )
    .unwrap();
    let page = model.path().join("report.html");
    let (status, stdout) = run(model.path(), &golden, &["--json", "--report", page.to_str().unwrap()]);
    let object: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!((status, &object["passed"], &object["first_failure"]), (1, &json!(false), &json!(module)));
    assert_eq!(object["taps"].as_array().unwrap().len(), 71);

    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;img src=x&gt;&amp;.dump") && page.contains(&format!("FAILED: first at {module}")));
    assert!(page.matches("<svg").count() == 4 && ["<img", "<script", "http"].iter().all(|text| !page.contains(text)));
}
