//! Writing to stdout and stderr without the panics of `println!` when either is closed.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use ascend_llm::{Event, FinishReason, Generation};
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::SubscriberBuilder;
use tracing_subscriber::fmt::format::{DefaultFields, Format};

use crate::{Error, Result};

/// Writes to stdout at once.
pub fn print(text: impl Display) -> Result {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(Error::Stdout)
}

/// Writes one line to stderr. Control characters, which a file name or a config may hold, are escaped.
pub fn note(message: impl Display) {
    let mut line = String::new();
    for character in message.to_string().chars() {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    let _ = writeln!(io::stderr(), "{line}");
}

/// Sends the library's warnings to stderr.
pub fn log_warnings() {
    logger().with_max_level(Level::WARN).without_time().init();
}

/// For a process that runs long. Other crates add no more than warnings, since they may quote what they send.
#[cfg(feature = "serve")]
pub fn log_with_times(level: Level) {
    use tracing_subscriber::prelude::*;

    let ours = tracing_subscriber::filter::Targets::new().with_target("ascend_llm", level);
    logger().with_max_level(level).finish().with(ours.with_default(Level::WARN)).init();
}

fn logger() -> SubscriberBuilder<DefaultFields, Format, LevelFilter, fn() -> io::Stderr> {
    let logger = tracing_subscriber::fmt().with_ansi(false).with_target(false).log_internal_errors(false);
    logger.with_writer(io::stderr as fn() -> _)
}

/// A generation that was read to its end.
pub struct Transcript {
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub text: String,
    pub finish_reason: Option<FinishReason>,
    pub accepted_tokens: usize,
    prefill: Duration,
    decode: Duration,
}

impl Transcript {
    /// Reads a generation that was submitted at `start`, and passes each event to `show` as it arrives.
    pub fn record(start: Instant, mut generation: Generation, mut show: impl FnMut(&Event) -> Result) -> Result<Self> {
        let prompt_ids = generation.prompt_ids().to_vec();
        let (mut token_ids, mut text, mut finish_reason, mut prefill) = (Vec::new(), String::new(), None, None);
        for event in &mut generation {
            let event = event?;
            prefill.get_or_insert_with(|| start.elapsed());
            show(&event)?;
            token_ids.extend(event.token_id());
            text += event.text();
            finish_reason = event.finish_reason();
        }
        let (prefill, accepted_tokens) = (prefill.unwrap_or_default(), generation.accepted_tokens());
        Ok(Self {
            prompt_ids,
            token_ids,
            text,
            finish_reason,
            accepted_tokens,
            prefill,
            decode: start.elapsed() - prefill,
        })
    }

    pub fn note_speed(&self) {
        let (prompt, output) = (self.prompt_ids.len(), self.token_ids.len());
        let reason = self.finish_reason.map_or("", FinishReason::as_str);
        // The first token comes out of the prompt's last step, so it is no part of the decoding rate.
        let prefill = rate(if output > 0 { prompt } else { 0 }, self.prefill);
        let decode = rate(output.saturating_sub(1), self.decode);
        note(format_args!("prompt: {}{prefill}; output: {}{decode}; finish: {reason}", tokens(prompt), tokens(output)));
    }
}

pub fn tokens(count: usize) -> String {
    format!("{count} token{}", if count == 1 { "" } else { "s" })
}

/// ` at 12.3 tokens/s`, or nothing if no token was run.
pub fn rate(tokens: usize, time: Duration) -> String {
    if tokens == 0 { String::new() } else { format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()) }
}
