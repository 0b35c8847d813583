//! Layers made from raw packed rows, against f64 products with the weights that the rows stand for.

use ascend_llm::acl::{DType, Stream, Tensor, ops};
use ascend_llm::checkpoint::IntType::{self, Int2, Int4, Int8};
use ascend_llm::layers::{ExpertLinear, Linear, PackedRows};
use half::{bf16, f16};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::checkpoint_fixture::assert_refused;
use crate::common;

fn round(value: f32, dtype: DType) -> f32 {
    if dtype == DType::F16 { f16::from_f32(value).to_f32() } else { bf16::from_f32(value).to_f32() }
}

struct Matrix {
    int: IntType,
    shape: [usize; 2],
    bytes: Vec<u8>,
    scales: Vec<f32>,
}

impl Matrix {
    fn random(rng: &mut ChaCha8Rng, int: IntType, shape: [usize; 2]) -> Self {
        let mut bytes = vec![0; shape[0] * (shape[1] * int.bits()).div_ceil(8)];
        rng.fill_bytes(&mut bytes);
        let scales = (0..shape[0]).map(|_| rng.random_range(0.1..0.2) / (1 << int.bits()) as f32).collect();
        Self { int, shape, bytes, scales }
    }

    fn rows(&self) -> PackedRows<'_> {
        PackedRows::new(self.int, self.shape, &self.bytes, &self.scales).unwrap()
    }

    /// One row's weights, rounded as the card does: first the scale, then the product.
    fn weights(&self, row: usize, dtype: DType) -> Vec<f32> {
        let (bits, scale) = (self.int.bits(), round(self.scales[row], dtype));
        let bytes = &self.bytes[row * (self.bytes.len() / self.shape[0])..];
        let value = |column: usize| match (self.int, bytes[column * bits / 8] >> (column * bits % 8)) {
            (Int2, field) => f32::from(field & 3) - 2.0,
            (Int4, field) => f32::from(field & 15) - 8.0,
            (_, byte) => f32::from(byte as i8),
        };
        (0..self.shape[1]).map(|column| round(value(column) * scale, dtype)).collect()
    }

    /// Asserts that these `outputs` of `y` are `x @ weightᵀ` to within the rounding of `dtype`.
    fn check(&self, x: &[f32], y: &[f32], outputs: impl Iterator<Item = usize>, dtype: DType) {
        let [width, inputs] = self.shape;
        assert_eq!(y.len(), x.len() / inputs * width);
        let half_step = if dtype == DType::F16 { 2f64.powi(-11) } else { 2f64.powi(-8) };
        for output in outputs {
            let weights = self.weights(output, dtype);
            for (x, y) in x.chunks(inputs).zip(y.chunks(width)) {
                let (mut exact, mut magnitude) = (0.0, 0.0);
                for (&x, &weight) in x.iter().zip(&weights) {
                    let term = f64::from(x) * f64::from(weight);
                    (exact, magnitude) = (exact + term, magnitude + term.abs());
                }
                // The sum is kept in f32, and f16 has steps of 2^-24 near zero.
                let bound = half_step * exact.abs() + f64::from(f32::EPSILON) * magnitude + 2f64.powi(-25);
                let (found, rows) = (f64::from(y[output]), self.rows());
                assert!((found - exact).abs() <= bound, "{rows:?}, {dtype}, output {output}: {found} for {exact}");
            }
        }
    }
}

fn activations(rng: &mut ChaCha8Rng, len: usize, dtype: DType) -> Vec<f32> {
    (0..len).map(|_| round(rng.random_range(-1.0..1.0), dtype)).collect()
}

/// Compares every `step`th output and the last three.
fn check_linear(int: IntType, shape: [usize; 2], dtype: DType, row_counts: &[usize], step: usize) {
    let (device, rng) = (common::device(), &mut ChaCha8Rng::seed_from_u64(7));
    let (stream, matrix) = (Stream::new(&device).unwrap(), Matrix::random(rng, int, shape));
    let layer = Linear::from_packed(&stream, matrix.rows(), dtype).unwrap();
    for &rows in row_counts {
        let x = activations(rng, rows * shape[1], dtype);
        let y = layer.forward(&Tensor::from_f32(&stream, &x, &[rows, shape[1]], dtype).unwrap()).unwrap();
        let outputs = (0..shape[0]).filter(|output| output % step == 0 || output + 3 >= shape[0]);
        matrix.check(&x, &y.to_f32().unwrap(), outputs, dtype);
    }
}

#[test]
fn large_layers_agree_with_f64() {
    for int in [Int8, Int4, Int2] {
        check_linear(int, [2048, 6144], DType::Bf16, &[1, 4, 7, 64], 67);
        check_linear(int, [2050, 6146], DType::Bf16, &[1, 4, 7, 64], 67);
    }
}

#[test]
fn rows_that_end_inside_a_byte_are_padded() {
    for int in [Int8, Int4, Int2] {
        for (shape, dtype) in [([1, 1], DType::Bf16), ([5, 7], DType::F16), ([131, 133], DType::Bf16)] {
            check_linear(int, shape, dtype, &[1, 7], 1);
        }
    }
}

#[test]
fn more_outputs_than_the_operator_takes_are_split() {
    check_linear(Int4, [65_537, 6], DType::Bf16, &[1, 2], 1);
}

/// Runs the experts of a gated MLP, and holds each product to its reference.
fn check_experts(int: IntType, [hidden, width]: [usize; 2], counts: &[usize]) {
    let (device, rng, dtype) = (common::device(), &mut ChaCha8Rng::seed_from_u64(8), DType::Bf16);
    let (stream, rows) = (Stream::new(&device).unwrap(), counts.iter().sum::<usize>());
    let x = Tensor::from_f32(&stream, &activations(rng, rows * hidden, dtype), &[rows, hidden], dtype).unwrap();
    let groups: Vec<_> = counts.iter().map(|&count| count as i64).collect();
    let groups = Tensor::from_slice(&stream, &groups, &[counts.len()]).unwrap();
    let mut project = |x: &Tensor, shape @ [outputs, inputs]: [usize; 2]| {
        let experts: Vec<_> = counts.iter().map(|_| Matrix::random(rng, int, shape)).collect();
        let layer = ExpertLinear::from_packed(&stream, &experts.iter().map(Matrix::rows).collect::<Vec<_>>(), dtype);
        let y = layer.unwrap().forward(x, &groups).unwrap();
        let (x, found, mut row) = (x.to_f32().unwrap(), y.to_f32().unwrap(), 0);
        for (expert, count) in experts.iter().zip(counts) {
            let (x, y) = (&x[row * inputs..][..count * inputs], &found[row * outputs..][..count * outputs]);
            expert.check(x, y, (0..outputs).step_by(1 + outputs / 64), dtype);
            row += count;
        }
        y
    };
    let hidden_rows = ops::swiglu(&project(&x, [2 * width, hidden])).unwrap();
    project(&hidden_rows, [hidden, width]);
}

#[test]
fn an_int4_moe_block_agrees_with_f64_for_even_and_ragged_groups() {
    check_experts(Int4, [2048, 768], &[1; 8]);
    check_experts(Int4, [2048, 768], &[3, 1, 4, 2, 1, 5]);
}

#[test]
fn experts_of_every_width_take_odd_sizes_and_empty_groups() {
    for int in [Int8, Int4, Int2] {
        check_experts(int, [35, 21], &[2, 0, 3]);
    }
}

#[test]
fn weights_stay_packed_on_the_device() {
    let device = common::cpu_device(common::strict_options());
    let (stream, rng) = (Stream::new(&device).unwrap(), &mut ChaCha8Rng::seed_from_u64(9));
    let in_use = || device.cpu.as_ref().unwrap().counters().bytes_in_use;
    let (matrix, before) = (Matrix::random(rng, Int4, [512, 1024]), in_use());
    let _layer = Linear::from_packed(&stream, matrix.rows(), DType::Bf16).unwrap();
    assert!(in_use() - before <= matrix.bytes.len() * 101 / 100);
}

#[test]
fn rows_that_make_no_sense_are_refused() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    assert_refused(PackedRows::new(Int4, [2, 3], &[0; 3], &[1.0; 2]), &["need 2 bytes each", "got 3"]);
    assert_refused(PackedRows::new(Int4, [2, 3], &[0; 4], &[1.0]), &["as many scales"]);
    assert_refused(PackedRows::new(Int8, [1, 0], &[], &[1.0]), &["1 to 65535"]);
    assert_refused(PackedRows::new(Int2, [1, usize::MAX], &[], &[1.0]), &["1 to 65534"]);
    let rows = |inputs: usize, scale| PackedRows::new(Int8, [1, inputs], &[1; 4][..inputs], scale).unwrap();
    assert_refused(Linear::from_packed(&stream, rows(2, &[1.0]), DType::F32), &["f16 or bf16"]);
    assert_refused(Linear::from_packed(&stream, rows(2, &[f32::NAN]), DType::Bf16), &["not a finite"]);
    assert_refused(Linear::from_packed(&stream, rows(2, &[1e5]), DType::F16), &["not a finite f16"]);
    assert_refused(ExpertLinear::from_packed(&stream, &[], DType::Bf16), &["at least one"]);
    assert_refused(ExpertLinear::from_packed(&stream, &[rows(2, &[1.0]), rows(4, &[1.0])], DType::Bf16), &["expert 1"]);
    let layer = Linear::from_packed(&stream, rows(2, &[1.0]), DType::Bf16).unwrap();
    assert_refused(
        layer.forward(&Tensor::from_f32(&stream, &[1.0], &[1, 1], DType::Bf16).unwrap()),
        &["takes 2 inputs"],
    );
}
