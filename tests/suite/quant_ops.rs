//! Int4 tensors and the wrappers of the quantised operators, on values small enough to work out by hand.

use acl_cpu::Profile;
use ascend_llm::acl::ops::{self, GroupedMatmulVersion, QuantisedWeight};
use ascend_llm::acl::{Case, DType, Operator, Stream, Tensor};
use ascend_llm::doctor::{Doctor, Outcome};

use crate::common;

#[test]
fn int4_counts_nibbles_and_no_view_splits_a_byte() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let tensor = Tensor::from_bytes(&stream, &[0x10, 0x32, 0x74, 0xf8], &[2, 4], DType::I4).unwrap();
    assert_eq!(tensor.to_f32().unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0, 7.0, -8.0, -1.0]);
    assert_eq!(tensor.narrow(0, 1, 1).unwrap().narrow(1, 2, 2).unwrap().to_f32().unwrap(), [-8.0, -1.0]);
    let transposed = tensor.transpose(0, 1).unwrap();
    assert_eq!(transposed.narrow(1, 1, 1).unwrap().to_f32().unwrap(), [4.0, 7.0, -8.0, -1.0]);

    let split = [tensor.narrow(1, 1, 2), transposed.narrow(0, 0, 3), tensor.as_strided(&[2, 2], &[3, 1], 0)];
    for view in split {
        assert!(view.unwrap_err().to_string().contains("split a byte"));
    }
    assert!(Tensor::empty(&stream, &[2, 3], DType::I4).unwrap_err().to_string().contains("must be even"));
    assert!(tensor.view_as(DType::U8).is_err() && tensor.as_strided(&[10], &[1], 0).is_err());
}

#[test]
fn dense_layers_and_experts_take_their_scales_in_one_layout() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let bf16 = |values: &[f32], shape: &[usize]| Tensor::from_f32(&stream, values, shape, DType::Bf16).unwrap();
    let values = Tensor::from_f32(&stream, &[[1.0; 64], [-2.0; 64]].concat(), &[1, 2, 64], DType::I4).unwrap();
    let (x, scales) = (bf16(&[[1.0; 32], [0.5; 32]].concat(), &[1, 64]), bf16(&[1.0, 2.0, 3.0, 4.0], &[1, 2, 2]));
    let expected = [64.0, -320.0];

    let (matrix, its_scales) = (values.reshape(&[2, 64]).unwrap(), scales.reshape(&[2, 2]).unwrap());
    let dense = QuantisedWeight::per_group(&matrix, &its_scales, None, 32).unwrap();
    assert_eq!(ops::weight_quant_matmul(&x, &dense).unwrap().to_f32().unwrap(), expected);
    let single_group = QuantisedWeight::per_group(&matrix, &bf16(&[1.0, 2.0], &[2, 1]), None, 128).unwrap();
    assert_eq!(ops::weight_quant_matmul(&x, &single_group).unwrap().to_f32().unwrap(), [48.0, -192.0]);

    let experts = QuantisedWeight::per_group(&values, &scales, None, 32).unwrap();
    let counts = Tensor::from_slice(&stream, &[1i64], &[1]).unwrap();
    let product = ops::grouped_weight_quant_matmul(&x, &experts, &counts, GroupedMatmulVersion::offered_by(&device));
    assert_eq!(product.unwrap().to_f32().unwrap(), expected);

    for (group_size, words) in [(48, "whole groups"), (16, "must be [1, 2, 4]"), (0, "is 0")] {
        let error = QuantisedWeight::per_group(&values, &scales, None, group_size).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn int8_rows_meet_int8_weights() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let bf16 = |values: &[f32], shape: &[usize]| Tensor::from_f32(&stream, values, shape, DType::Bf16).unwrap();
    let (x, scales) = (bf16(&[254.0, -126.0], &[1, 2]), bf16(&[1.0, 0.5], &[2]));
    let weight = Tensor::from_slice(&stream, &[1i8, 1, 2, 4], &[2, 2]).unwrap();

    let rows = ops::dynamic_quant(&x).unwrap();
    assert_eq!(ops::quant_matmul(&rows, &weight, &scales, None, DType::Bf16).unwrap().to_f32().unwrap(), [128.0, 2.0]);
    let (experts, their_scales) = (weight.reshape(&[1, 2, 2]).unwrap(), scales.reshape(&[1, 2]).unwrap());
    let counts = Tensor::from_slice(&stream, &[1i64], &[1]).unwrap();
    let version =
        if device.offers(Operator::GroupedMatmulV5) { GroupedMatmulVersion::V5 } else { GroupedMatmulVersion::V4 };
    let product = ops::grouped_quant_matmul(&rows, &experts, &their_scales, &counts, DType::Bf16, version);
    assert_eq!(product.unwrap().to_f32().unwrap(), [128.0, 2.0]);

    let rows = ops::static_quant(&x, &bf16(&[0.5], &[1]), Some(&bf16(&[-1.0], &[1]))).unwrap();
    let bias = Tensor::from_slice(&stream, &[2i32, 6], &[2]).unwrap();
    let product = ops::quant_matmul(&rows, &weight, &scales, Some(&bias), DType::Bf16).unwrap();
    assert_eq!(product.to_f32().unwrap(), [64.0, 1.0]);
}

#[test]
fn a_case_with_int4_survives_saving() {
    let device = common::device();
    let (stream, file) = (Stream::new(&device).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let path = "test-data/vectors/aclnnWeightQuantBatchMatmulV2.quant-w4-per-group-transposed.safetensors";
    Case::read(common::repository_path(path)).unwrap().save(&file).unwrap();
    Case::read(&file).unwrap().check(&stream).unwrap();
}

#[test]
fn doctor_tests_zero_points_and_quantised_operators_under_each_profile() {
    for &profile in Profile::ALL {
        let report = Doctor::new().run_on(&common::cpu_device(common::strict_options().profile(profile)));
        let passed =
            |words| report.checks.iter().filter(move |c| c.name.contains(words) && c.outcome == Outcome::Passed);
        assert!(passed("zero points").count() == 1 && passed(".quant-").count() >= 9, "{report}");
    }
}
