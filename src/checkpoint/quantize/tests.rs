use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::rounding::{int4_group, int8_row};
use super::*;
use crate::checkpoint::quant::INT4_GROUP as GROUP;

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/test-data/tiny-qwen3-moe");

fn bell_shaped(rng: &mut ChaCha8Rng) -> [f32; GROUP] {
    std::array::from_fn(|_| (0..6).map(|_| rng.random_range(-0.01..0.01f32)).sum())
}

fn through_int4(weights: &[f32; GROUP], importance: &[f32; GROUP], float: FloatType) -> [f32; GROUP] {
    let mut codes = [0; GROUP / 2];
    let scale = int4_group(weights, importance, float, &mut codes);
    let mut stored = [0.0];
    decode(&encode_scale(scale, float), float, &mut stored);
    assert_eq!(stored, [scale], "the scale is exact in {float:?}");
    let found = std::array::from_fn(|at| f32::from((codes[at / 2] << (4 - at % 2 * 4)) as i8 >> 4) * scale);
    assert_eq!(found.map(|weight| bf16::from_f32(weight).to_f32()), found, "no weight needs rounding");
    found
}

/// llama.cpp's Q4_0: the largest weight goes to -8.
fn through_q4_0(weights: &[f32; GROUP]) -> [f32; GROUP] {
    let scale = weights.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
    weights.map(|weight| (weight / scale).round().min(7.0) * f16::from_f32(scale).to_f32())
}

#[test]
fn int4_has_less_error_than_q4_0_and_least_where_it_matters() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let uneven = std::array::from_fn(|at| if at % 8 == 0 { 1.0 } else { 0.01 });
    for float in [FloatType::Bf16, FloatType::F16] {
        let mut errors = [0.0f32; 4];
        for _ in 0..500 {
            let weights = bell_shaped(&mut rng);
            let error = |found: [f32; GROUP], importance: [f32; GROUP]| -> f32 {
                (0..GROUP).map(|at| importance[at] * (found[at] - weights[at]).powi(2)).sum()
            };
            let even = through_int4(&weights, &[1.0; GROUP], float);
            errors[0] += error(even, [1.0; GROUP]);
            errors[1] += error(through_q4_0(&weights), [1.0; GROUP]);
            errors[2] += error(through_int4(&weights, &uneven, float), uneven);
            errors[3] += error(even, uneven);
        }
        assert!(errors[0] < 0.95 * errors[1] && errors[2] < 0.8 * errors[3], "{errors:?}");
    }
}

#[test]
fn int8_is_within_half_a_step_of_the_rounded_scale() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..200 {
        let (weights, mut codes) = (bell_shaped(&mut rng), [0; GROUP]);
        let scale = int8_row(&weights, FloatType::Bf16, &mut codes);
        assert_eq!(bf16::from_f32(scale).to_f32(), scale);
        assert_eq!(codes.iter().map(|&code| (code as i8).abs()).max(), Some(127));
        assert!(
            weights.iter().zip(codes).all(|(weight, code)| (weight / scale - f32::from(code as i8)).abs() < 0.5001)
        );
    }
}

#[test]
fn zeros_and_weights_too_small_for_a_scale_become_zeros() {
    for (weight, float) in [(0.0, FloatType::Bf16), (1e-42, FloatType::Bf16), (1e-9, FloatType::F16)] {
        assert_eq!(through_int4(&[weight; GROUP], &[1.0; GROUP], float), [0.0; GROUP]);
        let mut codes = [1; 4];
        assert_eq!((int8_row(&[weight; 4], float, &mut codes), codes), (1.0, [0; 4]));
    }
}

#[test]
fn a_share_has_the_values_that_it_has_in_the_whole() {
    let checkpoint = Checkpoint::open(TINY).unwrap();
    for int in [IntType::Int8, IntType::Int4] {
        let o_proj = checkpoint.config().spec().module("model.layers.1.self_attn.o_proj", [128, 512]);
        let module = Quantized::Int(Quantizer::new(&checkpoint, int).module(&o_proj).unwrap().unwrap());
        let whole = module.dequantize(0..128, 0..512).unwrap();
        let expected: Vec<_> = whole.chunks(512).skip(5).take(9).flat_map(|row| row[49..130].to_vec()).collect();
        assert_eq!(module.dequantize(5..14, 49..130).unwrap(), expected);
    }
}

#[test]
fn each_file_says_which_version_wrote_it() {
    let out = tempfile::tempdir().unwrap();
    Quantization::new(TINY, IntType::Int8).write(out.path()).unwrap();
    let (_, header) = crate::checkpoint::read_header(&std::fs::read(out.path().join(files::WEIGHTS)).unwrap()).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()[shard::VERSION_KEY], "1");
}
