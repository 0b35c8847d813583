//! `generate --input`: one thread reads and submits lines, while the main one prints their results in order.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Instant;

use ascend_llm::{Engine, Generation, Request};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::input::Input;
use super::{print_line, to_json};
use crate::output::{note, rate, tokens};
use crate::{Error, Result};

/// How far reading may run ahead of printing. It bounds the memory, and is many batches so that the batch stays full
/// while one long request holds up the output.
const BATCHES_AHEAD: usize = 8;
const MAX_AHEAD: usize = 1 << 16;

/// A line that has been read and not yet printed.
struct Pending {
    number: u64,
    outcome: std::result::Result<Running, String>,
}

struct Running {
    generation: Generation,
    has_logprobs: bool,
}

pub fn run(engine: Engine, input: Input, max_batch: usize, defaults: Request) -> Result {
    let (start, bar, has_text) = (Instant::now(), progress_bar(input.total), engine.tokenizer().is_some());
    // The reader may be stuck on a silent stdin when printing fails. It must not keep the device open then.
    let engine = Arc::new(engine);
    let weak = Arc::downgrade(&engine);
    let (sender, pending) = sync_channel((max_batch * BATCHES_AHEAD).min(MAX_AHEAD));
    let reader = thread::spawn(move || submit_lines(&weak, input, &defaults, &sender));

    let (mut total, mut failed, mut first_failure, mut prompt, mut output) = (0, 0, None, 0, 0);
    for Pending { number, outcome } in pending {
        let finished = outcome.and_then(|Running { generation, has_logprobs }| {
            generation.wait().map(|completion| (completion, has_logprobs)).map_err(|error| error.to_string())
        });
        let object = match finished {
            Ok((completion, has_logprobs)) => {
                prompt += completion.prompt_ids.len();
                output += completion.token_ids.len();
                to_json(&completion, has_text, has_logprobs)
            }
            Err(problem) => {
                failed += 1;
                first_failure.get_or_insert_with(|| format!("line {number}: {problem}"));
                json!({ "error": problem, "line": number })
            }
        };
        let show = || print_line(&object);
        if io::stdout().is_terminal() { bar.suspend(show) } else { show() }?;
        total += 1;
        bar.inc(1);
    }
    drop(bar);
    reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    let speed = rate(output, start.elapsed());
    note(format_args!("requests: {total}; prompt: {}; output: {}{speed}", tokens(prompt), tokens(output)));
    first_failure.map_or(Ok(()), |first| Err(Error::FailedLines { failed, total, first }))
}

fn submit_lines(engine: &Weak<Engine>, mut input: Input, defaults: &Request, printer: &SyncSender<Pending>) -> Result {
    while let Some(line) = input.next_line()? {
        let Some(engine) = engine.upgrade() else { break };
        let outcome = line.content.and_then(move |content| {
            let request = Request::from_json(parse(&content)?, defaults).map_err(|error| error.to_string())?;
            let has_logprobs = request.wants_logprobs();
            let generation = engine.submit_blocking(request).map_err(|error| error.to_string())?;
            Ok(Running { generation, has_logprobs })
        });
        if printer.send(Pending { number: line.number, outcome }).is_err() {
            break;
        }
    }
    Ok(())
}

fn parse(line: &[u8]) -> std::result::Result<Value, String> {
    let text = str::from_utf8(line)
        .map_err(|error| format!("byte {} is not valid UTF-8; save the file as UTF-8", error.valid_up_to() + 1))?;
    serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace("line 1 column", "column");
        format!("not valid JSON ({cause}); each line must hold one whole object")
    })
}

/// Off a terminal it draws nothing.
fn progress_bar(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "generating [{wide_bar}] {pos}/{len} requests, {eta} left"),
        None => (ProgressBar::no_length(), "generating: {pos} requests in {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
