//! The safe layer: views, transfers, memory order and errors.

use ascend_llm::acl::{DType, Error, Event, Operator, Stream, Tensor, ops};

use crate::common;

fn counting(stream: &Stream, shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (0..shape.iter().product()).map(|value: usize| value as f32).collect();
    Tensor::from_slice(stream, &values, shape).unwrap()
}

#[test]
fn views_share_memory_and_outlive_their_source() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let whole = counting(&stream, &[2, 3]);
    let columns = whole.narrow(1, 1, 2).unwrap();
    ops::add_scalar_in_place(&columns, 10.0).unwrap();
    assert_eq!(whole.to_f32().unwrap(), [0.0, 11.0, 12.0, 3.0, 14.0, 15.0]);
    drop(whole);
    let _would_take_its_memory = counting(&stream, &[2, 3]);
    assert_eq!(columns.transpose(0, 1).unwrap().to_f32().unwrap(), [11.0, 14.0, 12.0, 15.0]);
}

#[test]
fn views_cannot_leave_their_buffer() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let x = counting(&stream, &[2, 3]);
    assert!(x.narrow(1, 2, 2).is_err() && x.narrow(2, 0, 1).is_err() && x.narrow(0, usize::MAX, 2).is_err());
    assert!(x.reshape(&[7]).is_err() && x.transpose(0, 1).unwrap().reshape(&[6]).is_err());
    assert!(x.as_strided(&[2, 3], &[3, 1], 1).is_err() && x.as_strided(&[2], &[usize::MAX], 0).is_err());
    assert!(x.as_strided(&[usize::MAX, 2], &[0, 0], 0).is_err() && x.view_as(DType::I64).is_err());
    assert!(x.write(&[0.0f32; 7]).is_err() && x.write(&[0.0f32; 5]).is_err() && x.to_vec::<i32>().is_err());
    assert!(Tensor::empty(&stream, &[usize::MAX, 2], DType::F32).is_err());
}

#[test]
fn the_small_operators_compute_their_formulas() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::from_slice(&stream, &[3.0f32, -1.0, 2.0, 0.0, 5.0, 4.0], &[2, 3]).unwrap();
    let column = Tensor::from_slice(&stream, &[2.0f32, 4.0], &[2, 1]).unwrap();
    let values = |result: Result<Tensor, Error>| result.unwrap().to_f32().unwrap();
    assert_eq!(values(ops::add(&column, &x)), [5.0, 1.0, 4.0, 4.0, 9.0, 8.0]);
    assert_eq!(values(ops::div(&x, &column)), [1.5, -0.5, 1.0, 0.0, 1.25, 1.0]);
    assert_eq!(values(ops::addcmul(&x, &x, &column, 0.5)), [6.0, -2.0, 4.0, 0.0, 15.0, 12.0]);
    assert_eq!(values(ops::reduce_sum(&x)), [4.0, 9.0]);
    assert_eq!(values(ops::arg_max(&x)), [0.0, 1.0]);
    assert_eq!(values(ops::argsort(&x, ops::Order::Ascending)), [1.0, 2.0, 0.0, 0.0, 2.0, 1.0]);
    assert_eq!(values(ops::top_k(&x, 2).map(|(_, positions)| positions)), [0.0, 2.0, 1.0, 2.0]);
    approx::assert_relative_eq!(values(ops::silu(&column))[0], 2.0 / (1.0 + (-2.0f32).exp()), epsilon = 1e-5);
    approx::assert_relative_eq!(
        values(ops::softmax(&x))[1] / values(ops::softmax(&x))[0],
        (-4.0f32).exp(),
        epsilon = 1e-5
    );
}

#[test]
fn a_large_upload_and_many_small_ones_arrive_intact() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let values: Vec<i32> = (0..5_000_001).collect();
    let large = Tensor::from_slice(&stream, &values, &[values.len()]).unwrap();
    let small: Vec<_> = (0..600).map(|value| Tensor::from_slice(&stream, &[value], &[1]).unwrap()).collect();
    assert!(large.to_vec::<i32>().unwrap() == values);
    assert!(small.iter().zip(0..).all(|(tensor, value)| tensor.to_vec::<i32>().unwrap() == [value]));
}

#[test]
fn a_download_holds_the_values_of_its_moment() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let x = counting(&stream, &[2]);
    let before = x.download().unwrap();
    drop(x.download().unwrap());
    x.write(&[7.0f32, 8.0]).unwrap();
    assert_eq!(before.wait::<f32>().unwrap(), [0.0, 1.0]);
    assert_eq!(x.to_f32().unwrap(), [7.0, 8.0]);
}

#[test]
fn a_refusal_names_the_operator_its_arguments_and_the_devices_reason() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let error = ops::matmul(&counting(&stream, &[2, 3]), &counting(&stream, &[4, 5])).unwrap_err();
    assert!(matches!(&error, Error::Operator { operator: Operator::Matmul, message, .. } if !message.is_empty()));
    let text = error.to_string();
    assert!(text.starts_with("aclnnMatmul(self: f32[2, 3], mat2: f32[4, 5]") && text.contains("161002"), "{text}");
}

#[test]
fn gating_passes_an_empty_softmax_result_as_torch_npu_does() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let gating = |k| ops::moe_gating_v2(&counting(&stream, &[1, 4]), k, ops::TopKWeights::AsScored);
    assert_eq!(gating(2).unwrap().ids.to_vec::<i32>().unwrap(), [3, 2]);
    let refusal = gating(5).unwrap_err().to_string();
    assert!(refusal.contains("softmaxResultOut: f32[0]"), "{refusal}");
}

#[test]
fn grouped_gating_gives_the_choices_of_huaweis_reference() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    for (name, gating) in [
        ("8-groups", ops::GroupedGating::new(8).groups(8, 4).scale(2.5)),
        ("1-group", ops::GroupedGating::new(8).scale(2.827)),
    ] {
        let path = common::repository_path(&format!("test-data/vectors/aclnnMoeGatingTopK.sigmoid-{name}.safetensors"));
        let bytes = std::fs::read(path).unwrap();
        let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let words = |name| file.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied();
        let upload = |name| {
            let values: Vec<_> = words(name).map(f32::from_le_bytes).collect();
            Tensor::from_slice(&stream, &values, file.tensor(name).unwrap().shape()).unwrap()
        };
        let bias = upload("biasOptional");
        let choice = gating.bias(&bias).launch(&upload("x")).unwrap();
        let ids: Vec<_> = words("expect.expertIdxOut").map(i32::from_le_bytes).collect();
        assert_eq!(choice.ids.to_vec::<i32>().unwrap(), ids);
        for (got, expected) in choice.weights.to_f32().unwrap().iter().zip(words("expect.yOut").map(f32::from_le_bytes))
        {
            assert!((got - expected).abs() <= 1e-5 * expected, "{name}: {got} is not {expected}");
        }
    }
}

#[test]
fn tensors_of_two_streams_and_overlapping_in_place_arguments_are_refused() {
    let device = common::device();
    let (first, second) = (Stream::new(&device).unwrap(), Stream::new(&device).unwrap());
    let x = counting(&first, &[4]);
    assert!(ops::mul(&x, &counting(&second, &[4])).unwrap_err().to_string().contains("different streams"));
    let error = ops::copy_into(&x.narrow(0, 0, 3).unwrap(), &x.narrow(0, 1, 3).unwrap()).unwrap_err();
    assert!(error.to_string().contains("overlaps"), "{error}");
}

#[test]
fn events_order_and_time_work() {
    let device = common::device();
    let (first, second) = (Stream::new(&device).unwrap(), Stream::new(&device).unwrap());
    let (start, end) = (Event::timed(&device).unwrap(), Event::timed(&device).unwrap());
    let x = counting(&first, &[256, 256]);
    first.record(&start).unwrap();
    ops::matmul(&x, &x).unwrap();
    first.record(&end).unwrap();
    second.wait_for(&end).unwrap();
    second.synchronize().unwrap();
    assert!(end.is_complete().unwrap());
    assert!(!end.since(&start).unwrap().is_zero());
}

#[test]
fn a_tensor_can_be_used_and_dropped_on_another_thread() {
    let device = common::device();
    let x = counting(&Stream::new(&device).unwrap(), &[3]);
    let negated = std::thread::spawn(move || ops::neg(&x).unwrap().to_f32().unwrap());
    assert_eq!(negated.join().unwrap(), [0.0, -1.0, -2.0]);
}

#[test]
fn the_pool_serves_repeated_work_and_yields_when_memory_runs_out() {
    let device = common::cpu_device(common::strict_options().memory(16 << 20));
    let allocations = || device.cpu.as_ref().unwrap().counters().device_allocations;
    let stream = Stream::new(&device).unwrap();
    let x = counting(&stream, &[1 << 19]);
    let work = || drop(ops::neg(&ops::neg(&x).unwrap()).unwrap());
    work();
    let after_first = allocations();
    (0..5).for_each(|_| work());
    assert_eq!(allocations(), after_first);

    let _needs_the_pools_memory = Tensor::resident(&stream, &[8 << 20], DType::U8).unwrap();
    let error = Tensor::resident(&stream, &[8 << 20], DType::U8).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 8 << 20), "{error}");
}

#[test]
fn a_bad_index_surfaces_at_the_next_wait() {
    let instance = acl_cpu::Instance::new(common::strict_options().strict(false));
    let stream = Stream::new(&ascend_llm::acl::Device::on_cpu(&instance).unwrap()).unwrap();
    let index = Tensor::from_slice(&stream, &[9i32], &[1]).unwrap();
    let queued = ops::index_select(&counting(&stream, &[3, 2]), 0, &index).unwrap();
    let error = queued.to_f32().unwrap_err();
    assert!(error.to_string().contains("faulted"), "{error}");
}
