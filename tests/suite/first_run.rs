//! What a card demands and a lenient device would forgive. `.ci/cpu-cann` has the parts that need an installed CANN.

use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::Duration;

use acl_cpu::{Fault, Instance, Options, Profile};
use ascend_llm::acl::{self, AbortSignal, Communicator, DType, Device, DeviceSpec, RootInfo, Stream, Tensor, ops};
use ascend_llm::{Engine, EngineBuilder, Request};

use crate::cli::{self, Run};
use crate::common::{self, TINY, with_cpu_devices, within};
use crate::ranks::BOUND;

fn with_graphs() -> Options {
    common::strict_options().profile(Profile::Current)
}

fn builder(devices: &[Device]) -> EngineBuilder {
    Engine::builder(TINY).on_devices(devices.to_vec()).max_model_len(128).kv_blocks(3).max_batch(3)
}

/// Long enough for a capture and several replays.
fn answer(engine: &Engine) -> String {
    let request = Request::text("The capital of France is").temperature(0.0).max_tokens(6).ignore_eos(true);
    engine.submit(request).unwrap().wait().unwrap().text
}

fn eager_answer(ranks: usize) -> String {
    with_cpu_devices(with_graphs(), ranks, |devices, _| answer(&builder(devices).eager(true).build().unwrap()))
}

fn negate_once(device: &Device) -> acl::Result<Vec<f32>> {
    ops::neg(&Tensor::from_slice(&Stream::new(device)?, &[1.0f32], &[1])?)?.to_f32()
}

#[test]
fn the_operators_are_loaded_even_if_someone_else_started_the_runtime() {
    let instance = Instance::new(common::strict_options());
    instance.select();
    // SAFETY: NULL asks for the default configuration.
    assert_eq!(unsafe { instance.api().aclInit.unwrap()(std::ptr::null()) }, 0);
    assert_eq!(negate_once(&Device::on_cpu(&instance).unwrap()).unwrap(), [-1.0]);
}

#[test]
fn determinism_reaches_every_kernel_and_collective() {
    for (ranks, deterministic) in [(1, true), (2, true), (1, false)] {
        with_cpu_devices(common::strict_options(), ranks, |devices, instance| {
            answer(&builder(devices).deterministic(deterministic).build().unwrap());
            assert_eq!(instance.counters().unrepeatable_calls == 0, deterministic, "{ranks} rank(s)");
        });
    }
}

#[test]
fn aiv_is_refused_with_advice_where_threads_cannot_use_it() {
    let run = |profile, ranks| -> Run {
        let flags = ["--prompt", "The capital of France is", "--temperature", "0", "--tp", ranks];
        let variables = [("HCCL_OP_EXPANSION_MODE", "AIV"), ("ACL_CPU_PROFILE", profile)];
        cli::command("generate", TINY, &flags).envs(variables).output().unwrap().into()
    };
    run("8.1", "2").fails_with("HCCL_OP_EXPANSION_MODE=AIV needs CANN 9.0");
    for (profile, ranks) in [("8.1", "1"), ("current", "2")] {
        assert!(run(profile, ranks).succeeds().stdout.contains("Paris"));
    }
}

#[test]
fn a_cann_that_does_not_open_is_an_error_for_the_default_device() {
    let home = tempfile::tempdir().unwrap();
    let run = || -> Run {
        let mut command = cli::command("generate", TINY, &["--prompt", "The", "--max-tokens", "1", "--device", "auto"]);
        command.env("ASCEND_HOME_PATH", home.path()).output().unwrap().into()
    };
    assert!(run().succeeds().stderr.contains("device: cpu"));
    std::fs::create_dir(home.path().join("lib64")).unwrap();
    std::fs::write(home.path().join("lib64/libascendcl.so"), "not a library").unwrap();
    run().fails_with("libnnopbase.so");
    run().fails_with("--device cpu");
}

#[test]
fn a_large_cache_is_zeroed_without_host_memory() {
    with_cpu_devices(common::strict_options(), 1, |devices, instance| {
        drop(builder(devices).kv_blocks(256).build().unwrap());
        assert!(instance.counters().staged_fill_bytes < 1 << 20, "{:?}", instance.counters());

        let ones = Tensor::from_slice(&Stream::new(&devices[0]).unwrap(), &vec![1i32; 3 << 20], &[3, 1 << 20]).unwrap();
        ones.narrow(0, 1, 1).unwrap().zero().unwrap();
        let sums: Vec<i32> = ones.to_vec::<i32>().unwrap().chunks(1 << 20).map(|row| row.iter().sum()).collect();
        assert_eq!(sums, [1 << 20, 0, 1 << 20]);
    });
}

#[test]
fn launches_behind_a_silent_rank_can_be_aborted() {
    let instance = Instance::new(common::strict_options().devices(2));
    let devices = [0, 1].map(|index| Device::on_cpu_index(&instance, index).unwrap());
    let root = RootInfo::new(&devices[0]).unwrap();
    let (own, _silent) = std::thread::scope(|scope| {
        let silent = scope.spawn(|| Communicator::new(&devices[1], &root, 1, 2).unwrap());
        (Communicator::new(&devices[0], &root, 0, 2).unwrap(), silent.join().unwrap())
    });
    let (stream, signal) = (Stream::new(&devices[0]).unwrap(), AbortSignal::new());
    stream.set_abort_signal(&signal).unwrap();
    let x = Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap();
    own.all_reduce_sum(&x).unwrap();
    signal.abort();
    let outcome = within(BOUND, "launching", move || (0..3000).try_for_each(|_| ops::neg(&x).map(drop)));
    assert!(matches!(outcome, Err(acl::Error::Aborted)), "{outcome:?}");
}

#[test]
fn a_long_run_of_launches_on_a_stream_that_can_be_aborted_loses_nothing() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    stream.set_abort_signal(&AbortSignal::new()).unwrap();
    let one = Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap();
    let sum = (1..2500).try_fold(one.clone(), |sum, _| ops::add(&sum, &one)).unwrap();
    assert_eq!(sum.to_f32().unwrap(), [2500.0]);
}

#[test]
fn several_ranks_capture_and_first_replay_before_any_request() {
    with_cpu_devices(with_graphs(), 2, |devices, instance| {
        let captures = instance.inject(Fault::call("aclmdlRICaptureBegin").after(u64::MAX)).unwrap();
        let engine = builder(devices).build().unwrap();
        // Three batch sizes on each of two ranks.
        assert_eq!(captures.matches(), 6);
        assert_eq!(answer(&engine), eager_answer(2));
        drop(engine);
        // Only the prompt's step is captured later.
        assert_eq!((captures.matches(), instance.counters().graph_replays), (6 + 2, 6 + 2 * 5));
    });
}

#[test]
fn a_graph_that_is_refused_gives_way_to_eager_steps() {
    let refusal = |function| Fault::call(function).status(acl_sys::ACL_ERROR_RT_NO_STREAM_RESOURCE);
    for (ranks, fault) in [
        (1, refusal("aclmdlRIExecuteAsync").lasting()),
        // In the second replay, after the trial updates and the first one's.
        (1, refusal("aclmdlRICaptureTaskUpdateEnd").after(8)),
        (2, refusal("aclmdlRIExecuteAsync").lasting()),
        (2, refusal("aclmdlRIExecuteAsync").on_device(1).after(1)),
        (2, refusal("aclmdlRICaptureBegin").on_device(0).after(1)),
        (2, refusal("aclmdlRICaptureTaskGrpBegin").on_device(1).after(2)),
    ] {
        let (what, expected) = (format!("{ranks} rank(s), {fault:?}"), eager_answer(ranks));
        let outcome = within(BOUND, &what, move || {
            with_cpu_devices(with_graphs(), ranks, |devices, instance| {
                let injection = instance.inject(fault).unwrap();
                (answer(&builder(devices).build().unwrap()), injection.failures() > 0)
            })
        });
        assert_eq!(outcome, (expected, true), "{what}");
    }
}

#[test]
fn ranks_with_streams_to_capture_but_none_to_replay_run_eagerly() {
    with_cpu_devices(with_graphs(), 2, |devices, instance| {
        let crowd = |device: &Device| {
            let mut streams: Vec<_> = std::iter::from_fn(|| Stream::new(device).ok()).collect();
            // For the steps, their updates and one capture.
            streams.truncate(streams.len() - 3);
            streams
        };
        let _crowds: Vec<_> = devices.iter().map(crowd).collect();
        let replays = instance.inject(Fault::call("aclmdlRIExecuteAsync").after(u64::MAX)).unwrap();
        assert_eq!(answer(&builder(devices).build().unwrap()), eager_answer(2));
        assert_eq!((replays.matches(), instance.counters().graph_replays), (2, 0));
    });
}

#[test]
fn a_graph_that_fails_on_one_rank_for_good_ends_the_start_with_advice() {
    // The warm-up's sum and the nine of the eager step pass, so it is a captured one that fails.
    for fault in [Fault::call("aclmdlRIExecuteAsync").lasting(), Fault::call("HcclAllReduce").after(12)] {
        let instance = Instance::new(with_graphs().devices(2));
        let devices = [0, 1].map(|index| Device::on_cpu_index(&instance, index).unwrap());
        instance.inject(fault.on_device(1)).unwrap();
        let error = within(BOUND, "the start", move || builder(&devices).build().unwrap_err().to_string());
        assert!(["rank 1", "--eager", "injected"].iter().all(|word| error.contains(word)), "{error}");
    }
}

/// Without TND, attention over few sequences takes another kernel past 1,024 tokens.
#[test]
fn a_sequence_that_outgrows_its_graphs_kernel_goes_on() {
    let tokens = |eager| {
        with_cpu_devices(common::strict_options().profile(Profile::Next), 1, |devices, instance| {
            let refuses_tnd = Fault::call("aclnnFusedInferAttentionScoreV4GetWorkspaceSize");
            instance.inject(refuses_tnd).unwrap();
            let engine = builder(devices).max_model_len(1100).kv_blocks(9).eager(eager).build().unwrap();
            let prompt: Vec<u32> = (0..1020).map(|at| at * 31 % 750).collect();
            let request = Request::ids(prompt).temperature(0.0).max_tokens(8).ignore_eos(true);
            let tokens = engine.submit(request).unwrap().wait().unwrap().token_ids;
            assert_eq!(instance.counters().graph_replays, 0, "the capture should have tried the longest length");
            tokens
        })
    };
    assert_eq!(tokens(false), tokens(true));
}

#[test]
#[ignore = "needs an installed CANN, and ends it for the process; .ci/cpu-cann runs it alone"]
fn an_npu_stays_open_until_it_faults_or_cann_is_finalised() {
    let open = || Device::open(DeviceSpec::Npu(0));
    let api = *acl_sys::Cann::load(None).unwrap().api();
    let context = move || {
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        (unsafe { api.aclrtGetCurrentContext.unwrap()(&mut context) } == 0).then_some(context.addr())
    };
    for _ in 0..2 {
        assert_eq!(negate_once(&open().unwrap()).unwrap(), [-1.0]);
    }
    assert!(context().is_some(), "the last handle reset the device");

    let (reset, was_reset) = mpsc::channel();
    std::thread::spawn(move || {
        let stream = Stream::new(&open().unwrap()).unwrap();
        let table = Tensor::empty(&stream, &[2, 2], DType::F32).unwrap();
        let far_out = Tensor::from_slice(&stream, &[1i32 << 30], &[1]).unwrap();
        ops::index_select(&table, 0, &far_out).unwrap().to_f32().unwrap_err();
        drop((table, far_out, stream));
        reset.send(context().is_none())
    });
    assert!(was_reset.recv_timeout(Duration::from_secs(60)).unwrap(), "a device that had faulted was kept");

    let device = open().unwrap();
    assert!(acl::finalize().unwrap_err().to_string().contains("in use"));
    drop(device);
    acl::finalize().unwrap();
    assert!(context().is_none() && open().unwrap_err().to_string().contains("finalised"));
}
