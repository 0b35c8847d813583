//! The choice of kernels on devices with one thing wrong.

use acl_cpu::{Fault, Instance, Options, Profile};

use super::{AttentionKernel, Decision, Kernels, Probe, Rejection, RopeKernel, RoutingKernel};
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{DType, Device, Operator, Stream, faulty};
use crate::checkpoint::Config;
use crate::tuner::Tuner;
use crate::weights::Shares;
use crate::{Error, Result};

const TINY: &str = "test-data/tiny-qwen3-moe";

fn tiny() -> Config {
    Config::from_file(format!("{TINY}/config.json")).unwrap()
}

/// DeepSeek-V3's attention and router, with few heads.
fn deepseek() -> Config {
    let config = serde_json::json!({
        "model_type": "deepseek_v3", "vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 64,
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    Config::from_file(file.path()).unwrap()
}

fn probe<'a>(device: &Device, config: &'a Config, dtype: DType) -> Probe<'a> {
    Probe::new(&Stream::new(device).unwrap(), config, Shares::whole(config), dtype).unwrap()
}

fn choose(device: &Device, config: &Config) -> (Result<Kernels>, Vec<String>) {
    let mut log = Vec::new();
    (
        probe(device, config, DType::Bf16).choose(&Tuner::default(), &mut log),
        log.iter().flat_map(Decision::wrong_results).collect(),
    )
}

#[test]
fn every_candidate_is_well_within_the_limit() {
    let device = faulty::lacking(&[]);
    for config in [tiny(), deepseek(), Config::qwen3_30b_a3b()] {
        for kernel in Probe::jobs(&config).into_iter().flat_map(|job| job.candidates) {
            for dtype in [DType::Bf16, DType::F16] {
                match probe(&device, &config, dtype).attempt(kernel).unwrap() {
                    Ok(error) => assert!(error < 1e-2, "{kernel} in {dtype}: {error}"),
                    Err(why) => assert!(matches!(why, Rejection::KnownLimit(_)), "{kernel} in {dtype}: {why}"),
                }
            }
        }
    }
}

#[test]
fn a_refusal_that_phase_one_hides_leads_to_the_next_kernel() {
    let instance = Instance::new(Options::default().strict(true).memory(256 << 20));
    instance.inject(Fault::call("aclnnMoeInitRoutingV3").lasting().status(acl_sys::ACLNN_ERR_INNER_NULLPTR)).unwrap();
    let (kernels, wrong) = choose(&Device::on_cpu(&instance).unwrap(), &tiny());
    assert_eq!((kernels.unwrap().routing, wrong.len()), (RoutingKernel::V2, 0));
}

#[test]
fn a_wrong_result_leads_to_the_next_kernel_and_is_told_apart() {
    let (kernels, wrong) = choose(&faulty::idle::<0>(Operator::GroupedMatmulV4), &tiny());
    assert_eq!(kernels.unwrap().grouped_matmul, GroupedMatmulVersion::V5);
    assert!(matches!(&wrong[..], [only] if only.starts_with("expert matmul by aclnnGroupedMatmulV4")), "{wrong:?}");

    let idle_attention = faulty::idle::<0>(Operator::FusedInferAttentionScoreV4);
    let kernels = choose(&idle_attention, &tiny()).0.unwrap();
    assert_eq!(kernels.attention, AttentionKernel::Bsh(Operator::FusedInferAttentionScore));
    let none_left = choose(&idle_attention, &deepseek()).0;
    assert!(matches!(none_left, Err(Error::WrongResult(_))), "{none_left:?}");
}

#[test]
fn a_call_that_is_known_to_be_refused_pins_no_plan() {
    for (profile, head_dim, num_heads) in
        [(Profile::Cann8_1, 64, 4), (Profile::Current, 96, 4), (Profile::Current, 128, 96)]
    {
        let instance = Instance::new(Options::default().strict(true).profile(profile).memory(256 << 20));
        let mut config = tiny();
        (config.head_dim, config.num_heads) = (head_dim, num_heads);
        assert_eq!(choose(&Device::on_cpu(&instance).unwrap(), &config).0.unwrap().rope, RopeKernel::Composed);
        assert_eq!(instance.counters().pinned_plans, 0, "{profile}: {num_heads} heads of {head_dim}");
    }
}
