//! The choice of kernels on devices with one thing wrong.

use std::sync::{Arc, Mutex};

use acl_cpu::{Fault, Instance, Options, Profile};

use super::{
    AttentionKernel, CacheWriteKernel, Decision, Kernels, Probe, Rejection, RopeKernel, RoutingKernel, SplitKernel,
};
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
fn each_fast_kernel_gives_way_to_its_plain_twin() {
    let chosen = |device: Device| {
        let (kernels, wrong) = choose(&device, &tiny());
        let kernels = kernels.unwrap();
        (kernels.split, kernels.cache_write(16), kernels.decode.few[0], wrong.len())
    };
    let (split, write) = (SplitKernel::Fused, CacheWriteKernel::Fused);
    let bsh = AttentionKernel::Bsh(Operator::FusedInferAttentionScoreV4);
    assert_eq!(chosen(faulty::lacking(&[])), (split, write, bsh, 0));
    assert_eq!(chosen(faulty::idle::<0>(Operator::SplitWithSize)), (SplitKernel::Copies, write, bsh, 1));
    assert_eq!(chosen(faulty::idle::<0>(Operator::ScatterPaKvCache)), (split, CacheWriteKernel::Separate, bsh, 1));
    // Only BSH gives no query lengths.
    let wrong_when_split = faulty::wrong_attention(|call| call.query_lengths.is_empty() && call.kv_lengths[0] > 1024);
    assert_eq!(chosen(wrong_when_split), (split, write, AttentionKernel::UnmaskedTnd, 1));
}

#[test]
fn a_steps_sizes_choose_its_attention_and_its_cache_write() {
    let kernels = choose(&faulty::lacking(&[]), &tiny()).0.unwrap();
    let decoding = |kv_lengths: &[usize]| kernels.attention_form(&vec![1; kv_lengths.len()], kv_lengths);
    let (usual, few) = (decoding(&[1024]), decoding(&[1025]));
    assert_eq!((usual.least_keys, few.least_keys), (1, 1025));
    // The model has two KV heads.
    assert_eq!([decoding(&[1, 5000]), decoding(&[5000; 8]), decoding(&[5000; 9])], [few, few, usual]);
    assert!(![usual, few].contains(&kernels.attention_form(&[1, 2], &[5000, 5000])));
    let writes = [1, 1024, 1025].map(|tokens| kernels.cache_write(tokens));
    assert_eq!(writes, [CacheWriteKernel::Fused, CacheWriteKernel::Fused, CacheWriteKernel::Separate]);
}

/// A dry run checks every call against its contract, and takes no time over them.
#[test]
fn the_calls_that_are_timed_on_a_card_break_no_contract() {
    let instance = Instance::new(Options::default().dry_run(true));
    let (device, config) = (Device::on_cpu(&instance).unwrap(), Config::qwen3_30b_a3b());
    let votes = Arc::new(Mutex::new(Vec::new()));
    let cast = votes.clone();
    let tuner = Tuner::new(Some(device.clone()), move |number| {
        cast.lock().unwrap().push(number);
        Ok(number)
    });
    probe(&device, &config, DType::Bf16).choose(&tuner, &mut Vec::new()).unwrap();
    // Two cache writes, two kernels for many sequences, and three each for one, two and four. Each is voted on as usable
    // and then on its time, and a 0 would be one that was refused.
    let votes = votes.lock().unwrap();
    assert!(votes.len() == 2 * (2 + 2 + 3 * 3) && !votes.contains(&0), "{votes:?}");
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
