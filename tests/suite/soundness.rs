//! Ways in which safe code might get the safe layer to corrupt memory. The strict CPU device would report it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use acl_cpu::{Instance, Profile};
use ascend_llm::acl::ops::{self, Attend, AttentionLayout};
use ascend_llm::acl::{DType, Device, Error, Graph, Stream, Tensor};

use crate::common::{self, TestDevice};

fn device() -> TestDevice {
    common::cpu_device(common::strict_options().profile(Profile::Current))
}

fn pair(stream: &Stream) -> Tensor {
    Tensor::from_slice(stream, &[1.0f32, 2.0], &[2]).unwrap()
}

#[test]
fn a_view_whose_elements_coincide_can_be_read_but_not_written() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_slice(&stream, &[1.0f32, 2.0, 3.0], &[3]).unwrap();
    for (strides, values) in [([0, 1], [1.0, 2.0, 1.0, 2.0]), ([1, 1], [1.0, 2.0, 2.0, 3.0])] {
        let view = x.as_strided(&[2, 2], &strides, 0).unwrap();
        assert_eq!(view.to_f32().unwrap(), values);
        // Refused on the host, since a card would let its cores race.
        assert!(matches!(ops::add_scalar_in_place(&view, 1.0), Err(Error::Invalid(_))));
        assert!(matches!(ops::copy_into(&view, &pair(&stream)), Err(Error::Invalid(_))));
        assert!(view.zero().is_err() && view.write(&values).is_err());
    }
}

#[test]
fn no_size_or_offset_overflows() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let huge = 1 << 48;
    let mut empty = Tensor::empty(&stream, &[0, huge], DType::I64).unwrap();
    for _ in 0..10_000 {
        empty = empty.narrow(1, huge - 1, 1).unwrap().reshape(&[0, huge]).unwrap();
    }
    assert_eq!(empty.to_f32().unwrap(), [0.0; 0]);
    let repeated = pair(&stream).as_strided(&[huge], &[0], 0).unwrap();
    assert!(matches!(repeated.to_f32(), Err(Error::OutOfMemory { .. })));
    assert!(ops::top_k(&repeated, usize::MAX).is_err() && ops::reduce_sum(&repeated).is_err());
}

#[test]
fn any_byte_is_a_bool_and_unwritten_memory_can_be_read() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let bools = Tensor::from_slice(&stream, &[0u8, 1, 2, 255], &[4]).unwrap().view_as(DType::Bool).unwrap();
    assert_eq!(ops::cast(&bools, DType::F32).unwrap().to_f32().unwrap()[..2], [0.0, 1.0]);
    assert_eq!(Tensor::resident(&stream, &[3], DType::I32).unwrap().to_vec::<i32>().unwrap(), [-1; 3]);
}

#[test]
fn a_panic_in_a_capture_ends_it() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let x = pair(&stream);
    let panics = || -> Result<(), Error> { ops::neg(&x).map(|_| panic!("in mid-capture")) };
    assert!(catch_unwind(AssertUnwindSafe(|| Graph::capture(&stream, panics))).is_err());
    assert_eq!(ops::neg(&x).unwrap().to_f32().unwrap(), [-1.0, -2.0]);
}

#[test]
fn a_graph_outlives_its_tensors_and_can_be_dropped_in_a_capture() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let weight = Tensor::resident(&stream, &[2], DType::F32).unwrap();
    let (first, _) = Graph::capture(&stream, || ops::neg(&weight)).unwrap();
    drop(weight);
    stream.release_cached_memory().unwrap();
    first.replay(&[]).unwrap();
    let x = pair(&stream);
    let (second, negated) = Graph::capture(&stream, || ops::neg(&x).inspect(|_| drop(first))).unwrap();
    drop((x, stream));
    second.replay(&[]).unwrap();
    drop(second);
    negated.stream().release_cached_memory().unwrap();
    assert_eq!(negated.to_f32().unwrap(), [-1.0, -2.0]);
}

#[test]
fn forgetting_a_download_or_a_graph_only_leaks() {
    let instance = Instance::new(common::strict_options().profile(Profile::Current));
    let stream = Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap();
    let x = pair(&stream);
    std::mem::forget((x.download().unwrap(), Graph::capture(&stream, || ops::neg(&x)).unwrap().0));
    drop(x);
    stream.release_cached_memory().unwrap();
    drop(stream);
    assert!(instance.violations().is_empty() && !instance.leaks().is_empty());
}

#[test]
fn threads_can_share_a_stream_and_its_tensors() {
    let device = device();
    let stream = Stream::new(&device).unwrap();
    let total = Tensor::from_slice(&stream, &[0i32], &[1]).unwrap();
    let work = || {
        for _ in 0..20 {
            ops::add_scalar_in_place(&total, 1.0).unwrap();
            assert_eq!(ops::neg(&pair(&stream)).unwrap().to_f32().unwrap(), [-1.0, -2.0]);
            stream.release_cached_memory().unwrap();
        }
    };
    thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
    assert_eq!(total.to_vec::<i32>().unwrap(), [60]);
}

#[test]
fn two_streams_of_a_device_can_replay_attention_at_once() {
    let device = common::cpu_device(common::strict_options().profile(Profile::Current).strict(false).threads(1));
    let work = || {
        let stream = Stream::new(&device).unwrap();
        let ones = Tensor::from_f32(&stream, &[1.0; 128], &[1, 1, 1, 128], DType::Bf16).unwrap();
        let attend = || Attend::new(AttentionLayout::Bsnd, &ones, &ones, &ones, 1, 1.0).lengths(&[1], &[1]).launch_v4();
        let (graph, attended) = Graph::capture(&stream, || (0..16).try_fold(attend()?, |_, _| attend())).unwrap();
        (0..20).for_each(|_| graph.replay(&[1]).unwrap());
        assert_eq!(attended.output.to_f32().unwrap(), [1.0; 128]);
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn a_dry_runs_addresses_are_never_read() {
    let device = common::cpu_device(common::strict_options().dry_run(true));
    let stream = Stream::new(&device).unwrap();
    let x = pair(&stream).as_strided(&[2, 2], &[0, 1], 0).unwrap();
    assert_eq!(ops::neg(&x).unwrap().to_f32().unwrap(), [0.0; 4]);
}
