//! `ascend-llm quantize`

use std::path::PathBuf;
use std::time::Instant;

use ascend_llm::checkpoint::{self, IntType, Quantization};

use crate::args::int_type;
use crate::output::note;
use crate::{Result, load};

#[derive(clap::Args)]
pub struct Args {
    /// A bf16, fp16 or f32 model: a folder, or a Hugging Face id such as Qwen/Qwen3-30B-A3B
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    model: PathBuf,
    /// int8 has a scale per row, and int4 one per 32 weights
    #[arg(long, value_name = "TYPE", value_parser = int_type())]
    to: IntType,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result {
    let dir = checkpoint::locate_with_progress(&args.model, load::progress_bar("downloading"))?;
    let start = Instant::now();
    let quantization = Quantization::new(dir, args.to).on_progress(load::progress_bar("quantising"));
    let bytes = quantization.write(&args.out)?;
    let (megabytes, seconds) = (bytes as f64 / 1e6, start.elapsed().as_secs_f64());
    note(format_args!("wrote {megabytes:.1} MB of weights to {} in {seconds:.1} s", args.out.display()));
    Ok(())
}
