//! New weights in a running engine.

use std::fs;
use std::path::Path;
use std::thread;

use ascend_llm::checkpoint::IntType;
use ascend_llm::{Completion, Engine, EngineBuilder, Launch, Request};
use half::bf16;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::checkpoint_fixture::{Folder, assert_refused};
use crate::common::{self, TINY};
use crate::engine::{builder, greedy, run};
use crate::quantised_fixture::Files;
use crate::random_model::random_ids;
use crate::{deepseek, ranks};

/// A copy of `model` whose tensors `edit` has changed.
fn edited(model: &Path, edit: impl FnOnce(&mut Files)) -> TempDir {
    let (copy, bytes) = (common::copy_of(model), fs::read(model.join("model.safetensors")).unwrap());
    let mut files = Files::default();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        files.put(name, view.dtype(), view.shape(), view.data());
    }
    edit(&mut files);
    let folder = Folder::new();
    files.write(&folder, "model.safetensors");
    fs::copy(folder.path().join("model.safetensors"), copy.path().join("model.safetensors")).unwrap();
    copy
}

/// Every tensor differs, so one that a reload left out would show.
fn trained_further(model: &Path) -> TempDir {
    edited(model, |files| {
        for (dtype, _, bytes) in files.0.values_mut() {
            let size = dtype.bitsize() / 8;
            for (index, value) in bytes.chunks_mut(size).enumerate() {
                let high = &mut value[size - 2..];
                let scaled = bf16::from_le_bytes([high[0], high[1]]).to_f32() * [0.7, 1.0, 1.3][index % 3];
                high.copy_from_slice(&bf16::from_f32(scaled).to_le_bytes());
            }
        }
    })
}

/// The prompt is longer than a block, so a second answer could come from the prefix cache.
fn answer(engine: &Engine) -> Completion {
    run(engine, greedy(Request::ids(random_ids(1, 140, 128)), 6).logprobs(3))
}

fn check_against_a_fresh_engine(model: &Path, configure: impl Fn(&Path) -> EngineBuilder) {
    let new = trained_further(model);
    let expected = answer(&configure(new.path()).build().unwrap());
    let engine = configure(model).build().unwrap();
    let old = answer(&engine);
    assert_ne!(old.logprobs, expected.logprobs);

    let before = engine.device().counters();
    engine.reload(new.path()).unwrap();
    assert_eq!(engine.device().counters().device_allocations, before.device_allocations, "it is not in place");
    assert_eq!(answer(&engine), expected);
    engine.reload(model).unwrap();
    assert_eq!(answer(&engine), old);
}

#[test]
fn a_reloaded_engine_answers_as_a_fresh_one() {
    let device = common::device_with_memory(common::ROOMY);
    let configure = |model: &Path| builder(model, &device).max_model_len(256).max_batch(2);
    check_against_a_fresh_engine(Path::new(TINY), configure);
    check_against_a_fresh_engine(Path::new(TINY), |model| configure(model).quantize(IntType::Int4));
    check_against_a_fresh_engine(deepseek::model().path(), configure);
}

#[test]
fn a_reloaded_engine_answers_as_a_fresh_one_on_two_ranks() {
    for expert_parallel in [false, true] {
        common::with_cpu_devices(common::strict_options(), 2, |devices, _| {
            check_against_a_fresh_engine(Path::new(TINY), |model| {
                let builder = Engine::builder(model).on_devices(devices.to_vec()).expert_parallel(expert_parallel);
                builder.kv_blocks(4).max_model_len(256).max_batch(2)
            });
        });
    }
}

#[test]
fn ranks_in_other_processes_reload_too() {
    let (new, port) = (trained_further(Path::new(TINY)), ranks::free_port());
    common::with_cpu_devices(common::strict_options(), 2, |devices, _| {
        let configure = |builder: EngineBuilder| builder.kv_blocks(4).max_model_len(256).max_batch(2);
        let expected = answer(&configure(Engine::builder(new.path()).on_devices(devices.to_vec())).build().unwrap());
        let rank = |rank: usize| {
            configure(builder(TINY, &devices[rank]))
                .launch(Launch::new(rank, 2, "127.0.0.1", port).secret("a test's own secret"))
        };
        let follower = rank(1);
        let follower = thread::spawn(|| follower.follow());
        let engine = rank(0).build().unwrap();
        engine.reload(new.path()).unwrap();
        assert_eq!(answer(&engine), expected);
        drop(engine);
        follower.join().unwrap().unwrap();
    });
}

#[test]
fn graphs_are_kept() {
    let device = common::cpu_device(common::strict_options().profile(acl_cpu::Profile::Current));
    let engine = builder(TINY, &device).max_batch(1).build().unwrap();
    let cost = || {
        let before = device.counters();
        run(&engine, greedy(Request::ids([5, 6, 7]), 4));
        let after = device.counters();
        (after.operator_calls - before.operator_calls, after.graph_replays - before.graph_replays)
    };
    cost();
    let steady = cost();
    assert_eq!(steady.1, 4);
    engine.reload(trained_further(Path::new(TINY)).path()).unwrap();
    assert_eq!(cost(), steady, "a capture would have made more calls");
}

#[test]
fn a_checkpoint_that_does_not_match_changes_nothing() {
    let (device, new) = (common::device(), trained_further(Path::new(TINY)));
    let engine = builder(TINY, &device).quantize(IntType::Int8).build().unwrap();
    answer(&engine);
    let expected = answer(&engine);
    assert_eq!(expected.cached_tokens, 128);

    let other_epsilon = common::copy_of(new.path());
    common::edit_config(other_epsilon.path(), "rms_norm_eps", 1e-3);
    let last = "model.layers.3.mlp.experts.7.down_proj.weight";
    let incomplete = edited(new.path(), |files| drop(files.0.remove(last).unwrap()));
    let diverged = edited(new.path(), |files| files.0.get_mut(last).unwrap().2.fill(0xff));
    let halves = edited(new.path(), |files| files.0.values_mut().for_each(|tensor| tensor.0 = Dtype::F16));
    common::edit_config(halves.path(), "dtype", "float16");
    for (model, words) in [
        (other_epsilon.path(), &["rms_norm_eps: 0.001", "rms_norm_eps: 1e-6", "build a new engine"][..]),
        (deepseek::model().path(), &["DeepseekV3", "Qwen3Moe"]),
        (incomplete.path(), &[last]),
        (diverged.path(), &["experts.7.down_proj"]),
        (halves.path(), &["a weight of f16", "that has bf16"]),
        (Path::new("/no/such/model"), &["/no/such/model"]),
    ] {
        assert_refused(engine.reload(model), words);
        assert_eq!(answer(&engine), expected);
    }
}

#[test]
fn no_request_sees_two_sets_of_weights() {
    let (device, new) = (common::device(), trained_further(Path::new(TINY)));
    let expected = answer(&builder(new.path(), &device).max_batch(2).build().unwrap());
    let engine = builder(TINY, &device).max_batch(2).build().unwrap();
    let long = greedy(Request::ids([5, 6, 7]), 200).logprobs(1);
    let undisturbed = run(&engine, long.clone());

    let open = engine.submit(long).unwrap();
    engine.reload(new.path()).unwrap();
    assert_eq!(engine.stats().running, 0);
    assert_eq!(answer(&engine), expected);
    assert_eq!(open.wait().unwrap(), undisturbed);
}
