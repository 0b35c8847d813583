//! Faults that a card has only under some condition, planted below the ABI.

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::reference::{Dump, Reference};
use super::{Condition, Report, Validation, Verdict};
use crate::acl::faulty::{self, AttentionCall};
use crate::acl::{DType, Device, Operator};
use crate::checkpoint::{Checkpoint, IntType, Overrides};

const TINY: &str = "test-data/tiny-qwen3-moe";
const GOLDEN: &str = "test-data/golden/tiny-qwen3-moe.safetensors";

fn json_of(report: &Report) -> Value {
    serde_json::from_str(&report.to_json()).unwrap()
}

/// The new tokens and the earlier ones of a sequence that is alone in its call.
fn alone(call: &AttentionCall) -> Option<(i64, i64)> {
    let ([new], [all]) = (&call.query_lengths[..], &call.kv_lengths[..]) else { return None };
    Some((*new, all - new))
}

#[test]
fn attention_that_is_wrong_under_one_condition_fails_and_both_are_named() {
    type Fault = fn(&AttentionCall) -> bool;
    /// The tokens and the sequences of a replay.
    fn replayed(call: &AttentionCall) -> Option<(i64, usize)> {
        Some((*call.query_lengths.last().filter(|_| call.is_update)?, call.kv_lengths.len()))
    }
    let faults: [(Fault, &[Condition], &str); 8] = [
        (|call| matches!(alone(call), Some((8, 1..128))), &[Condition::Chunks], "chunks"),
        (|call| matches!(alone(call), Some((_, 128))), &[Condition::PrefixHit], "prefix_hit"),
        (|call| call.kv_lengths.len() == 5 && !call.is_update, &[Condition::Batch], "batch"),
        (|call| replayed(call) == Some((1, 1)), &[Condition::Replay], "graph_replay"),
        (|call| replayed(call) == Some((3, 3)), &[Condition::Replay, Condition::RunAhead], "graph_replay"),
        (|call| replayed(call) == Some((12, 4)), &[Condition::MixedReplay], "mixed_replay"),
        (|call| replayed(call) == Some((6, 2)), &[Condition::SpeculativeReplay], "speculative_replay"),
        (|call| call.query_lengths.is_empty() && call.kv_lengths == [1280], &[Condition::LongDecode], "long_decode"),
    ];
    for (index, (fault, conditions, key)) in faults.into_iter().enumerate() {
        let condition = conditions[0];
        // The whole model and a part of it take turns.
        let (validation, layer) = (Validation::new(TINY, GOLDEN), index % 2 * 2);
        let validation = if layer == 0 { validation } else { validation.layers([layer]) };
        let report = validation.run(&faulty::wrong_attention(fault)).unwrap();
        let tap = format!("model.layers.{layer}.self_attn.attention");
        assert!(report.to_string().contains(&format!("FAILED: first at {tap}, {condition}")), "{report}");
        assert_eq!(json_of(&report)["first_failure_condition"], key);
        for tap in report.taps.iter().filter(|tap| tap.verdict() == Verdict::Failed) {
            let failing = tap.conditions.iter().filter(|(_, run)| run.verdict == Verdict::Failed);
            assert_eq!(Vec::from_iter(failing.map(|(condition, _)| *condition)), conditions, "{report}");
            assert!(tap.name.ends_with(".attention"), "{report}");
        }
    }
}

#[test]
fn a_kernel_that_the_engine_would_pass_over_is_still_run_and_named() {
    let in_any_batch = faulty::wrong_attention(|call| call.kv_lengths.len() > 1);
    let report = Validation::new(TINY, GOLDEN).layers([0]).run(&in_any_batch).unwrap();
    assert!(report.to_string().contains("first at model.layers.0.self_attn.attention, in a batch"), "{report}");
    let wrong = json_of(&report)["wrong_results"].take();
    assert!(wrong[0].as_str().is_some_and(|text| text.contains("aclnnFusedInferAttentionScoreV4")), "{report}");
}

#[test]
fn a_wrong_result_at_load_fails_although_no_tap_does() {
    // The trial at load is the only eager call that is judged with so few sequences, and some of several tokens.
    let in_the_trial = faulty::wrong_attention(|call| {
        !call.is_update
            && (2..5).contains(&call.kv_lengths.len())
            && call.query_lengths.last().is_some_and(|&all| (5..128).contains(&all))
    });
    let report = Validation::new(TINY, GOLDEN).layers([0]).run(&in_the_trial).unwrap();
    let object = json_of(&report);
    assert_eq!([&object["passed"], &object["first_failure"]], [&json!(false), &Value::Null], "{report}");
    assert!(report.to_string().contains("FAILED: a check at load"), "{report}");

    let int4 = Overrides { quantize: Some(IntType::Int4), ..Overrides::default() };
    let idle = faulty::idle::<0>(Operator::WeightQuantBatchMatmulV2);
    let text = Validation::new(TINY, GOLDEN).overrides(int4).layers([0]).run(&idle).unwrap().to_string();
    assert!(text.contains("multiplies wrongly") && text.contains("could not load the model"), "{text}");
}

/// The whole dump's tokens choose every expert.
fn dump_of_two_tokens() -> tempfile::NamedTempFile {
    let bytes = std::fs::read(GOLDEN).unwrap();
    let mut metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    metadata.insert("steps".into(), "[2]".into());
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, tensor)| {
        let (all, row_shape) = tensor.shape().split_first().unwrap();
        let rows = if name.contains(".probe_") { *all } else { 2 };
        let data = &tensor.data()[..tensor.data().len() / all * rows];
        (name, TensorView::new(tensor.dtype(), [&[rows], row_shape].concat(), data).unwrap())
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, safetensors::serialize(tensors, Some(metadata)).unwrap()).unwrap();
    file
}

#[test]
fn an_expert_that_no_token_chooses_is_named() {
    let (file, checkpoint) = (dump_of_two_tokens(), Checkpoint::open(TINY).unwrap());
    let (layer, block) = (1, "model.layers.1.mlp");
    let chosen = Dump::open(file.path()).unwrap().rows(&format!("{block}.expert_ids"), 0..2).unwrap();
    let expert = (1..8).find(|&expert| !chosen.contains(&(expert as f32))).unwrap();
    let weight = checkpoint.weights().get(&format!("{block}.experts.{expert}.down_proj.weight")).unwrap();
    for scale in [0.0, 0.9, f32::NAN] {
        let wrong = Vec::from_iter(DType::Bf16.decode(weight.bytes()).into_iter().map(|value| value * scale));
        let device = faulty::wrong_upload(weight.bytes(), &DType::Bf16.encode(&wrong));
        let report = Validation::new(TINY, file.path()).layers([layer]).run(&device).unwrap();
        let first = report.first_failure().unwrap();
        assert_eq!((first.name.as_str(), first.failing_condition()), (block, Some(Condition::ExpertProbe)), "{report}");
        assert_eq!(first.conditions[0].1.worst.as_ref().unwrap().expert, Some(expert), "{report}");
        assert!(report.to_string().contains(&format!("probe rows, expert {expert}")), "{report}");
    }
}

#[test]
fn a_verdict_says_what_it_reached() {
    let coverage = |profile: &str| {
        let options = acl_cpu::Options::default().strict(true).memory(256 << 20).profile(profile.parse().unwrap());
        let device = Device::on_cpu(&acl_cpu::Instance::new(options)).unwrap();
        json_of(&Validation::new(TINY, GOLDEN).run(&device).unwrap())["coverage"].take()
    };
    let conditions = [
        "expert_probe",
        "chunks",
        "prefix_hit",
        "batch",
        "graph_replay",
        "run_ahead",
        "mixed_replay",
        "speculative_replay",
        "long_decode",
    ];
    assert_eq!(
        coverage("current"),
        json!({ "experts": 32, "experts_reached": 32, "conditions": conditions, "left_out": [] })
    );
    let old = coverage("8.1");
    assert!(old["conditions"][4] == "decode" && old["left_out"][0].as_str().unwrap().contains("graph replay"), "{old}");
}
