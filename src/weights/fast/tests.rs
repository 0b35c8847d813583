use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use acl_cpu::{Instance, Options};

use super::sample::Samples;
use super::*;
use crate::acl::DType;
use crate::checkpoint::{Checkpoint, IntType, Overrides};
use crate::tuner::Tuner;

/// A sound card rounds otherwise than the CPU device, so the twins must not use up the limit between them.
#[test]
fn fused_operators_stay_well_within_the_limit_at_real_widths() {
    let device = Device::on_cpu(&Instance::new(Options::default())).unwrap();
    let experts =
        |outputs| FastPath::SwigluQuant(Matrix { form: Form::Dynamic, experts: Some(128), outputs, inputs: 2048 });
    let norm = |form, has_bias| FastPath::NormQuant { form, width: 4096, has_bias };
    for path in [experts(192), experts(3072), norm(Form::Dynamic, false), norm(Form::Static, true)] {
        for dtype in [DType::Bf16, DType::F16] {
            let distance = path.distance(&device, dtype).unwrap();
            assert!(distance < 0.75 * PROBE_LIMIT, "{path} in {dtype}: {distance}");
        }
    }
}

#[test]
fn each_timed_twin_makes_its_own_calls() {
    let device = Device::without_memory().unwrap();
    let stream = Stream::new(&device).unwrap();
    let dense = FastPath::Tiles(Matrix { form: Form::Float, experts: None, outputs: 1280, inputs: 2048 });
    let experts = FastPath::SwigluQuant(Matrix { form: Form::Dynamic, experts: Some(128), outputs: 384, inputs: 2048 });
    for (path, twin, calls) in [(dense, Twin::Plain, 1), (experts, Twin::Fast, 2), (experts, Twin::Plain, 3)] {
        let free = device.memory().unwrap().free;
        let (work, before) = (path.workload(&stream, DType::Bf16, twin).unwrap(), device.counters());
        assert!(free - device.memory().unwrap().free > 192 << 20, "the weights of {path} would stay in the L2 cache");
        (0..100).try_for_each(|_| work()).unwrap();
        assert_eq!((device.counters() - before).operator_calls, 100 * calls, "{path}, {twin}");
        drop(work);
        stream.release_cached_memory().unwrap();
    }
}

#[test]
fn a_rank_that_cannot_tile_dense_floats_still_votes_and_binds_the_others() {
    let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe").unwrap();
    let path = FastPath::Tiles(Matrix { form: Form::Float, experts: None, outputs: 64, inputs: 128 });
    let stream = Stream::new(&Device::without_memory().unwrap()).unwrap();
    for (own, other, is_tiled) in [(true, true, true), (true, false, false), (false, true, false)] {
        let votes = Arc::new(AtomicUsize::new(0));
        let cast = votes.clone();
        let least = move |vote: usize| {
            Ok(if cast.fetch_add(1, Ordering::Relaxed) == 0 { vote.min(other.into()) } else { vote })
        };
        let loader = Loader::new(&stream, &checkpoint).unwrap().tuned_by(Tuner::new(None, least));
        assert_eq!((loader.is_faster(path, own).unwrap(), votes.load(Ordering::Relaxed)), (is_tiled, 2));
    }
}

#[test]
fn a_rank_whose_experts_are_not_w8a8_votes_against_fusing_them() {
    let overrides = Overrides { quantize: Some(IntType::Int8), ..Overrides::default() };
    let checkpoint = Checkpoint::open_with("test-data/tiny-qwen3-moe", &overrides).unwrap();
    let stream = Stream::new(&Device::without_memory().unwrap()).unwrap();
    let samples = Samples { stream: &stream, dtype: DType::Bf16, has_values: false };
    for (form, other, expected) in
        [(Form::Float, 1, &[0][..]), (Form::Dynamic, 0, &[1]), (Form::Dynamic, 1, &[1, 1, 1])]
    {
        let votes = Arc::new(Mutex::new(Vec::new()));
        let cast = votes.clone();
        let least = move |vote: usize| {
            cast.lock().unwrap().push(vote);
            Ok(vote.min(other))
        };
        let loader = Loader::new(&stream, &checkpoint).unwrap().tuned_by(Tuner::new(None, least));
        let weight = samples.weight(Matrix { form, experts: Some(2), outputs: 64, inputs: 32 }, Layout::Nz).unwrap();
        assert_eq!(loader.fuses_swiglu("block", &weight, &weight).unwrap(), expected.len() > 1);
        assert_eq!(*votes.lock().unwrap(), expected);
    }
}
