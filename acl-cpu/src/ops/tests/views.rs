//! The rules that hold for every operator.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn neg(x: &Buffer, out: &Buffer) -> Case {
    case!(Neg, self: x, out: out)
}

#[test]
fn unsound_descriptors_are_refused() {
    let (x, out) = (counting(F32, &[2, 8]), zeros(F32, &[2, 4]));
    let refused = |x: Buffer, status, words| neg(&x, &out).assert_refused(status, words);
    refused(x.with(|x| x.data += 16), INVALID, "not aligned to 32");
    refused(x.with(|x| x.data = 0), NULL, "NULL data pointer");
    refused(x.view(&[2, 4], &[8, -1], 4), INVALID, "nothing negative");
    refused(x.view(&[1; 9], &[], 0), INVALID, "9 axes");
    refused(x.view(&[i64::MAX, i64::MAX], &[0, 0], 0), INVALID, "larger than any memory");
    refused(x.view(&[2, 4], &[i64::MAX, 1], i64::MAX), INVALID, "past any memory");
    refused(x.view(&[2, 4], &[32, 4], 0), INVALID, "outside its storage shape");
    refused(x.with(|x| x.format = sys::ACL_FORMAT_FRACTAL_NZ), NOT_IMPLEMENTED, "aclFormat 29");
    refused(x.with(|x| x.dtype = sys::ACL_INT4), NOT_IMPLEMENTED, "aclDataType 29");
}

#[test]
fn a_contiguous_slice_needs_no_copy_and_no_storage_shape() {
    let (x, out) = (counting(F32, &[2, 8]), zeros(F32, &[1, 2]));
    let slice = x.view(&[1, 2], &[8, 1], 5).with(|x| x.storage_dims = x.dims.clone());
    let plan = neg(&slice, &out).run();
    out.assert_holds(&[-5, -6]);
    assert_eq!((plan.hidden_copies(), plan.workspace_size()), (0, 0));
    let accesses: Vec<_> = plan.accesses().map(|access| (access.name, access.bytes, access.writes)).collect();
    let start = x.addresses().start;
    assert_eq!(accesses, [("self", start + 20..start + 28, false), ("out", out.addresses(), true)]);
}

#[test]
fn strided_tensors_cost_a_copy_each_and_keep_their_gaps() {
    let (x, out) = (counting(F32, &[2, 3]), counting(F32, &[2, 3]));
    let plan = neg(&x.view(&[2, 2], &[3, 1], 1), &out.view(&[2, 2], &[1, 3], 0)).run();
    out.assert_holds(&[-1, -4, 2, -2, -5, 5]);
    assert_eq!(plan.hidden_copies(), 2);
    assert!(plan.workspace_size() >= 2 * 16);
}

#[test]
fn an_output_may_not_share_memory() {
    let x = counting(F32, &[2, 4]);
    neg(&x, &x).assert_refused(INVALID, "out overlaps self");
    neg(&x.view(&[4], &[], 0), &x.view(&[4], &[], 3)).assert_refused(INVALID, "out overlaps self");
    neg(&x, &zeros(F32, &[4]).view(&[2, 4], &[0, 1], 0)).assert_refused(INVALID, "coincide");
    let values = zeros(I64, &[2]);
    case!(Topk, self: counting(I64, &[4]), k: 2, valuesOut: &values, indicesOut: &values)
        .assert_refused(INVALID, "indicesOut overlaps valuesOut");

    neg(&x.view(&[2, 2], &[4, 1], 0), &x.view(&[2, 2], &[4, 1], 2)).run();
    x.assert_holds(&[0, 1, 0, -1, 4, 5, -4, -5]);
}

#[test]
fn the_workspace_is_checked_and_scribbled_on() {
    let (x, out) = (counting(F32, &[64]), zeros(F32, &[2]));
    let plan = neg(&x.view(&[2], &[2], 0), &out).plan().unwrap();
    let workspace = zeros(F32, &[32]);
    // SAFETY: the tensors are alive, and each workspace has room.
    let run = |start| unsafe { plan.run(&ThreadPool::new(1), std::ptr::with_exposed_provenance_mut(start), true) };
    assert!(run(x.addresses().start).unwrap_err().message.contains("workspace overlaps self"));
    assert!(run(workspace.addresses().start + 4).unwrap_err().message.contains("aligned"));
    run(workspace.addresses().start).unwrap();
    assert!(workspace.values()[..plan.workspace_size() / 4].iter().all(|value| value.is_nan()));
}

/// The buffer positions of a view's elements, in row-major order.
fn positions(shape: &[i64], strides: &[i64], offset: i64) -> Vec<usize> {
    let extend = |starts: Vec<i64>, (&size, &stride): (&i64, &i64)| {
        starts.into_iter().flat_map(|start| (0..size).map(move |i| start + i * stride)).collect()
    };
    shape.iter().zip(strides).fold(vec![offset], extend).into_iter().map(|position| position as usize).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_copy_within_one_buffer_is_refused_or_exact(
        axes in prop::collection::vec((0..4i64, 0..9i64, 0..9i64), 0..4),
        offsets in (0..24i64, 0..24i64),
        dtype in prop::sample::select(vec![U8, BF16, I32, F64]),
    ) {
        let (shape, from, to): (Vec<_>, Vec<_>, Vec<_>) = axes.into_iter().collect();
        let buffer = counting(dtype, &[100]);
        let copy = case!(InplaceCopy, src: buffer.view(&shape, &from, offsets.0), selfRef: buffer.view(&shape, &to, offsets.1));
        let (from, to) = (positions(&shape, &from, offsets.0), positions(&shape, &to, offsets.1));
        if copy.plan().is_ok() {
            let written: HashSet<_> = to.iter().collect();
            prop_assert!(from == to || (written.len() == to.len() && !from.iter().any(|i| written.contains(i))));
            let mut expected = buffer.values();
            to.iter().zip(&from).for_each(|(&to, &from)| expected[to] = from as f64);
            copy.try_run(true).unwrap();
            prop_assert_eq!(buffer.values(), expected);
        } else {
            prop_assert!(!to.is_empty());
        }
    }

    #[test]
    fn broadcasting_agrees_with_a_plain_loop(
        axes in prop::collection::vec((1..4i64, 0..3usize), 0..3),
        last in (prop::sample::select(vec![1i64, 5, 300, 1000]), 0..3usize),
    ) {
        let axes = [axes, vec![last]].concat();
        let shape_of = |side| axes.iter().map(|&(size, stretched)| if stretched == side { 1 } else { size as usize }).collect();
        let shapes: [Vec<usize>; 3] = [0, 1, 3].map(shape_of);
        let (x, y, out) = (counting(I32, &shapes[0]), counting(I32, &shapes[1]), zeros(I32, &shapes[2]));
        case!(Add, self: x, other: y, alpha: Scalar::Int(10000), out: &out).try_run(true).unwrap();

        let [x, y] = [&shapes[0], &shapes[1]].map(|shape| {
            let stride = |axis: usize| if shape[axis] == 1 { 0 } else { shape[axis + 1..].iter().product::<usize>() as i64 };
            positions(&out.tensor.dims, &(0..shape.len()).map(stride).collect::<Vec<_>>(), 0)
        });
        prop_assert_eq!(out.values(), x.iter().zip(y).map(|(x, y)| (x + 10000 * y) as f64).collect::<Vec<_>>());
    }
}
