//! One full-size latent attention layer, against transformers. `scripts/fixtures/latent_layer.py` describes the files.

use std::ops::Range;
use std::path::Path;

use ascend_llm::acl::{DType, Stream, Tensor};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::layers::{BLOCK_SIZE, Backdrop, Batch, LatentAttention, LayerCache, Loader};

use crate::{common, validate};

const HIDDEN: usize = 6144;
/// The positions of each step. The last two cross into a second block: in latent space, and by gathering.
const STEPS: [Range<usize>; 6] = [0..1, 37..38, 12..16, 0..3, 126..130, 120..140];
/// Out of order, and with a block that nothing may write.
const BLOCKS: [u32; 2] = [2, 0];
const CACHE_BLOCKS: usize = 3;

/// One of transformers' results, with a row for each position.
struct Rows {
    name: &'static str,
    width: usize,
    f32: Vec<f32>,
    bf16: Vec<f32>,
}

impl Rows {
    fn read(file: &Path, name: &'static str, width: usize) -> Self {
        let [f32, bf16] = ["f32", "bf16"].map(|run| validate::values(file, &format!("{name}.{run}")));
        Self { name, width, f32, bf16 }
    }

    /// Holds each row to twice the error of transformers' bf16 run at the same position.
    fn check(&self, ours: &[f32], positions: Range<usize>, label: &str) {
        assert_eq!(ours.len(), positions.len() * self.width);
        let ratios = ours.chunks(self.width).zip(positions.clone()).map(|(ours, position)| {
            let [exact, rounded] = [&self.f32, &self.bf16].map(|run| &run[position * self.width..][..self.width]);
            common::relative_l2(ours, exact) / common::relative_l2(rounded, exact)
        });
        let worst = ratios.map(f64::abs).max_by(f64::total_cmp).unwrap();
        let summary = format!("{label}, {} at {positions:?}: {worst:.2} times transformers' bf16 error", self.name);
        println!("{summary}");
        assert!(worst <= 2.0, "{summary}");
    }
}

fn slot(position: usize) -> usize {
    BLOCKS[position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE
}

fn check_layer(format: &str) {
    let dir = common::folders_in("ASCEND_LLM_LATENT_LAYER").into_iter().find(|dir| dir.ends_with(format)).unwrap();
    let reference = dir.join("reference.safetensors");
    let input: Vec<f32> = validate::values(&reference, "input");
    let output = Rows::read(&reference, "output", HIDDEN);
    let cached = [Rows::read(&reference, "latents", 512), Rows::read(&reference, "rotary_keys", 64)];

    let (device, checkpoint) = (common::device_with_memory(2 << 30), Checkpoint::open(dir).unwrap());
    let stream = Stream::new(&device).unwrap();
    let loader = Loader::new(&stream, &checkpoint).unwrap();
    let backdrop = Backdrop::new(&loader).unwrap();
    let layer = LatentAttention::load(&loader, "model.layers.0.self_attn").unwrap();
    let run = |positions: Range<usize>, cache: &mut LayerCache| {
        let mut batch = Batch::new();
        batch.push(&vec![0; positions.len()], positions.start, &BLOCKS, positions.len());
        let rows = &input[positions.start * HIDDEN..positions.end * HIDDEN];
        let x = Tensor::from_f32(&stream, rows, &[positions.len(), HIDDEN], DType::Bf16).unwrap();
        let result = layer.forward(&backdrop.step(&batch).unwrap(), &x, cache).unwrap();
        output.check(&result.to_f32().unwrap(), positions, format);
    };

    for step in STEPS {
        let mut cache = LayerCache::new(&backdrop, CACHE_BLOCKS).unwrap();
        if step.start > 0 {
            run(0..step.start, &mut cache);
        }
        run(step.clone(), &mut cache);
        for (part, expected) in cache.parts().into_iter().zip(&cached) {
            assert_eq!(part.shape(), [CACHE_BLOCKS * BLOCK_SIZE, 1, expected.width]);
            let values = part.to_f32().unwrap();
            let rows: Vec<_> = values.chunks(expected.width).collect();
            let written: Vec<_> = (0..step.end).map(|position| rows[slot(position)]).collect();
            expected.check(&written.concat(), 0..step.end, format);
            assert_eq!(rows.iter().filter(|row| row.iter().any(|&value| value != 0.0)).count(), step.end);
        }
    }
}

#[test]
#[ignore = "needs the output of scripts/make_fixtures.py latent-layer in ASCEND_LLM_LATENT_LAYER"]
fn the_output_and_the_cache_rows_agree_with_transformers_in_bf16() {
    check_layer("bf16");
}

#[test]
#[ignore = "needs the output of scripts/make_fixtures.py latent-layer in ASCEND_LLM_LATENT_LAYER"]
fn the_output_and_the_cache_rows_agree_with_transformers_with_int4_projections() {
    check_layer("int4");
}
