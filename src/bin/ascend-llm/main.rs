//! The `ascend-llm` command: a thin shell over the library.
//!
//! Results go to stdout and everything else to stderr. The exit status is 1 for an error and 2 for wrong usage.

mod against_cpu;
mod args;
mod bench;
mod chat;
mod diff;
mod doctor;
mod exit;
mod generate;
mod lines;
mod load;
mod output;
mod plan;
mod quantize;
mod sampling;
mod score;
#[cfg(feature = "serve")]
mod serve;
mod validate;

use std::io;

use clap::Parser;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("ASCEND_LLM_COMMIT"), ")");

/// Runs Qwen3-MoE, Qwen3 and Llama models on Huawei Ascend NPUs, or on the CPU
#[derive(Parser)]
#[command(name = "ascend-llm", version = VERSION)]
enum Command {
    /// Report what is installed, and test every operator that the engine calls
    Doctor(doctor::Args),
    /// Continue a prompt, or each of a file of them
    Generate(generate::Args),
    /// Give the log-probability of each token of a prompt, and its perplexity
    Score(score::Args),
    /// Talk to a model, one line a turn, until the input ends (Ctrl-D)
    Chat(chat::Args),
    /// Serve a model over HTTP, with OpenAI's API; it also takes the command line of `vllm serve`
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    /// Check every layer's numbers on a device, and name the first module that is wrong
    Validate(validate::Args),
    /// Compare two dumps or saved runs, and name the first tap that differs
    Diff(diff::Args),
    /// Measure prefill and decode speed, and what a decode step costs the host
    Bench(bench::Args),
    /// Tell whether a model fits a set of cards and estimate its speed, from its config.json alone
    Plan(plan::Args),
    /// Write a float checkpoint as an int8 or int4 one, in the compressed-tensors format
    Quantize(quantize::Args),
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Library(#[from] ascend_llm::Error),
    #[error(transparent)]
    Checkpoint(#[from] ascend_llm::checkpoint::Error),
    #[error("some checks failed; the report says which")]
    ChecksFailed,
    #[error("cannot read stdin: {0}")]
    Stdin(io::Error),
    #[error("cannot read {name}: {cause}")]
    Input { name: String, cause: io::Error },
    #[error("{failed} of {total} requests failed, first on {first}")]
    FailedLines { failed: u64, total: u64, first: String },
    #[error("cannot write {}: {cause}", path.display())]
    Output { path: std::path::PathBuf, cause: io::Error },
    #[error("cannot write to stdout: {0}")]
    Stdout(io::Error),
    #[error("validation failed, first at {0}")]
    Invalidated(String),
    #[error("the files differ, first at {0}")]
    Different(String),
    #[cfg(feature = "serve")]
    #[error("cannot listen on {host} port {port}: {cause}; check --host and --port")]
    Listen { host: String, port: u16, cause: io::Error },
    #[cfg(feature = "serve")]
    #[error("the API key in {0} is empty or not one line of text; correct it, or remove it to serve without a key")]
    BadKey(&'static str),
    #[cfg(feature = "serve")]
    #[error("cannot watch for signals: {0}")]
    Signals(io::Error),
}

type Result<T = ()> = std::result::Result<T, Error>;

fn main() {
    let args = std::env::args_os().collect::<Vec<_>>();
    #[cfg(feature = "serve")]
    let args = serve::in_our_terms(args);
    let command = Command::parse_from(args);
    match &command {
        #[cfg(feature = "serve")]
        Command::Serve(args) => output::log_with_times(args.log_level),
        _ => output::log_warnings(),
    }
    let result = match command {
        Command::Doctor(args) => doctor::run(&args),
        Command::Generate(args) => generate::run(&args),
        Command::Score(args) => score::run(&args),
        Command::Chat(args) => chat::run(&args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::run(&args),
        Command::Validate(args) => validate::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Quantize(args) => quantize::run(&args),
    };
    exit::finish(match result {
        Ok(()) => 0,
        // The reader has seen enough, as `head` does.
        Err(Error::Stdout(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            1
        }
    })
}
