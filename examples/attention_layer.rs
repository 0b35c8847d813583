//! Loads one attention layer and runs it alone, printing the size of each intermediate.
//!
//! `cargo run --example attention_layer -- [MODEL_DIR [DEVICE]]`

use ascend_llm::acl::{Device, Stream, Tensor};
use ascend_llm::checkpoint::{self, Checkpoint};
use ascend_llm::layers::{Attention, Backdrop, Batch, Embedding, LayerCache, Loader, RmsNorm};

fn main() -> ascend_llm::Result<()> {
    let mut args = std::env::args().skip(1);
    let model = args.next().unwrap_or("test-data/tiny-qwen3-moe".into());
    let device = Device::open(args.next().as_deref().unwrap_or("auto").parse()?)?;
    let checkpoint = Checkpoint::open(checkpoint::locate(model)?)?;

    let stream = Stream::new(&device)?;
    let loader = Loader::new(&stream, &checkpoint)?;
    let backdrop = Backdrop::new(&loader)?;
    let embedding = Embedding::load(&loader)?;
    let norm = RmsNorm::load(&loader, "model.layers.0.input_layernorm", checkpoint.config().hidden_size)?;
    let attention = Attention::load(&loader, "model.layers.0.self_attn")?;
    let mut cache = LayerCache::new(&backdrop, 1)?;

    // One sequence of five tokens with no past, in cache block 0.
    let mut batch = Batch::new();
    batch.push(&[11, 22, 33, 44, 55], 0, &[0], 5);
    let mut print = |name: &str, tensor: Tensor| {
        let values = tensor.to_f32()?;
        let rms = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
        println!("{name:<40} {:<20} rms {rms:.4}", tensor.to_string());
        Ok(tensor)
    };
    let step = backdrop.step(&batch)?.observed_by(&mut print);
    let x = norm.forward(&step, &embedding.forward(&step)?)?;
    attention.forward(&step, &x, &mut cache)?;
    Ok(())
}
