//! Every packing against the weights that its own library gives.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::modelslim::Description;
use super::unpack::{Floats, Packed, Packing};
use super::*;
use crate::checkpoint::json::Object;
use crate::checkpoint::{Weights, read_header};

/// A file that holds one linear module and its expected weights.
pub(crate) struct Sample {
    pub name: String,
    pub shape: [usize; 2],
    scheme: Scheme,
    weights: Weights,
}

impl Sample {
    pub fn all() -> Vec<Self> {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/checkpoints/quant");
        let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let samples: Vec<_> = paths.filter(|path| path.extension().unwrap() == "safetensors").map(Self::open).collect();
        assert!(samples.len() >= 19);
        samples
    }

    fn open(path: PathBuf) -> Self {
        let (_, header) = read_header(&std::fs::read(&path).unwrap()).unwrap();
        let config: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["quantization_config"]).unwrap();
        let object = |json: &Value| Object::from_flag("sample", json).unwrap();
        let scheme = match config.get("type") {
            Some(kind) => Scheme::modelslim(Description::parse(&object(&json!({"layer.weight": kind}))).unwrap()),
            None => Scheme::parse(&object(&config)).unwrap(),
        };
        let name = path.file_stem().unwrap().to_string_lossy().into();
        let mut weights = Weights::map(path.clone(), [path], |_| None).unwrap();
        for name in header.tensors().keys() {
            weights.rename(name, &format!("layer.{name}"));
        }
        let shape = weights.get("layer.expect.weight").unwrap().shape().try_into().unwrap();
        Self { name, shape, scheme, weights }
    }

    pub fn module(&self) -> Quantized<'_> {
        Stored::find(&self.scheme, &self.weights, "layer", self.shape).unwrap().unwrap().into_module().unwrap()
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        let tensor = self.weights.get(&format!("layer.{name}")).unwrap();
        let floats = Floats { bytes: tensor.bytes(), float: tensor.float_type().unwrap() };
        (0..tensor.shape().iter().product()).map(|index| floats.get(index)).collect()
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn any_block_of_every_packing_has_the_weights_of_its_library() {
    for sample in Sample::all() {
        let ([outputs, inputs], module, expected) = (sample.shape, sample.module(), sample.floats("expect.weight"));
        // A static module stores the product of two scales, so the weight's own is known only to rounding.
        let tolerance = if sample.name.contains("static") { 1e-6 } else { 0.0 };
        for (rows, columns) in [(0..outputs, 0..inputs), (8..24, 64..192), (3..30, 37..250), (31..32, 16..19)] {
            let found = module.dequantize(rows.clone(), columns.clone()).unwrap();
            assert_eq!(found.len(), rows.len() * columns.len());
            let expected = rows.flat_map(|row| &expected[row * inputs..][columns.clone()]);
            for (found, expected) in found.iter().zip(expected) {
                let close = (found - expected).abs() <= tolerance * expected.abs();
                assert!(close, "{}, columns {columns:?}: {found} for {expected}", sample.name);
            }
        }
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn static_samples_give_the_output_of_their_library() {
    let samples: Vec<_> = Sample::all().into_iter().filter(|sample| sample.name.contains("static")).collect();
    assert_eq!(samples.len(), 2);
    for sample in samples {
        let ([outputs, inputs], Quantized::Int(module)) = (sample.shape, sample.module()) else {
            panic!("not integers")
        };
        let Activations::Static { scale, offset } = module.form.activations else { panic!("not static") };
        let block = module.read(0..outputs, 0..inputs).unwrap();
        let Calibration { scales, biases } = block.calibration.unwrap();
        let mut found = Vec::new();
        for x in sample.floats("input").chunks(inputs) {
            let quantised = || x.iter().map(|x| i32::from((x / scale + offset).round_ties_even() as i8));
            let sums =
                block.codes.rows().map(|row| quantised().zip(row).map(|(x, &w)| x * i32::from(w as i8)).sum::<i32>());
            found.extend(sums.enumerate().map(|(row, sum)| (sum + biases[row]) as f32 * scales[row]));
        }
        let expected = sample.floats("expect.output");
        let error: f32 = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        assert!((error / expected.iter().map(|y| y * y).sum::<f32>()).sqrt() < 1e-5, "{}", sample.name);
    }
}

/// The samples have too few outputs to fill a tile of the transposition.
#[test]
fn any_block_of_a_large_awq_matrix_has_its_own_nibbles() {
    // Where AutoAWQ puts each of eight neighbouring outputs in their word.
    const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
    let (outputs, inputs) = (328, 45);
    let words = Vec::from_iter((1..=inputs * outputs / 8).map(|at| (at as u32).wrapping_mul(0x9e37_79b9)));
    let packed =
        Packed { bytes: bytemuck::cast_slice(&words), stride: outputs / 2, packing: Packing::Awq, int: IntType::Int4 };
    for (rows, columns) in [(0..outputs, 0..inputs), (5..301, 19..44), (128..256, 16..32)] {
        let value = |row: usize, column: usize| {
            (words[(column * outputs + row) / 8] >> (4 * NIBBLES[row % 8]) & 0xf) as i64 - 8
        };
        let codes = packed.read(rows.clone(), columns.clone());
        assert_eq!(codes.rows().len(), rows.len());
        for (row, bytes) in rows.zip(codes.rows()) {
            let got = (0..columns.len()).map(|at| i64::from((bytes[at / 2] >> (at % 2 * 4) << 4) as i8 >> 4));
            assert!(got.eq(columns.clone().map(|column| value(row, column))), "row {row}");
        }
    }
}
