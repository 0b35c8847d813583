//! Two successive drafts of seeded heads, against the `specforge` and `speculators` packages and transformers' MTP layer.
//! `test-data/README.md` describes the references.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use ascend_llm::DraftMethod;
use ascend_llm::checkpoint::Overrides;
use ascend_llm::validate::{Report, Validation};
use half::bf16;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::checkpoint_fixture::{Folder, assert_refused};
use crate::cli::{Run, command};
use crate::common::{self, TINY};
use crate::hybrid_fixture::{self, Kind};
use crate::quantised_fixture::Files;
use crate::random_head::TINY_HEAD;
use crate::validate::{GOLDEN, edit_values, perturb};
use crate::{deepseek, seeded};

fn data(case: &str, name: &str) -> PathBuf {
    common::repository_path("test-data/seeded-heads").join(case).join(name)
}

/// A head with the golden dump of its target, to which its own taps have been added.
struct Case {
    /// The head, or the model with its MTP layer.
    folder: Folder,
    is_mtp: bool,
    golden: PathBuf,
    /// One that the dump holds in full.
    layer: usize,
}

impl Case {
    fn eagle3(name: &str) -> Self {
        let folder = seeded::write(&data(name, "model.json"), |_, _| {});
        let mut files = Files::read(&folder.path().join("model.safetensors"));
        files.put("d2t".into(), Dtype::I64, &[64], &[100i64; 64]);
        files.write(&folder, "model.safetensors");
        Self { golden: with_taps(Path::new(GOLDEN), name, &folder), folder, is_mtp: false, layer: 0 }
    }

    fn mtp(name: &str, folder: Folder, golden: &Path, layer: usize) -> Self {
        let own = seeded::write(&data(name, "model.json"), |_, _| {});
        let [mut files, own] = [&folder, &own].map(|folder| Files::read(&folder.path().join("model.safetensors")));
        files.0.extend(own.0);
        files.write(&folder, "model.safetensors");
        common::edit_config(folder.path(), "num_nextn_predict_layers", 1);
        Self { golden: with_taps(golden, name, &folder), folder, is_mtp: true, layer }
    }

    fn deepseek() -> Self {
        Self::mtp("mtp-deepseek", deepseek::model(), &deepseek::data("golden.safetensors"), 1)
    }

    fn validate(&self, ranks: usize, expert_parallel: bool) -> Report {
        let (model, method) = match self.folder.path() {
            model if self.is_mtp => (model, DraftMethod::Mtp),
            head => (Path::new(TINY), DraftMethod::Eagle3(head.into())),
        };
        let validation = Validation::new(model, &self.golden).overrides(Overrides::new().draft_method(method));
        let validation = validation.layers([self.layer]).expert_parallel(expert_parallel);
        common::with_cpu_devices(common::strict_options(), ranks, |devices, _| validation.run_sharded(devices).unwrap())
    }

    fn assert_within_twice_the_noise(&self, ranks: usize, expert_parallel: bool) {
        let report = self.validate(ranks, expert_parallel);
        assert!(report.passed(), "{report}");
        for name in ["draft.1.lm_head", "draft.2.lm_head"] {
            let tap = report.taps().iter().find(|tap| tap.name == name).unwrap();
            // The floor of several ranks has room for their sums, which this does not grant.
            let error = tap.accumulated.as_ref().unwrap().difference.unwrap().relative_l2();
            let floors = json_of(&metadata(&self.golden), "taps");
            let floors = floors.as_array().unwrap().iter().find(|tap| tap["name"] == name).unwrap();
            assert!(error <= 2.0 * floors["accumulated"].as_f64().unwrap(), "{name}: {report}");
        }
    }
}

fn metadata(file: &Path) -> HashMap<String, String> {
    SafeTensors::read_metadata(&fs::read(file).unwrap()).unwrap().1.metadata().clone().unwrap()
}

fn json_of(metadata: &HashMap<String, String>, key: &str) -> Value {
    serde_json::from_str(&metadata[key]).unwrap()
}

/// Writes the `golden` dump with the taps of a case.
fn with_taps(golden: &Path, case: &str, folder: &Folder) -> PathBuf {
    let own = data(case, "taps.safetensors");
    let (mut merged, added) = (metadata(golden), metadata(&own));
    let taps = [&merged, &added].map(|metadata| json_of(metadata, "taps").as_array().unwrap().clone());
    merged.insert("taps".into(), json!(taps.concat()).to_string());
    if merged.contains_key("grouped_routing") {
        let mut routing = json_of(&merged, "grouped_routing");
        routing["biases"].as_object_mut().unwrap().extend(json_of(&added, "biases").as_object().unwrap().clone());
        merged.insert("grouped_routing".into(), routing.to_string());
    }
    let files = [golden, &own].map(|file| fs::read(file).unwrap());
    let tensors = files.iter().flat_map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors());
    folder.write("golden.dump", safetensors::serialize(tensors, Some(merged)).unwrap())
}

#[test]
fn heads_in_the_flat_format_match_specforge() {
    Case::eagle3("specforge").assert_within_twice_the_noise(1, false);
    Case::eagle3("specforge-listed").assert_within_twice_the_noise(4, false);
}

#[test]
fn heads_in_the_nested_format_match_speculators() {
    Case::eagle3("speculators").assert_within_twice_the_noise(2, true);
    Case::eagle3("speculators-qwen3").assert_within_twice_the_noise(1, false);
}

#[test]
fn deepseeks_mtp_layer_matches_transformers() {
    let case = Case::deepseek();
    case.assert_within_twice_the_noise(1, false);
    case.assert_within_twice_the_noise(2, true);
}

#[test]
fn qwens_mtp_layer_matches_transformers() {
    let golden = hybrid_fixture::data(Kind::Moe, "golden.safetensors");
    let case = Case::mtp("mtp-qwen3_5_moe", hybrid_fixture::write(Kind::Moe), &golden, 0);
    case.assert_within_twice_the_noise(1, false);
    case.assert_within_twice_the_noise(2, false);
}

#[test]
fn the_command_finds_a_wrong_head_and_says_when_it_checks_none() {
    let case = Case::eagle3("specforge");
    let (golden, head) = (case.golden.to_str().unwrap(), case.folder.path().to_str().unwrap());
    let run = |flags: &[&str]| Run::from(command("validate", TINY, flags).args(["--layers", "0"]).output().unwrap());
    let report = run(&["--golden", golden, "--json"]).json();
    assert!(report["passed"] == true && report["notes"].to_string().contains("draft head"), "{report}");
    run(&["--golden", GOLDEN, "--draft-model", TINY_HEAD]).fails_with("has no taps of a draft head");

    edit_values::<bf16>(&case.folder.path().join("model.safetensors"), "midlayer.hidden_norm.weight", perturb(0.2));
    let failed = run(&["--golden", golden, "--draft-model", head]);
    assert!(
        failed.status == Some(1) && failed.stdout.contains("FAILED: first at draft.1.lm_head"),
        "{}",
        failed.stdout
    );
}

#[test]
fn a_dump_of_another_head_is_refused() {
    let (case, head) = (Case::eagle3("specforge"), DraftMethod::Eagle3(TINY_HEAD.into()));
    let validation = Validation::new(TINY, &case.golden).overrides(Overrides::new().draft_method(head));
    assert_refused(validation.layers([0]).run(&common::device()), &["draft.1.lm_head", "[64]", "[768]"]);
}
