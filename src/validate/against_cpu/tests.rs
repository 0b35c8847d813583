//! Real disagreements, from devices that only this crate can make.

use super::AgainstCpu;
use crate::acl::{Device, Operator, faulty};
use crate::checkpoint::Checkpoint;
use crate::doctor::Doctor;
use crate::validate::Agreement;

fn tiny() -> Checkpoint {
    Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/tiny-qwen3-moe")).unwrap()
}

/// Checks that the first disagreement is where expected, and that its case fails on `device` alone. Gives its size.
fn pinned(device: &Device, layer: usize, module: &str, operator: Operator) -> (Agreement, u64) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case.safetensors");
    let agreement = AgainstCpu::new().layers([layer]).save_case(&path).run(&tiny(), device).unwrap();
    let first = agreement.first_disagreement.as_ref().unwrap();
    assert_eq!((agreement.passed, &*first.module, &*first.operator), (false, module, operator.name()), "{agreement}");

    let doctor = Doctor::new().cases(folder.path());
    assert!(!doctor.run_on(device).passed);
    let on_sound_device = doctor.run_on(&faulty::lacking(&[]));
    assert!(on_sound_device.passed, "{on_sound_device}");
    (agreement, path.metadata().unwrap().len())
}

#[test]
fn only_the_wrong_operator_disagrees() {
    let (agreement, _) = pinned(&faulty::wrong_epsilon(), 2, "model.layers.2.self_attn", Operator::RmsNorm);
    let wrong: Vec<_> =
        agreement.operators.iter().filter(|row| row.disagreements > 0).map(|row| &row.operator).collect();
    assert_eq!(wrong, ["aclnnRmsNorm"]);
    assert_eq!(agreement.stopped_by, None);
}

#[test]
fn a_saved_case_leaves_out_the_mask_and_the_weights_that_it_does_not_need() {
    // Whole, the mask is 4 MiB, the experts' weights 256 KiB, and the rotary tables 2 MiB.
    for (operator, module, limit) in [
        (Operator::FusedInferAttentionScoreV4, "model.layers.0.self_attn", 300 << 10),
        (Operator::GroupedMatmulV4, "model.layers.0.mlp", 64 << 10),
        (Operator::IndexSelect, "model.embed_tokens", 4 << 10),
        (Operator::Matmul, "model.layers.0.self_attn", 128 << 10),
    ] {
        let (_, bytes) = pinned(&faulty::idle::<0>(operator), 0, module, operator);
        assert!(bytes < limit, "{operator}: {bytes} bytes");
    }
}

#[test]
fn a_call_that_fails_is_saved_and_ends_the_run() {
    let (agreement, _) =
        pinned(&faulty::idle::<561000>(Operator::Matmul), 0, "model.layers.0.self_attn", Operator::Matmul);
    assert!(agreement.stopped_by.unwrap().contains("561000"));
}

#[test]
fn an_earlier_case_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("case.safetensors");
    std::fs::write(&path, "earlier").unwrap();
    let agreement = AgainstCpu::new().layers([0]).save_case(&path).run(&tiny(), &faulty::wrong_epsilon()).unwrap();
    assert!(agreement.first_disagreement.unwrap().case.unwrap().ends_with("case-2.safetensors"));
    assert_eq!(std::fs::read(path).unwrap(), b"earlier");
}

#[test]
fn a_case_that_cannot_be_saved_does_not_cost_the_report() {
    let folder = tempfile::tempdir().unwrap();
    let comparison = AgainstCpu::new().layers([0]).save_case(folder.path().join("absent/case.safetensors"));
    let first = comparison.run(&tiny(), &faulty::wrong_epsilon()).unwrap().first_disagreement.unwrap();
    assert!(first.case.is_none() && first.save_error.unwrap().contains("cannot write"));
}
