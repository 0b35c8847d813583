//! Validation of Granite's multipliers. Its clean runs are among those of the random models.

use std::path::PathBuf;

use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::validate::{AgainstCpu, Validation};
use serde_json::Value;

use crate::common;

fn granite() -> PathBuf {
    common::random_models().into_iter().find(|dir| dir.ends_with("granite")).unwrap()
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn a_multiplier_that_is_a_tenth_off_is_pinned_to_its_module() {
    let config: Value = serde_json::from_slice(&std::fs::read(granite().join("config.json")).unwrap()).unwrap();
    for (key, tap) in [
        ("embedding_multiplier", "model.embed_tokens"),
        ("attention_multiplier", "model.layers.0.self_attn.attention"),
        ("residual_multiplier", "model.layers.0.attention_residual"),
        ("logits_scaling", "lm_head"),
    ] {
        let model = common::copy_of(&granite());
        common::edit_config(model.path(), key, 1.1 * config[key].as_f64().unwrap());
        for ranks in [1, 2] {
            let validation = Validation::new(model.path(), model.path().join("golden.safetensors"));
            let report = common::with_cpu_devices(common::strict_options(), ranks, |devices, _| {
                validation.run_sharded(devices).unwrap()
            });
            assert_eq!(report.first_failure().map(|tap| &*tap.name), Some(tap), "{key}, {ranks} ranks: {report}");
        }
    }
}

#[test]
#[ignore = "needs the output of scripts/make_random_models.py in ASCEND_LLM_RANDOM_MODELS"]
fn every_call_agrees_with_the_cpu_device_and_none_is_made_only_to_show_a_tap() {
    let agreement = AgainstCpu::new().run(&Checkpoint::open(granite()).unwrap(), &common::device()).unwrap();
    assert!(agreement.passed, "{agreement}");
    let calls = |name: &str| agreement.operators.iter().find(|row| row.operator == name).map_or(0, |row| row.calls);
    // Two layers, in prefill and decode. The only cast is that of the logits, for scoring.
    assert_eq!(["aclnnSwiGlu", "aclnnArgMax", "aclnnCast"].map(calls), [4, 1, 1], "{agreement}");
}
