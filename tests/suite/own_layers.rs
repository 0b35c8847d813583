//! What a layer of one's own is made of: the everyday operators, calls by name, raw handles and whole decoder layers.

use std::collections::BTreeMap;
use std::path::Path;
use std::ptr;

use ascend_llm::acl::{DType, Error, Stream, Tensor, ops};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::layers::{Backdrop, Batch, LayerCache, Loader};
use ascend_llm::model::{DecoderLayer, Model};
use ascend_llm::validate::Golden;

use crate::checkpoint_fixture::assert_refused;
use crate::common::{self, TINY};
use crate::deepseek::without_expert_ties;
use crate::granite;

/// The expected values are PyTorch's.
#[test]
#[expect(clippy::approx_constant, reason = "they are results")]
fn the_everyday_operators_compute_what_pytorch_does() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let tensor = |values: &[f32], shape: &[usize]| Tensor::from_slice(&stream, values, shape).unwrap();
    let (x, row) = (tensor(&[-2.0, 0.5, 3.0, 1.0, -1.0, 0.0], &[2, 3]), tensor(&[1.0, 2.0, 4.0], &[3]));
    let condition = Tensor::from_bytes(&stream, &[0, 1], &[2, 1], DType::Bool).unwrap();
    let parts = ops::split(&x, &[1, 2], 1).unwrap();
    let batch = x.reshape(&[2, 1, 3]).unwrap();
    let results = [
        (ops::sigmoid(&x), &[0.119203, 0.622459, 0.952574, 0.731059, 0.268941, 0.5][..]),
        (ops::exp(&x), &[0.135335, 1.64872, 20.0855, 2.71828, 0.367879, 1.0]),
        (ops::gelu(&x), &[-0.0455003, 0.345731, 2.99595, 0.841345, -0.158655, 0.0]),
        (ops::gelu_tanh(&x), &[-0.0454023, 0.345714, 2.99636, 0.841192, -0.158808, 0.0]),
        (ops::sub(&x, &row), &[-3.0, -1.5, -1.0, 0.0, -3.0, -4.0]),
        (ops::where_cond(&condition, &x, &row), &[1.0, 2.0, 4.0, 1.0, -1.0, 0.0]),
        (ops::concat(&[&parts[1], &parts[0]], 1), &[0.5, 3.0, -2.0, -1.0, 0.0, 1.0]),
        (ops::batch_matmul(&batch, &batch.transpose(1, 2).unwrap()), &[13.25, 2.0]),
        (ops::layer_norm(&x, None, None, 0.5), &[-1.15728, 0.0, 1.15728, 0.92582, -0.92582, 0.0]),
        (
            ops::layer_norm(&x, Some(&row), Some(&ops::neg(&row).unwrap()), 0.5),
            &[-2.15728, -2.0, 0.6291, -0.0741799, -3.85164, -4.0],
        ),
        (ops::cumsum(&x), &[-2.0, -1.5, 1.5, 1.0, 0.0, 0.0]),
        (ops::cumsum(&x.transpose(0, 1).unwrap()), &[-2.0, -1.0, 0.5, -0.5, 3.0, 3.0]),
    ];
    for (index, (result, expected)) in results.into_iter().enumerate() {
        let got = result.unwrap().to_f32().unwrap();
        assert!(got.len() == expected.len() && common::relative_l2(&got, expected) < 1e-5, "{index}: {got:?}");
    }

    assert_refused(ops::concat(&[&x; 0], 0), &["no tensors"]);
    assert_refused(ops::concat(&[&x], 2), &["has no axis 2"]);
    assert!(matches!(ops::concat(&[&x, &row], 0), Err(Error::Operator { .. })));
    assert!(matches!(ops::split(&x, &[1, 1], 1), Err(Error::Operator { .. })));
    assert!(matches!(ops::batch_matmul(&x, &x.transpose(0, 1).unwrap()), Err(Error::Operator { .. })));
}

#[test]
fn a_declared_operator_that_is_called_by_name_has_its_arguments_checked() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let (x, out) =
        (Tensor::from_slice(&stream, &[1.0f32, 2.0], &[2]).unwrap(), Tensor::empty(&stream, &[2], DType::F32));
    let (out, add) = (out.unwrap(), ops::call("aclnnAdd").input(&x).input(&x));
    // SAFETY: a declared operator's arguments are checked, and the others are not called.
    unsafe {
        add.clone().scalar(0.5, DType::F32).output(&out).launch().unwrap();
        assert_eq!(out.to_f32().unwrap(), [1.5, 3.0]);
        assert_refused(add.clone().output(&out).launch(), &["takes 4 arguments (self, other, alpha, out)"]);
        assert_refused(add.double(0.5).output(&out).launch(), &["aclnnAdd", "wrong kind"]);
        assert_refused(ops::call("aclnnAdd").int(1).launch(), &["no tensor"]);
        let missing = ops::call("aclnnNoSuchThing").input(&x).launch().unwrap_err();
        assert!(matches!(missing, Error::NoSuchOperator { .. }) && missing.to_string().contains("aclnnNoSuchThing"));
    }
}

#[test]
fn raw_handles_let_other_code_share_the_stream_and_the_memory() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let source = Tensor::from_slice(&stream, &Vec::from_iter(-13..7), &[20]).unwrap();
    let (api, mut address) = (device.bind_to_thread().unwrap(), ptr::null_mut());
    // SAFETY: the memory has four elements, and is freed once its tensors are gone and the stream has been waited for.
    unsafe {
        assert_eq!(api.aclrtMalloc.unwrap()(&mut address, 16, acl_sys::ACL_MEM_MALLOC_HUGE_FIRST), 0);
        let (last_four, kind) = (source.narrow(0, 16, 4).unwrap().device_ptr(), acl_sys::ACL_MEMCPY_DEVICE_TO_DEVICE);
        assert_eq!(api.aclrtMemcpyAsync.unwrap()(address, 16, last_four, 16, kind, stream.as_raw()), 0);

        let over = |address| Tensor::from_device_ptr(&stream, address, &[2, 2], DType::I32);
        let (theirs, alias) = (over(address).unwrap(), over(address).unwrap());
        ops::add_scalar_in_place(&theirs, 10.0).unwrap();
        assert_refused(ops::copy_into(&theirs, &alias), &["overlaps"]);
        drop(theirs);
        stream.release_cached_memory().unwrap();
        assert_eq!(alias.to_vec::<i32>().unwrap(), [13, 14, 15, 16]);
        assert_refused(over(address.wrapping_byte_add(4)), &["not aligned"]);
        assert_refused(over(ptr::null_mut()), &["null"]);
        drop(alias);
        assert_eq!(api.aclrtFree.unwrap()(address), 0);
    }
}

#[test]
fn a_step_gives_its_positions() {
    let (device, checkpoint) = (common::device(), Checkpoint::open(TINY).unwrap());
    let stream = Stream::new(&device).unwrap();
    let backdrop = Backdrop::new(&Loader::new(&stream, &checkpoint).unwrap()).unwrap();
    let mut batch = Batch::new();
    batch.push(&[11, 22], 127, &[0, 1], 1);
    batch.push(&[33, 44, 55], 0, &[2], 1);
    assert_eq!(backdrop.step(&batch).unwrap().positions().to_vec::<i32>().unwrap(), [127, 128, 0, 1, 2]);
}

/// With no observer, so that no tap can stand in for what the layers return.
fn check_layers_run_alone(model: &Path) {
    let (device, checkpoint) = (common::device(), Checkpoint::open(model).unwrap());
    let stream = Stream::new(&device).unwrap();
    let (loader, config) = (Loader::new(&stream, &checkpoint).unwrap(), checkpoint.config());
    let backdrop = Backdrop::new(&loader).unwrap();
    let mut batch = Batch::new();
    batch.push(&[11, 22, 33], 0, &[0], 3);

    let mut taps = BTreeMap::new();
    let mut keep = |name: &str, tensor: Tensor| {
        taps.insert(name.to_owned(), tensor.to_f32()?);
        Ok(tensor)
    };
    let whole = Model::load(&stream, &checkpoint, &mut |_, _| {}).unwrap();
    whole.forward_observed(&batch, &mut whole.new_cache(1).unwrap(), &mut keep).unwrap();

    let input = Tensor::from_f32(&stream, &taps["model.layers.0"], &[3, config.hidden_size], loader.dtype()).unwrap();
    let (layer, mut cache) = (DecoderLayer::load(&loader, 1).unwrap(), LayerCache::new(&backdrop, 1).unwrap());
    let output = layer.forward(&backdrop.step(&batch).unwrap(), &input, &mut cache).unwrap().to_f32().unwrap();
    // A model that scales its residual rounds the input and the output once more.
    assert!(common::relative_l2(&output, &taps["model.layers.1"]) < 0.02);
    assert_refused(DecoderLayer::load(&loader, 99), &["no layer 99"]);
}

#[test]
fn a_decoder_layer_alone_computes_what_it_does_in_the_model() {
    check_layers_run_alone(without_expert_ties(Path::new(TINY)).path());
    let [granite, _] = granite::twins(granite::RELEASED);
    check_layers_run_alone(without_expert_ties(granite.path()).path());
}

#[test]
fn a_decoder_layer_alone_agrees_with_transformers() {
    let device = common::device();
    let dump = common::repository_path("test-data/golden/tiny-qwen3-moe.safetensors");
    let golden = Golden::open_on(&device, TINY, dump).unwrap();
    let (layer, mut cache) = (DecoderLayer::load(&golden.loader().unwrap(), 1).unwrap(), golden.cache().unwrap());
    let report = golden.check("model.layers.1", |step, x| layer.forward(step, x, &mut cache)).unwrap();
    assert!(report.passed(), "{report}");
}
