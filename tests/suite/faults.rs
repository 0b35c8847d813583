//! What goes on after a failure of the device, and what must not.

use acl_cpu::{Fault, Injection, Profile};
use ascend_llm::acl::{DType, Graph, Stream, Tensor, ops};
use ascend_llm::{Engine, EngineBuilder, Error, Request};

use crate::common::{self, TINY, TestDevice};

fn device() -> TestDevice {
    common::cpu_device(common::strict_options().profile(Profile::Current))
}

fn inject(device: &TestDevice, fault: Fault) -> Injection {
    device.cpu.as_ref().unwrap().inject(fault).unwrap()
}

fn builder() -> EngineBuilder {
    Engine::builder(TINY).max_model_len(256).max_batch(1).kv_blocks(2)
}

fn france() -> Request {
    Request::text("The capital of France is").temperature(0.0)
}

fn capital(engine: &Engine) -> ascend_llm::Result<String> {
    Ok(engine.submit(france())?.wait()?.text)
}

#[test]
fn a_refusal_fails_only_the_requests_of_its_step() {
    let device = device();
    let engine = builder().on_device((*device).clone()).build().unwrap();
    // A whole block, which must not reach the prefix cache half computed.
    let long = || Request::text("The capital of France is Paris. ".repeat(20)).temperature(0.0).max_tokens(4);
    inject(&device, Fault::call("aclnnSwiGlu").after(1));
    let (failed, waiting) = (engine.submit(long()).unwrap(), engine.submit(france()).unwrap());
    let error = failed.wait().unwrap_err();
    assert!(matches!(error, Error::StepFailed { .. }) && error.to_string().contains("aclnnSwiGlu"), "{error}");
    assert_eq!(waiting.wait().unwrap().text, " Paris.");
    assert_eq!([(); 2].map(|()| engine.submit(long()).unwrap().wait().unwrap().cached_tokens), [0, 128]);
}

#[test]
fn the_engine_outlasts_a_shortage_of_memory() {
    let device = device();
    let engine = builder().on_device((*device).clone()).build().unwrap();
    for function in ["aclrtMalloc", "aclCreateTensor"] {
        let shortage = inject(&device, Fault::call(function).lasting());
        assert!(matches!(capital(&engine), Err(Error::StepFailed { .. })), "{function}");
        assert!(matches!(engine.score(france()), Err(Error::StepFailed { .. })), "{function}");
        shortage.cancel();
        assert_eq!(capital(&engine).unwrap(), " Paris.");
    }
}

#[test]
fn a_kernels_fault_stops_the_engine_even_if_a_refusal_or_a_dropped_graph_meets_it_first() {
    let refusals = [None, Some(Fault::call("aclnnArgMax").after(1)), Some(Fault::call("aclmdlRICaptureTaskUpdateEnd"))];
    for refusal in refusals {
        let device = device();
        let engine = builder().on_device((*device).clone()).build().unwrap();
        // In the first decode step, after the prefill's four layers.
        inject(&device, Fault::task("aclnnSwiGlu").after(4));
        refusal.into_iter().for_each(|refusal| _ = inject(&device, refusal));
        for error in [capital(&engine).unwrap_err(), capital(&engine).unwrap_err(), engine.health().unwrap_err()] {
            assert!(matches!(error, Error::EngineStopped { .. }), "{error}");
            assert!(error.to_string().contains("aclnnSwiGlu: an injected fault"), "{error}");
        }
    }
}

#[test]
fn a_followers_fault_lets_no_token_out() {
    let instance = acl_cpu::Instance::new(common::strict_options().devices(2).threads(1));
    let devices = [0, 1].map(|index| ascend_llm::acl::Device::on_cpu_index(&instance, index).unwrap());
    let engine = builder().on_devices(devices).build().unwrap();
    instance.inject(Fault::task("aclnnSwiGlu").on_device(1)).unwrap();
    let error = engine.submit(france()).unwrap().next().unwrap().unwrap_err().to_string();
    assert!(error.contains("rank 1 failed") && error.contains("injected"), "{error}");
}

#[test]
fn all_ranks_decode_eagerly_if_one_cannot_capture_or_update_a_graph() {
    for (ranks, function) in [(1, "TaskGrpBegin"), (1, "TaskUpdateBegin"), (2, "TaskGrpBegin")] {
        common::with_cpu_devices(common::strict_options().profile(Profile::Current), ranks, |devices, instance| {
            let fault = Fault::call(&format!("aclmdlRICapture{function}")).on_device(ranks - 1).lasting();
            let injection = instance.inject(fault.status(acl_sys::ACL_ERROR_RT_FEATURE_NOT_SUPPORT)).unwrap();
            assert_eq!(capital(&builder().on_devices(devices.to_vec()).build().unwrap()).unwrap(), " Paris.");
            // Alone, it tries a graph for the prompt and one for decoding. Several ranks try the second at the start.
            assert_eq!((injection.failures(), instance.counters().graph_replays), (3 - ranks as u64, 0));
        });
    }
}

#[test]
fn every_reader_of_a_stream_hears_of_its_fault() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap();
    let (graph, _) = Graph::capture(&stream, || ops::silu(&x)).unwrap();
    inject(&device, Fault::task("aclnnNeg"));
    let garbage = ops::neg(&x).unwrap();
    let downloads = [(); 2].map(|()| garbage.download().unwrap());
    drop(graph);
    for download in downloads {
        assert!(download.wait_f32().unwrap_err().to_string().contains("injected"));
    }
    let fresh = Tensor::from_slice(&Stream::new(&device).unwrap(), &[1.0f32], &[1]).unwrap();
    assert_eq!(ops::neg(&fresh).unwrap().to_f32().unwrap(), [-1.0]);
}

#[test]
fn memory_stays_while_a_stream_that_cannot_be_ended_may_use_it() {
    let instance = acl_cpu::Instance::new(common::strict_options());
    let stream = Stream::new(&ascend_llm::acl::Device::on_cpu(&instance).unwrap()).unwrap();
    Tensor::empty(&stream, &[128], DType::F32).unwrap().zero().unwrap();
    instance.inject(Fault::call("aclrt*Stream").lasting()).unwrap();
    drop(stream);
    assert_eq!(instance.violations(), [""; 0]);
    assert_eq!(instance.leaks(), ["an allocation of 512 bytes on device 0", "a stream on device 0"]);
}
