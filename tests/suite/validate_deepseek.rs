//! Validation of latent attention, shared experts and grouped routing, against a dump of one layer.

use std::collections::BTreeSet;
use std::path::Path;

use acl_cpu::Profile;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::validate::{AgainstCpu, Report, Validation, Verdict};
use serde_json::{Value, json};

use crate::checkpoint_fixture::assert_refused;
use crate::common;
use crate::deepseek::{data, model, model_with};
use crate::validate::{dump_with, values};

const GOLDEN: &str = "golden.safetensors";
const LAYER: &str = "model.layers.1";
const BIAS: &str = "model.layers.1.mlp.gate.e_score_correction_bias";
const EXPERTS: usize = 16;
const GROUP: usize = 4;
const TOP_K: usize = 4;

fn run(validation: Validation, ranks: usize) -> ascend_llm::Result<Report> {
    let options = common::strict_options().profile(Profile::Current);
    common::with_cpu_devices(options, ranks, |devices, _| validation.run_sharded(devices))
}

fn with_verdict(report: &Report, verdict: Verdict) -> Vec<&str> {
    let taps = report.taps().iter().filter(|tap| tap.isolated.as_ref().is_some_and(|run| run.verdict == verdict));
    taps.map(|tap| tap.name.trim_start_matches(LAYER)).collect()
}

fn edit_routing(dir: &Path, edit: impl FnOnce(&mut Value)) -> std::path::PathBuf {
    dump_with(data(GOLDEN), dir, |metadata| {
        let mut routing = serde_json::from_str(&metadata["grouped_routing"]).unwrap();
        edit(&mut routing);
        metadata.insert("grouped_routing".into(), routing.to_string());
    })
}

#[test]
fn every_tap_passes_in_every_layout() {
    let model = model();
    for (ranks, expert_parallel) in [(1, false), (2, false), (2, true)] {
        let report = run(Validation::new(model.path(), data(GOLDEN)).expert_parallel(expert_parallel), ranks).unwrap();
        assert!(report.passed(), "{report}");
        let is_judged = |tap: &&ascend_llm::validate::TapReport| tap.isolated.is_some() && tap.accumulated.is_some();
        assert_eq!(report.taps().iter().filter(is_judged).filter(|tap| tap.layer == Some(1)).count(), 19);
    }
}

#[test]
fn a_dump_of_version_1_opens_whole_and_says_what_it_leaves_out() {
    let dir = tempfile::tempdir().unwrap();
    dump_with(data(GOLDEN), dir.path(), |metadata| assert_eq!(metadata["version"], "1"));
    let chosen = BTreeSet::from_iter(values::<i32>(data(GOLDEN), &format!("{LAYER}.mlp.expert_ids"))).len();
    let report = run(Validation::new(model().path(), data(GOLDEN)), 1).unwrap();
    let text = report.to_string();
    assert!(report.passed() && text.contains(&format!("Experts reached: {chosen} of {EXPERTS}.")), "{text}");
    assert!(text.contains(&format!("Not checked: {} experts that no token chose", EXPERTS - chosen)), "{text}");
}

#[test]
fn a_fault_in_any_weight_is_pinned_to_its_taps() {
    let faults: [(&str, &[&str]); 9] = [
        ("self_attn.q_a_proj", &[".self_attn.q_a_proj"]),
        ("self_attn.q_a_layernorm", &[".self_attn.q_a_layernorm"]),
        ("self_attn.q_b_proj", &[".self_attn.q_plain", ".self_attn.q_rope"]),
        ("self_attn.kv_a_proj_with_mqa", &[".self_attn.kv_latent", ".self_attn.k_rope"]),
        ("self_attn.kv_a_layernorm", &[".self_attn.kv_a_layernorm"]),
        ("self_attn.kv_b_proj", &[".self_attn.attention"]),
        ("self_attn.o_proj", &[".self_attn.o_proj"]),
        ("mlp.shared_experts.up_proj", &[".mlp.shared_experts.gate_up_proj"]),
        ("mlp.shared_experts.down_proj", &[".mlp"]),
    ];
    for (module, taps) in faults {
        let model = model_with(|name, weights| {
            if name == format!("{LAYER}.{module}.weight") {
                weights.iter_mut().step_by(2).for_each(|weight| *weight *= 1.1);
            }
        });
        for ranks in [1, 2] {
            let report = run(Validation::new(model.path(), data(GOLDEN)).layers([1]), ranks).unwrap();
            assert_eq!(with_verdict(&report, Verdict::Failed), taps, "{report}");
        }
    }
}

#[test]
fn a_router_without_its_bias_its_groups_or_its_factor_is_pinned() {
    let check = |model: &Path, tap: &str| {
        let report = run(Validation::new(model, data(GOLDEN)), 1).unwrap();
        assert_eq!(with_verdict(&report, Verdict::Failed), [tap], "{report}");
    };
    check(
        model_with(|name, bias| {
            if name == BIAS {
                bias.fill(0.0)
            }
        })
        .path(),
        ".mlp.expert_ids",
    );
    for (key, value, tap) in [("topk_group", 4, ".mlp.expert_ids"), ("routed_scaling_factor", 1, ".mlp.expert_weights")]
    {
        let model = model();
        common::edit_config(model.path(), key, value);
        check(model.path(), tap);
    }
}

/// The bias of one expert is raised until, for one token, it just beats a chosen one whose logit is far from its own.
#[test]
fn a_near_tie_of_biased_scores_passes_and_spoils_no_later_tap() {
    let model = model();
    let mut bias: Vec<f32> = values(model.path().join("model.safetensors"), BIAS);
    let logits: Vec<f32> = values(data(GOLDEN), &format!("{LAYER}.mlp.gate"));
    let ids: Vec<i32> = values(data(GOLDEN), &format!("{LAYER}.mlp.expert_ids"));
    let mut rivals = Vec::new();
    for (logits, ids) in logits.chunks(EXPERTS).zip(ids.chunks(TOP_K)) {
        let score = |expert: usize| 1.0 / (1.0 + (-logits[expert]).exp()) + bias[expert];
        let last = ids[TOP_K - 1] as usize;
        let is_in_a_kept_group = |expert: usize| ids.iter().any(|&id| id as usize / GROUP == expert / GROUP);
        for expert in (0..EXPERTS).filter(|&expert| is_in_a_kept_group(expert) && !ids.contains(&(expert as i32))) {
            rivals.extend(((logits[expert] - logits[last]).abs() > 0.5).then(|| (score(last) - score(expert), expert)));
        }
    }
    let (gap, rival) = rivals.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    bias[rival] += gap + 3e-6;

    let tied = model_with(|name, values| {
        if name == BIAS {
            values.copy_from_slice(&bias)
        }
    });
    let golden = edit_routing(tied.path(), |routing| routing["biases"][format!("{LAYER}.mlp")] = json!(bias));
    let saved = tied.path().join("saved.dump");
    for validation in [Validation::new(tied.path(), golden).save_taps(&saved), Validation::new(tied.path(), &saved)] {
        let report = run(validation, 1).unwrap();
        assert!(report.passed(), "{report}");
    }
    let report = run(Validation::new(tied.path(), tied.path().join(GOLDEN)), 2).unwrap();
    assert!(report.passed() && with_verdict(&report, Verdict::NearTie) == [".mlp.expert_ids"], "{report}");
}

#[test]
fn a_dump_that_does_not_describe_the_routing_or_is_of_another_shape_is_refused() {
    let model = model();
    let refused = |golden, cause| assert_refused(run(Validation::new(model.path(), golden), 1), &[cause]);
    for (key, value) in [("groups", json!(0)), ("groups", json!(5)), ("top_groups", json!(9)), ("biases", json!({}))] {
        refused(edit_routing(model.path(), |routing| routing[key] = value), "grouped_routing");
    }
    refused(
        dump_with(data(GOLDEN), model.path(), |metadata| drop(metadata.remove("grouped_routing"))),
        "grouped_routing",
    );
    let other_rank = dump_with(data(GOLDEN), model.path(), |metadata| {
        metadata.insert("model".into(), metadata["model"].replace("\"q_lora_rank\":64", "\"q_lora_rank\":null"));
    });
    refused(other_rank, "q_lora_rank is null in the dump and 64 in the model");
}

#[test]
fn every_operator_call_can_be_repeated_on_the_cpu_device() {
    let (device, model) = (common::device(), model());
    let agreement = AgainstCpu::new()
        .prompt_ids(Vec::from_iter(0..20))
        .run(&Checkpoint::open(model.path()).unwrap(), &device)
        .unwrap();
    assert!(agreement.passed, "{agreement}");
}
