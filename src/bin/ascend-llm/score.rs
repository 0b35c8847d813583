//! `ascend-llm score`

use std::time::Instant;

use ascend_llm::{Engine, Score};
use serde_json::json;

use crate::args::{EngineArgs, PromptArgs};
use crate::output::{note, print, rate, tokens};
use crate::{Result, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    prompt: PromptArgs,
    /// Print one object with prompt_ids, logprobs (of each token after the first) and perplexity
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let request = args.prompt.request().max_tokens(0);
    let engine = load::engine(&args.engine, |builder| {
        builder.require_tokenizer(args.prompt.is_text()).precheck(request.clone())
    })?;
    let start = Instant::now();
    let score = engine.score(request)?;
    let speed = rate(score.logprobs.len(), start.elapsed());

    if args.json {
        let object =
            json!({ "prompt_ids": score.prompt_ids, "logprobs": score.logprobs, "perplexity": score.perplexity() });
        print(format_args!("{object}\n"))?;
    } else {
        print(table(&engine, &score))?;
    }
    note(format_args!("scored {}{speed}", tokens(score.logprobs.len())));
    Ok(())
}

fn table(engine: &Engine, score: &Score) -> String {
    let Some(perplexity) = score.perplexity() else { return "perplexity: none, for a single token\n".into() };
    let tokenizer = engine.tokenizer();
    let mut table = format!("{:>8} {:>10}{}\n", "id", "logprob", if tokenizer.is_some() { "  text" } else { "" });
    for (&id, logprob) in score.prompt_ids[1..].iter().zip(&score.logprobs) {
        let text = tokenizer.map(|tokenizer| String::from_utf8_lossy(tokenizer.token_bytes(id)));
        let text = text.map_or(String::new(), |text| format!("  {text:?}"));
        table += &format!("{id:>8} {logprob:>10.4}{text}\n");
    }
    table + &format!("perplexity: {perplexity:.4}\n")
}
