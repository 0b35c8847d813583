//! `doctor`, as a library and as a command.

use std::process::Command;

use acl_cpu::{Fault, Profile};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::doctor::{Doctor, Outcome};
use ascend_llm::validate::AgainstCpu;
use serde_json::Value;

use crate::common::{self, TINY};

/// The exit status and stdout, on a host whose CANN is whatever `home` holds.
fn doctor(home: &tempfile::TempDir, flags: &[&str], variables: &[(&str, &str)]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.arg("doctor").args(flags).env("ASCEND_HOME_PATH", home.path()).env_remove("ACL_CPU_PROFILE");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_self_test_passes() {
    let device = common::device();
    let report = Doctor::new().run_on(&device);
    assert!(report.passed, "{report}");
    assert!(report.checks.iter().filter(|check| check.needed && check.outcome == Outcome::Passed).count() >= 20);
}

#[test]
fn every_operator_that_a_model_calls_has_a_needed_case_under_each_profile() {
    for &profile in Profile::ALL {
        let device = common::cpu_device(common::strict_options().profile(profile));
        let checkpoint = Checkpoint::open(TINY).unwrap();
        let report = Doctor::new().model("tiny", checkpoint.config().clone()).run_on(&device);
        assert!(report.passed, "{report}");
        let called = AgainstCpu::new().layers([3]).run(&checkpoint, &device).unwrap().operators;
        assert!(called.len() >= 17, "{called:?}");
        for row in called {
            let mut cases = report.checks.iter().filter(|check| check.name.starts_with(&format!("{}.", row.operator)));
            assert!(cases.any(|case| case.needed && case.outcome == Outcome::Passed), "{profile}: {}", row.operator);
        }
    }
}

#[test]
fn an_old_release_shows_what_it_refused_and_needs_other_cases() {
    let model = common::copy_of_tiny();
    common::edit_config(model.path(), "head_dim", 64);
    let flags = ["--json", "--model", model.path().to_str().unwrap()];
    let (status, json) = doctor(&tempfile::tempdir().unwrap(), &flags, &[("ACL_CPU_PROFILE", "8.1")]);
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((status, &report["passed"]), (0, &true.into()), "{report:#}");
    assert_eq!(report["sequences"][0]["refused"][0]["candidate"], "aclnnApplyRotaryPosEmb");
    assert_eq!(report["sequences"][1]["chosen"], "aclnnFusedInferAttentionScore, paged BSH");
    assert_eq!(report["device"]["operators"]["aclnnMoeInitRoutingV3"], false);
    let check = |name: &str| report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
    assert_eq!(check("aclnnMoeInitRoutingV3.row-idx-0")["outcome"], "not_offered");
    for name in ["aclnnNeg.strided-half", "aclnnMul.broadcast", "aclnnAddcmul.broadcast"] {
        assert_eq!((&check(name)["needed"], &check(name)["outcome"]), (&true.into(), &"passed".into()));
    }
}

/// As on the CPU device installed as an old CANN, which has every symbol.
#[test]
fn graphs_fail_the_report_only_if_the_device_takes_their_attention() {
    for (function, outcome) in [
        ("aclnnFusedInferAttentionScoreV4GetWorkspaceSize", Outcome::NotOffered),
        ("aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize", Outcome::Failed),
    ] {
        let device = common::cpu_device(common::strict_options().profile(Profile::Current));
        device.cpu.as_ref().unwrap().inject(Fault::call(function).lasting()).unwrap();
        let report = Doctor::new().run_on(&device);
        let graphs = report.checks.iter().find(|check| check.name == "graph replay against eager").unwrap();
        assert_eq!((graphs.outcome, report.passed), (outcome, outcome != Outcome::Failed), "{report}");
    }
}

#[test]
fn without_cann_it_says_where_it_looked_and_that_this_is_no_card() {
    let home = tempfile::tempdir().unwrap();
    let (status, text) = doctor(&home, &[], &[("HCCL_ALGO", "a\x1b[2Jb"), ("ASCEND_LLM_API_KEY", "hunter2")]);
    assert_eq!(status, 0, "{text}");
    for expected in [&format!("searched         {}", home.path().display()), "no card", "HCCL_ALGO=a\\u{1b}[2Jb"] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
    assert!(!text.contains("hunter2"));
    let (status, text) = doctor(&home, &["--device", "npu:0"], &[]);
    assert!(status == 1 && text.contains("CANN was not found"), "{text}");
}

#[test]
fn collectives_are_checked_on_two_cpu_devices_with_hccls_variables() {
    let home = tempfile::tempdir().unwrap();
    let verdict = |variable: (&str, &str)| {
        let report: Value = serde_json::from_str(&doctor(&home, &["--json"], &[variable]).1).unwrap();
        let mut checks = report["checks"].as_array().unwrap().iter();
        let check = checks.find(|check| check["name"] == "collectives across 2 device(s)").unwrap();
        format!("{} {}", check["outcome"], check["detail"])
    };
    assert_eq!(verdict(("HCCL_IF_IP", "127.0.0.1")), "\"passed\" null");
    for variable in [("HCCL_IF_IP", "here"), ("HCCL_SOCKET_IFNAME", "=no-such-card"), ("HCCL_CONNECT_TIMEOUT", "5")] {
        let verdict = verdict(variable);
        assert!(verdict.contains("failed") && verdict.contains(variable.0), "{verdict}");
    }
}

#[test]
fn a_cann_that_does_not_load_fails_with_a_whole_report() {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join("lib64")).unwrap();
    for library in ["libascendcl.so", "libnnopbase.so", "libopapi.so"] {
        std::fs::write(home.path().join("lib64").join(library), "not a library").unwrap();
    }
    let (status, text) = doctor(&home, &[], &[]);
    assert!(status == 1 && text.contains("does not load") && text.contains("aclnnSwiGlu.gate-first"), "{text}");
}

#[test]
fn a_folder_runs_every_vector() {
    let vectors = common::repository_path("test-data/vectors");
    let (status, json) = doctor(&tempfile::tempdir().unwrap(), &["--json", "--cases", vectors.to_str().unwrap()], &[]);
    assert_eq!(status, 0, "{json}");
    let report: Value = serde_json::from_str(&json).unwrap();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(
        checks.len(),
        vectors.read_dir().unwrap().count(),
        "a check for each file, with the choice in place of the README"
    );
    for check in checks {
        assert_eq!(check["outcome"], "passed", "{check}");
    }
}

#[test]
fn a_damaged_case_fails_alone_and_an_empty_folder_is_no_pass() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--cases", folder.path().to_str().unwrap()];
    let (status, text) = doctor(&folder, &flags, &[]);
    assert!(status == 1 && text.contains("no case was run"), "{text}");

    std::fs::write(folder.path().join("a.safetensors"), "junk").unwrap();
    let good = common::repository_path("test-data/vectors/aclnnSilu.bf16.safetensors");
    std::fs::copy(good, folder.path().join("b.safetensors")).unwrap();
    let (status, text) = doctor(&folder, &flags, &[]);
    assert!(status == 1 && text.contains("not a safetensors file") && text.contains("2 passed, 1 failed"), "{text}");
}

/// The exit status and the file, for the tiny model's shapes.
fn full(flags: &[&str], variables: &[(&str, &str)]) -> (i32, Value) {
    let (home, temporary) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let out = home.path().join("report.json");
    let flags = [&["--full", "--model", TINY, "--out", out.to_str().unwrap()], flags].concat();
    let usual = [("TMPDIR", temporary.path().to_str().unwrap()), ("ACL_CPU_MEMORY", "256M"), ("ACL_CPU_STRICT", "1")];
    let (status, _) = doctor(&home, &flags, &[&usual, variables].concat());
    assert_eq!([&home, &temporary].map(|folder| folder.path().read_dir().unwrap().count()), [1, 0], "one file is left");
    (status, serde_json::from_slice(&std::fs::read(out).unwrap()).unwrap())
}

#[test]
fn the_full_examination_passes_and_its_file_holds_no_secret_or_prompt() {
    let (status, report) =
        full(&[], &[("ASCEND_LLM_API_KEY", "hunter2"), ("ASCEND_MIRROR", "ftp://me:hunter2@mirror")]);
    assert_eq!((status, report["parts"].as_array().unwrap().len()), (0, 7), "{report:#}");
    for check in report["checks"].as_array().unwrap() {
        assert_eq!(check["outcome"], "passed", "{check}");
    }
    let measurements = report["measurements"].as_array().unwrap();
    for name in ["a launch", "a replay", "an all-reduce", "Matmul", "attention", "GroupedMatmul"] {
        let is_it =
            |entry: &Value| entry["name"].as_str().unwrap().starts_with(name) && entry["value"].as_f64() > Some(0.0);
        assert!(measurements.iter().any(is_it), "{name}: {report:#}");
    }
    let text = report.to_string();
    assert!(text.contains("validate the built-in model") && !text.contains("hunter2") && !text.contains("France"));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let label = ascend_llm::plan::Plan::new(TINY).timings(file.path()).estimate().unwrap().label;
    let used = "launches, small kernels, updates, collectives, copies, experts, products, attention, top-k";
    assert!(label.contains(used) && label.contains("the CPU device, which is no card"), "{label}");
}

#[test]
fn a_crash_a_hang_and_a_wrong_result_are_each_named_and_the_rest_goes_on() {
    let planted = [("ACL_CPU_PLANT", "crash:aclnnLogSoftmax,hang:aclnnSoftplus,wrong:aclnnMoeGatingTopKSoftmax")];
    let (status, report) = full(&["--timeout", "20"], &planted);
    let checks = report["checks"].as_array().unwrap();
    let failed = checks.iter().filter(|check| check["outcome"] == "failed");
    let failed: Vec<_> = failed.map(|check| format!("{} {}", check["name"], check["detail"])).collect();
    let expected = [
        ["expert choice: aclnnMoeGatingTopKSoftmax,", "a wrong result"],
        ["aclnnSoftplus.threshold", "a hang"],
        ["aclnnMoeGatingTopKSoftmax.not-renormalised", ""],
        ["aclnnLogSoftmax.large-logits", "a crash"],
    ];
    assert_eq!((status, failed.len()), (1, expected.len()), "{failed:#?}");
    for (failure, words) in failed.iter().zip(expected) {
        assert!(words.iter().all(|words| failure.contains(words)), "{failure}");
    }
    let passed =
        |name: &str| checks.iter().filter(|check| check["name"] == name && check["outcome"] == "passed").count();
    assert_eq!(["aclnnTopk.largest", "aclnnQuantMatmulV4.quant-dynamic", "timing a launch"].map(passed), [1; 3]);
}

#[test]
fn a_full_examination_without_its_device_or_its_file_ends_at_once() {
    let (status, report) = full(&["--device", "npu:0"], &[]);
    assert_eq!((status, &report["checks"][0]["name"]), (1, &"opening npu:0".into()), "{report:#}");
    assert_eq!(report["parts"].as_array().unwrap().len(), 1);
    let home = tempfile::tempdir().unwrap();
    let nowhere = home.path().join("absent/report.json");
    assert_eq!(doctor(&home, &["--full", "--out", nowhere.to_str().unwrap()], &[]), (1, String::new()));
}
