//! Graph capture: in the safe layer, and as the engine's way of decoding.

use acl_cpu::Profile;
use ascend_llm::acl::{DType, Error, Graph, Stream, Tensor, ops};
use ascend_llm::{Engine, Request};

use crate::common::{self, TINY, TestDevice};

#[test]
fn a_replay_reads_fresh_contents_and_survives_the_pool_changing() {
    let device = common::cpu_device(common::strict_options().profile(Profile::Current));
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_slice(&stream, &[1.0f32, 2.0], &[2]).unwrap();
    let factor = Tensor::from_slice(&stream, &[10.0f32, 100.0], &[2]).unwrap();
    let (graph, result) = Graph::capture(&stream, || ops::neg(&ops::mul(&ops::neg(&x)?, &factor)?)).unwrap();

    drop(factor);
    stream.release_cached_memory().unwrap();
    let bystanders: Vec<_> = (0..8).map(|_| Tensor::from_slice(&stream, &[7.0f32, 7.0], &[2]).unwrap()).collect();
    x.write(&[3.0f32, 4.0]).unwrap();
    graph.replay(&[]).unwrap();
    assert_eq!(result.to_f32().unwrap(), [30.0, 400.0]);
    assert!(bystanders.iter().all(|tensor| tensor.to_f32().unwrap() == [7.0, 7.0]));
}

#[test]
fn a_failed_capture_leaves_the_stream_usable() {
    let device = common::cpu_device(common::strict_options().profile(Profile::Current));
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap();
    let forbidden: [&dyn Fn() -> Result<(), Error>; 4] =
        [&|| ops::neg(&x)?.to_f32().map(drop), &|| x.write(&[2.0f32]), &|| stream.synchronize(), &|| {
            Graph::capture(&stream, || Tensor::empty(&stream, &[1], DType::F32)).map(drop)
        }];
    for work in forbidden {
        let error = Graph::capture(&stream, work).unwrap_err();
        assert!(error.to_string().contains("being captured"), "{error}");
        assert_eq!(ops::neg(&x).unwrap().to_f32().unwrap(), [-1.0]);
    }
}

/// Requests of unlike lengths, so that the batch shrinks through padded and exact buckets while sequences cross into
/// new blocks, then a prefill that grows the pool, then decoding again through the graphs already captured.
fn tokens(device: &TestDevice, eager: bool) -> Vec<Vec<u32>> {
    let builder = Engine::builder(TINY).on_device((**device).clone()).kv_blocks(40).prefix_cache(false);
    let engine = builder.eager(eager).build().unwrap();
    let request = |seed: u32, prompt: u32, new: u32| {
        let ids: Vec<u32> = (0..prompt).map(|at| (at * at * 31 + seed * 97) % 750).collect();
        Request::ids(ids).temperature(0.0).ignore_eos(true).max_tokens(new as usize)
    };
    let run = |requests: Vec<Request>| -> Vec<_> {
        let generations: Vec<_> = requests.into_iter().map(|request| engine.submit(request).unwrap()).collect();
        generations.into_iter().map(|generation| generation.wait().unwrap().token_ids).collect()
    };
    let mixed = || (0..11).map(|index| request(index, 100 + 3 * index, 20 + 2 * index)).collect();
    [run(mixed()), run(vec![request(20, 900, 4)]), run(mixed())].concat()
}

#[test]
fn graph_and_eager_runs_give_the_same_tokens() {
    for (profile, strict) in [(Profile::Current, true), (Profile::Current, false), (Profile::Next, true)] {
        let device = || common::cpu_device(common::strict_options().profile(profile).strict(strict));
        let replays = |device: &TestDevice| device.cpu.as_ref().unwrap().counters().graph_replays;
        let (with_graphs, without) = (device(), device());
        assert_eq!(tokens(&with_graphs, false), tokens(&without, true), "{profile}");
        assert!(replays(&with_graphs) > 40 && replays(&without) == 0);
    }
}
