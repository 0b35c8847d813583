//! Broken devices, which only this crate can make.

use super::{Doctor, Outcome, Report};
use crate::acl::{Operator, faulty};

fn with_outcome(report: &Report, outcome: Outcome) -> Vec<&str> {
    report.checks.iter().filter(|check| check.outcome == outcome).map(|check| &*check.name).collect()
}

#[test]
fn a_wrong_operator_fails_its_cases_and_no_others() {
    let report = Doctor::new().run_on(&faulty::wrong_epsilon());
    assert!(!report.passed);
    assert_eq!(
        with_outcome(&report, Outcome::Failed),
        ["aclnnRmsNorm.bf16-rows", "aclnnRmsNorm.fp16-key-slice-of-fused-qkv"]
    );
    let report = Doctor::new().run_on(&faulty::idle::<561000>(Operator::Matmul));
    assert_eq!(with_outcome(&report, Outcome::Failed), ["aclnnMatmul.bf16-transposed-weight"]);
    // The engine would fall back, so this is not among the cases that it needs.
    let report = Doctor::new().run_on(&faulty::idle::<0>(Operator::GroupedMatmulV4));
    assert!(with_outcome(&report, Outcome::Failed).contains(&"choice of operators"), "{report}");
}

#[test]
fn a_missing_operator_fails_only_if_nothing_stands_in_for_it() {
    let report = Doctor::new().run_on(&faulty::lacking(&[Operator::MoeGatingTopKSoftmaxV2]));
    assert!(report.passed, "{report}");
    assert!(report.checks.iter().any(|check| check.name == "aclnnDiv.broadcast" && check.needed));

    let lacking = [Operator::SwiGlu, Operator::GroupedMatmulV4, Operator::GroupedMatmulV5];
    let report = Doctor::new().run_on(&faulty::lacking(&lacking));
    assert_eq!(with_outcome(&report, Outcome::Failed), ["choice of operators", "aclnnSwiGlu.gate-first"]);
    assert!(report.to_string().contains("none that the device accepts"), "{report}");
}

#[test]
fn accepting_what_we_believe_refused_is_a_note() {
    let report = Doctor::new().run_on(&faulty::lenient());
    assert!(report.passed, "{report}");
    assert_eq!(with_outcome(&report, Outcome::Note), ["aclnnAddRmsNorm.refuses-rstd-without-last-axis"]);
}
