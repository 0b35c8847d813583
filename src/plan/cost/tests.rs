//! Prices of single calls, against published times of those calls.

use super::*;
use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask, GroupedMatmulVersion};
use crate::acl::{self, Device, Stream, Tensor};

const MEMORY: usize = 60 << 30;

/// What `work` costs on `chip`, with the experts of Qwen3-30B-A3B.
fn price<T>(chip: &str, work: impl FnOnce(&dyn Fn(&[usize], DType) -> Tensor) -> acl::Result<T>) -> f64 {
    let stream = Stream::new(&Device::without_memory().unwrap()).unwrap();
    stream.device().take_tasks();
    work(&|shape, dtype| Tensor::empty(&stream, shape, dtype).unwrap()).unwrap();
    let rates = Rates::published(chip, MEMORY);
    let pricing = Pricing::new(&rates, &Config::qwen3_30b_a3b(), 4);
    stream.device().take_tasks().iter().map(|task| pricing.task(task)).sum()
}

fn assert_near(what: &str, price: f64, published: f64) {
    assert!((price / published - 1.0).abs() < 0.3, "{what}: {price:.1} µs, but {published} are published");
}

#[test]
fn products_cost_what_was_published() {
    let dense = |chip, [m, k, n]: [usize; 3]| {
        price(chip, |new| ops::matmul(&new(&[m, k], DType::Bf16), &new(&[n, k], DType::Bf16).transpose(0, 1)?))
    };
    assert_near("QKV", dense("Ascend910B3", [16, 2048, 1280]), 10.0);
    for (side, teraflops) in [(1024, 100.0), (2048, 248.0), (4096, 315.0), (8192, 301.0)] {
        assert_near("a square", dense("Ascend910B2", [side; 3]), 2.0 * (side as f64).powi(3) / teraflops / 1e6);
    }
    let experts = price("Ascend910B3", |new| {
        let (x, weights) = (new(&[128, 2048], DType::Bf16), new(&[128, 384, 2048], DType::Bf16).transpose(1, 2)?);
        ops::grouped_matmul(&x, &weights, &new(&[128], DType::I64), GroupedMatmulVersion::V4)
    });
    assert_near("gate and up", experts, 121.3);
}

#[test]
fn attention_costs_what_was_published() {
    let attention = |[sequences, tokens, keys]: [usize; 3], [heads, kv_heads]: [usize; 2]| {
        price("Ascend910B3", |new| {
            let (query, blocks) = (new(&[sequences * tokens, heads, 128], DType::Bf16), keys.div_ceil(128));
            let [key, value] = [(); 2].map(|()| new(&[sequences * blocks, 128, kv_heads * 128], DType::Bf16));
            let (table, mask) = (new(&[sequences, blocks], DType::I32), CausalMask::new(query.stream())?);
            let [tokens, keys] = [tokens, keys].map(|length| vec![length; sequences]);
            let attend = Attend::new(AttentionLayout::Tnd, &query, &key, &value, heads, 1.0).kv_heads(kv_heads);
            attend.lengths(&tokens, &keys).paged(&table).causal(&mask).launch_v4()
        })
    };
    assert_near("30B at TP 4", attention([16, 1, 4400], [8, 1]), 59.7);
    assert_near("32B at TP 4", attention([8, 1, 16384], [16, 2]), 173.0);
}

#[test]
fn collectives_cost_what_was_published() {
    let rates = Rates::published("Ascend910B3", MEMORY);
    let pricing = Pricing::new(&rates, &Config::qwen3_30b_a3b(), 4);
    let time = |sent, received, ranks| pricing.task(&Task::Collective { sent, received, ranks });
    assert_near("a small all-reduce", time(65_536, 65_536, 4), 13.5);
    assert_near("the logits", time(16 * 151_936 / 2, 16 * 151_936 * 2, 4), 90.4);
    for (ranks, reduced, gathered) in [(2, 18.0, 38.0), (4, 30.0, 64.0), (8, 72.0, 149.0)] {
        let bytes = 1_000_000_000;
        assert_near("an all-reduce", time(bytes, bytes, ranks), 1e6 / reduced);
        assert_near("an all-gather", time(bytes / ranks, bytes, ranks), 1e6 / gathered);
    }
    assert!(time(65_536, 65_536, 16) > time(65_536, 65_536, 8));
}

#[test]
fn other_operators_cost_the_bytes_that_they_move() {
    let chip = "Ascend910B3";
    assert_near("Topk", price(chip, |new| ops::top_k(&new(&[16, 65_536], DType::Bf16), 256)), 46.0);
    let rows = price(chip, |new| ops::index_select(&new(&[151_936, 2048], DType::Bf16), 0, &new(&[16], DType::I32)));
    assert!(rows < 5.0, "{rows}");
    let [whole, strided] =
        [4096, 8192].map(|width| price(chip, |new| ops::neg(&new(&[4096, width], DType::Bf16).narrow(1, 0, 4096)?)));
    assert_eq!((whole, strided), (4.5 + f64::from(64 << 20) / 0.86e6, 2.0 * whole));
}

#[test]
fn a_report_s_times_replace_the_published_rates() {
    let mut report = serde_json::json!({
        "passed": true, "version": "", "commit": "", "host": "", "environment": {}, "device": null, "probed_with": null,
        "cann": {"root": null, "libraries": [], "searched": [], "error": null}, "sequences": [], "checks": [], "parts": [],
        "shapes": {"hidden_size": 2048, "num_experts": 128, "top_k": 8, "expert_width": 768}, "measurements": [],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, report.to_string()).unwrap();
    assert!(Measured::read(file.path()).unwrap_err().to_string().contains("holds no times"));

    let times = [
        ("GroupedMatmul for gate and up, 16 tokens", 2000.0),
        ("GroupedMatmul for gate and up, 2048 tokens", 9e9),
        ("an all-reduce of 4096 bf16 across 1 device(s)", 1.0),
        ("a replay of 32 tiny operators", 64.0),
    ];
    let times = times.map(|(name, value)| serde_json::json!({"name": name, "value": value, "unit": "microseconds"}));
    report["measurements"] = times.into();
    std::fs::write(&file, format!("\u{feff}{report}")).unwrap();
    let rates = Measured::read(file.path()).unwrap().apply(Rates::published("Ascend910B3", MEMORY));
    assert_eq!((rates.kernel, rates.collective), (2.0, 10.0));
    let config = Config::qwen3_30b_a3b();
    let stream = Stream::new(&Device::without_memory().unwrap()).unwrap();
    let new = |shape: &[usize], dtype| Tensor::empty(&stream, shape, dtype).unwrap();
    stream.device().take_tasks();
    // So many rows reach every expert, as doctor's do.
    let (x, weights) = (new(&[1024, 2048], DType::Bf16), new(&[128, 2048, 1536], DType::Bf16));
    ops::grouped_matmul(&x, &weights, &new(&[128], DType::I64), GroupedMatmulVersion::V4).unwrap();
    let price = Pricing::new(&rates, &config, 1).task(&stream.device().take_tasks()[0]);
    assert!((price / 2000.0 - 1.0).abs() < 0.05, "{price}");
}
