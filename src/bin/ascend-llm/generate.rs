//! `ascend-llm generate`

use std::time::Instant;

use ascend_llm::FinishReason;
use serde_json::json;

use crate::args::{ModelArgs, PromptArgs, SamplingArgs};
use crate::output::{Transcript, print};
use crate::{Result, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompt: PromptArgs,
    /// Go on past the model's stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Print one object with prompt_ids, token_ids, text and finish_reason
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(args: &Args) -> Result {
    let engine = load::engine(&args.model)?;
    let has_text = engine.tokenizer().is_some();
    let start = Instant::now();
    let generation = engine.submit(args.sampling.apply(args.prompt.request()).ignore_eos(args.ignore_eos))?;

    let mut separator = "";
    let transcript = Transcript::record(start, generation, |event| match event.token_id() {
        _ if args.json => Ok(()),
        Some(id) if !has_text => print(format_args!("{}{id}", std::mem::replace(&mut separator, ","))),
        _ => print(event.text()),
    })?;
    if args.json {
        print(json!({
            "prompt_ids": transcript.prompt_ids,
            "token_ids": transcript.token_ids,
            "text": has_text.then_some(&transcript.text),
            "finish_reason": transcript.finish_reason.map(FinishReason::as_str),
        }))?;
    }
    print("\n")?;
    transcript.note_speed();
    Ok(())
}
