//! `ascend-llm generate`

mod batch;
mod input;
mod whole_lines;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ascend_llm::{Completion, FinishReason, Message, Request, TokenLogprobs};
use clap::ArgGroup;
use clap::builder::RangedU64ValueParser;
use serde_json::{Value, json};

use self::input::Input;
use self::whole_lines::print_line;
use crate::args::{DEFAULT_MAX_BATCH, EngineArgs, PromptArgs};
use crate::output::{Transcript, print};
use crate::sampling::SamplingArgs;
use crate::{Result, load};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("json_output").multiple(true))]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Run each line of a JSONL file (- is stdin) and print a JSON line for it; other flags set the lines' defaults
    #[arg(long, value_name = "FILE", groups = ["source", "json_output"])]
    input: Option<PathBuf>,
    /// Print one object with prompt_ids, token_ids, text and finish_reason
    #[arg(long, group = "json_output")]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    settings: Settings,
}

/// What a flag sets and a line of `--input` can override.
#[derive(clap::Args)]
struct Settings {
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Go on past the model's stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Add each token's log-probability, and the N likeliest alternatives, to the JSON
    #[arg(long, value_name = "N", requires = "json_output")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=1024))]
    logprobs: Option<usize>,
}

impl Settings {
    fn apply(&self, request: Request) -> Request {
        let request = self.sampling.apply(request).ignore_eos(self.ignore_eos);
        if let Some(count) = self.logprobs { request.logprobs(count) } else { request }
    }
}

pub fn run(args: &Args) -> Result {
    args.input.as_ref().map_or_else(|| run_one(args), |path| run_lines(args, path))
}

fn run_lines(args: &Args, path: &Path) -> Result {
    load::follow_if_launched(&args.engine.model, args.engine.eager)?;
    let input = Input::open(path)?;
    // No more can run than there are, and the default cache is sized by the batch.
    let enough = input.total.map_or(DEFAULT_MAX_BATCH, |lines| lines.clamp(1, DEFAULT_MAX_BATCH as u64) as usize);
    let max_batch = args.engine.sizing.max_batch.map_or(enough, NonZeroUsize::get);
    let (as_chat, greeting) = (args.prompt.chat, Request::chat([Message::user("Hi")]));
    let engine = load::engine(&args.engine, |builder| {
        let builder = builder.max_batch(max_batch);
        if as_chat { builder.precheck(greeting.clone().max_tokens(0)) } else { builder }
    })?;
    let input = input.for_context(engine.config().max_context);
    let defaults = args.settings.apply(if as_chat { greeting } else { Request::text("") });
    batch::run(engine, input, max_batch, defaults)
}

fn run_one(args: &Args) -> Result {
    let needs_text = args.prompt.is_text() || !args.settings.sampling.stop.is_empty();
    let request = args.settings.apply(args.prompt.request());
    let engine = load::engine(&args.engine, |builder| builder.require_tokenizer(needs_text).precheck(request.clone()))?;
    let has_text = engine.tokenizer().is_some();
    let start = Instant::now();
    let generation = engine.submit(request)?;

    let (mut separator, mut logprobs) = ("", Vec::new());
    let transcript = Transcript::record(start, generation, |event| {
        logprobs.extend(event.logprobs().cloned());
        match event.token_id() {
            _ if args.json => Ok(()),
            Some(id) if !has_text => print(format_args!("{}{id}", std::mem::replace(&mut separator, ","))),
            _ => print(event.text()),
        }
    })?;
    if args.json {
        let Transcript { prompt_ids, token_ids, text, finish_reason, .. } = &transcript;
        let logprobs = args.settings.logprobs.map(|_| &logprobs[..]);
        let mut object = object(prompt_ids, token_ids, has_text.then_some(text), *finish_reason, logprobs);
        object["accepted_tokens"] = json!(transcript.accepted_tokens);
        print_line(&object)?;
    } else {
        print("\n")?;
    }
    transcript.note_speed();
    Ok(())
}

fn to_json(completion: &Completion, has_text: bool, has_logprobs: bool) -> Value {
    let Completion { prompt_ids, token_ids, text, finish_reason, logprobs, cached_tokens, .. } = completion;
    let (text, logprobs) = (has_text.then_some(&text[..]), has_logprobs.then_some(&logprobs[..]));
    let mut object = object(prompt_ids, token_ids, text, Some(*finish_reason), logprobs);
    object["cached_tokens"] = json!(cached_tokens);
    object["accepted_tokens"] = json!(completion.accepted_tokens);
    object
}

fn object(
    prompt_ids: &[u32],
    token_ids: &[u32],
    text: Option<&str>,
    finish_reason: Option<FinishReason>,
    logprobs: Option<&[TokenLogprobs]>,
) -> Value {
    let finish_reason = finish_reason.map(FinishReason::as_str);
    let mut object =
        json!({ "prompt_ids": prompt_ids, "token_ids": token_ids, "text": text, "finish_reason": finish_reason });
    if let Some(logprobs) = logprobs {
        let alternative = |&(id, logprob): &(u32, f32)| json!({ "id": id, "logprob": logprob });
        object["logprobs"] = logprobs.iter().map(|token| token.logprob).collect();
        object["top_logprobs"] =
            logprobs.iter().map(|token| Value::from_iter(token.top.iter().map(alternative))).collect();
    }
    object
}
