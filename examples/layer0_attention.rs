//! Runs layer 0's attention (embedding, norm, attention, residual) against raw goldens.
//!
//! `cargo run --example layer0_attention -- [MODEL [GOLDEN_DIR [DEVICE [bf16|fp16|f32]]]]`
//!
//! `GOLDEN_DIR` holds `token_ids.bin` and `final_out.bin`, as `scripts/dump_golden.py --raw-attention` writes them.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use ascend_llm::acl::{DType, Device, Stream, ops};
use ascend_llm::checkpoint::{self, Checkpoint};
use ascend_llm::layers::{Attention, BLOCK_SIZE, Backdrop, Batch, Embedding, LayerCache, Loader, RmsNorm};
use ascend_llm::validate::{Difference, raw};

/// Raw goldens record no noise floor. This is about twelve times the error of rounding once to bf16.
const MAX_RELATIVE_L2: f64 = 0.02;

fn main() -> ExitCode {
    compare().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn compare() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let mut arg = |default: &str| args.next().unwrap_or(default.into());
    let checkpoint = Checkpoint::open(checkpoint::locate(arg("test-data/tiny-qwen3-moe"))?)?;
    let goldens = PathBuf::from(arg("test-data/golden"));
    let device = Device::open(arg("auto").parse()?)?;
    let stored_as = match arg("bf16").as_str() {
        "bf16" => DType::Bf16,
        "fp16" => DType::F16,
        "f32" => DType::F32,
        other => return Err(format!("final_out.bin is bf16, fp16 or f32, not {other}").into()),
    };
    let hidden = checkpoint.config().hidden_size;
    let ids = raw::read_token_ids(goldens.join("token_ids.bin"))?;
    let expected = raw::read_tensor(goldens.join("final_out.bin"), &[ids.len(), hidden], stored_as)?;

    let stream = Stream::new(&device)?;
    let loader = Loader::new(&stream, &checkpoint)?;
    let backdrop = Backdrop::new(&loader)?;
    let embedding = Embedding::load(&loader)?;
    let norm = RmsNorm::load(&loader, "model.layers.0.input_layernorm", hidden)?;
    let attention = Attention::load(&loader, "model.layers.0.self_attn")?;
    let blocks: Vec<_> = (0..ids.len().div_ceil(BLOCK_SIZE) as u32).collect();
    let mut cache = LayerCache::new(&backdrop, blocks.len())?;

    let mut batch = Batch::new();
    batch.push(&ids, 0, &blocks, ids.len());
    let step = backdrop.step(&batch)?;
    let x = embedding.forward(&step)?;
    let output = ops::add(&x, &attention.forward(&step, &norm.forward(&step, &x)?, &mut cache)?)?;

    let difference = Difference::between(&output.to_f32()?, &expected);
    let (error, cosine, largest) = (difference.relative_l2(), difference.cosine(), difference.max_abs());
    println!(
        "{} tokens on {device}: relative L2 {error:.2e}, cosine {cosine:.6}, largest error {largest:.2e}",
        ids.len()
    );
    if error <= MAX_RELATIVE_L2 {
        Ok(())
    } else {
        Err(format!("the relative L2 must be at most {MAX_RELATIVE_L2}").into())
    }
}
