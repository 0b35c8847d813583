//! Every packing on the device, whole and with its columns divided among ranks.

use acl_cpu::{Instance, Options};

use super::int_format::Matmul;
use super::piece::Piece;
use super::stack::{Stack, Storage};
use super::upload::IntUpload;
use super::{Input, Share};
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{DType, Device, Layout, Stream, Tensor};
use crate::checkpoint::quant::tests::Sample;
use crate::checkpoint::quant::{Activations, Quantized};

/// One rank's term of `x @ weightᵀ`, or `None` if the module has no integer format for that operator.
fn partial(
    stream: &Stream,
    sample: &Sample,
    x: &[f32],
    inputs: Share,
    matmul: Matmul,
    dtype: DType,
) -> Option<Vec<f32>> {
    let pieces = vec![Piece::whole(&sample.name, sample.module(), sample.shape)];
    let stack = match matmul {
        Matmul::Single => Stack::fused(pieces, inputs).remove(0),
        Matmul::Grouped => Stack::of_experts(pieces, inputs, 1),
    };
    let Storage::Int(format) = &stack.storage else { return None };
    let weight = IntUpload { stream, slots: None, dtype, layout: Layout::Nd, format, experts: stack.experts }
        .run(&stack.pieces)
        .unwrap();
    let own: Vec<_> = x.chunks(inputs.whole).flat_map(|row| &row[inputs.range()]).copied().collect();
    let x = Tensor::from_f32(stream, &own, &[own.len() / inputs.len, inputs.len], dtype).unwrap();
    let counts = Tensor::from_slice(stream, &[x.shape()[0] as i64], &[1]).unwrap();
    let y = match matmul {
        Matmul::Single => weight.matmul(&Input::Float(x)),
        Matmul::Grouped => weight.grouped_matmul(GroupedMatmulVersion::V4, &Input::Float(x), &counts),
    };
    Some(y.unwrap().to_f32().unwrap())
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_integer_packing_multiplies_like_its_weights_however_its_columns_are_cut() {
    let instance = Instance::new(Options::default().strict(true));
    let stream = Stream::new(&Device::on_cpu(&instance).unwrap()).unwrap();
    for sample in Sample::all() {
        let ([_, whole], Quantized::Int(module)) = (sample.shape, sample.module()) else { continue };
        let is_static = matches!(module.form.activations, Activations::Static { .. });
        let (x, expected) = if is_static {
            (sample.floats("input"), sample.floats("expect.output"))
        } else {
            let x: Vec<_> = (0..3 * whole).map(|at| (at * at % 61) as f32 / 32.0 - 1.0).collect();
            let weights = sample.floats("expect.weight");
            let dot = |x: &[f32], row: &[f32]| x.iter().zip(row).map(|(x, w)| x * w).sum::<f32>();
            let expected = x.chunks(whole).flat_map(|x| weights.chunks(whole).map(move |row| dot(x, row))).collect();
            (x, expected)
        };
        let has_groups = module.form.group < whole;
        for (matmul, cuts) in [
            (Matmul::Single, &[0, 256][..]),
            (Matmul::Single, &[0, 96, 192, 256]),
            (Matmul::Single, &[0, 37, 150, 256]),
            (Matmul::Grouped, &[0, 256]),
            (Matmul::Grouped, &[0, 48, 192, 256]),
        ] {
            let is_widened = module.column_groups.is_some() || has_groups && module.form.int.bits() == 8;
            if matmul == Matmul::Grouped && (is_widened || is_static) {
                continue;
            }
            for dtype in [DType::Bf16, DType::F16] {
                let mut error = expected.clone();
                for cut in cuts.windows(2) {
                    let inputs = Share { whole, start: cut[0], len: cut[1] - cut[0] };
                    let term = partial(&stream, &sample, &x, inputs, matmul, dtype).expect(&sample.name);
                    error.iter_mut().zip(term).for_each(|(error, term)| *error -= term);
                }
                let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
                // Scales, weights and results are each rounded to bf16, and int8 inputs to one part in 127.
                let error = norm(&error) / norm(&expected);
                assert!(error < 2.0 / 127.0, "{} as {matmul:?} in {dtype}, cut at {cuts:?}: {error}", sample.name);
            }
        }
    }
    assert_eq!(instance.violations(), [""; 0]);
}
