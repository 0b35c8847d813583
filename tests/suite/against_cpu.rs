//! `validate --against cpu` on sound devices. The unit tests of `validate::against_cpu` have the faulty ones.

use std::process::{Command, Output};

use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::validate::AgainstCpu;
use serde_json::{Value, json};

use crate::common::{self, TINY};

fn validate(flags: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.args(["validate", "--model", TINY, "--device", "cpu"]).args(flags).current_dir(&folder);
    let output = command.output().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0, "a case was saved");
    output
}

#[test]
fn every_call_of_the_tiny_model_agrees() {
    let device = common::device();
    let agreement = AgainstCpu::new().run(&Checkpoint::open(TINY).unwrap(), &device).unwrap();
    assert!(agreement.passed, "{agreement}");
    let calls = |name: &str| agreement.operators.iter().find(|row| row.operator == name).unwrap().calls;
    // Four layers, in prefill and decode.
    assert_eq!((calls("aclnnSwiGlu"), calls("aclnnArgMax")), (8, 1));
    match device.offers(ascend_llm::acl::Operator::ScatterPaKvCache) {
        true => assert_eq!(calls("aclnnScatterPaKvCache"), 8),
        false => assert_eq!(calls("aclnnScatterNdUpdate"), 16),
    }
}

#[test]
fn the_command_compares_the_layers_and_tokens_named() {
    let output = validate(&["--against", "cpu", "--layers", "1-2", "--prompt-ids", "7", "--json"]);
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        [&report["passed"], &report["is_card"], &report["prompt_ids"]],
        [&json!(true), &json!(false), &json!([7])]
    );
    let row = |name: &str| report["operators"].as_array().unwrap().iter().find(|row| row["operator"] == name);
    assert_eq!(row("aclnnSwiGlu").unwrap()["calls"], 2);
    assert_eq!(row("aclnnArgMax"), None);

    let table =
        String::from_utf8(validate(&["--against", "cpu", "--layers", "0", "--prompt", "Hi there"]).stdout).unwrap();
    assert!(table.contains("no card") && table.contains("PASSED"), "{table}");
}

#[test]
fn bad_input_is_named() {
    for (flags, status, message) in [
        (&["--against", "cpu", "--layers", "4"][..], 1, "no layer 4"),
        (&["--against", "cpu", "--prompt-ids", "1,768"], 1, "token id 768"),
        (&["--against", "cpu", "--prompt", ""], 1, "empty"),
        (&["--against", "gpu"], 2, "cpu"),
        (&["--against", "cpu", "--golden", "dump"], 2, "cannot be used with"),
        (&["--golden", "dump", "--save-case", "case"], 2, "cannot be used with"),
        (&[], 2, "--golden"),
    ] {
        let output = validate(flags);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(status) && stderr.contains(message), "{flags:?}: {stderr}");
    }
}
