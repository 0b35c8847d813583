//! `ascend-llm chat`

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use ascend_llm::layers::BLOCK_SIZE;
use ascend_llm::{Engine, Generation, Message, Request};

use crate::args::EngineArgs;
use crate::lines::{max_line_bytes, read_line};
use crate::output::{Transcript, note, print};
use crate::sampling::SamplingArgs;
use crate::{Error, Result, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(args: &Args) -> Result {
    // A bad template or flag shows now, rather than after the load and the user's first turn.
    let greeting = args.sampling.apply(Request::chat([Message::user("Hi")]));
    let engine = load::engine(&args.engine, |builder| builder.require_tokenizer(true).precheck(greeting))?;
    let max_bytes = max_line_bytes(engine.config().max_context);

    let mut history = Vec::new();
    while let Some(turn) = read_turn(max_bytes)? {
        let turn = match turn {
            Ok(turn) => turn,
            Err(problem) => {
                note(format_args!("this turn is left out: it is {problem}"));
                continue;
            }
        };
        if turn.trim().is_empty() {
            continue;
        }
        history.push(Message::user(turn));
        let start = Instant::now();
        match submit(&engine, &args.sampling, &mut history) {
            Ok(generation) => {
                let transcript = Transcript::record(start, generation, |event| print(event.text()))?;
                print("\n")?;
                transcript.note_speed();
                history.push(Message::assistant(transcript.text));
            }
            Err(error) if is_too_long(&error) => {
                note(format_args!("this turn is left out: {error}"));
                history.pop();
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// The next line or why it was not kept, or `None` at the end of the input.
fn read_turn(max_bytes: usize) -> Result<Option<std::result::Result<String, String>>> {
    let prompt = |text: &str| {
        if io::stdin().is_terminal() {
            let _ = io::stderr().write_all(text.as_bytes());
        }
    };
    prompt("> ");
    let Some(line) = read_line(&mut io::stdin().lock(), max_bytes).map_err(Error::Stdin)? else {
        prompt("\n");
        return Ok(None);
    };
    // Some terminals leave half a character behind a backspace, which should not end the conversation.
    Ok(Some(line.map(|bytes| String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).into())))
}

/// Submits the conversation, and forgets as many of its oldest exchanges as it takes to leave room for an answer. If
/// not even the newest turn fits, nothing is forgotten.
fn submit(engine: &Engine, sampling: &SamplingArgs, history: &mut Vec<Message>) -> ascend_llm::Result<Generation> {
    let context = engine.config().max_context.min(engine.kv_blocks() * BLOCK_SIZE);
    let room = sampling.max_tokens.filter(|&tokens| tokens < context).unwrap_or(context / 2);
    let request = |start: usize| Request::chat(history[start..].to_vec());
    let mut start = 0;
    while start + 1 < history.len() {
        // A request for no tokens gives the prompt's length, and runs nothing.
        match engine.submit(request(start).max_tokens(0)) {
            Ok(measured) if measured.prompt_ids().len() + room <= context => break,
            Err(error) if !is_too_long(&error) => return Err(error),
            _ => start += 2,
        }
    }
    let generation = engine.submit(sampling.apply(request(start)))?;
    if start > 0 {
        note(format_args!("the conversation has outgrown the context; forgetting its oldest {start} messages"));
        history.drain(..start);
    }
    Ok(generation)
}

fn is_too_long(error: &ascend_llm::Error) -> bool {
    matches!(error, ascend_llm::Error::PromptTooLong { .. } | ascend_llm::Error::CacheTooSmall { .. })
}
