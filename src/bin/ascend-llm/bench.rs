//! `ascend-llm bench`

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ascend_llm::Request;
use ascend_llm::bench::{Bench, Profile};
use serde_json::json;

use crate::args::ModelArgs;
use crate::output::{note, print};
use crate::sampling::SamplingArgs;
use crate::{Error, Result, load};

#[derive(clap::Args)]
#[command(after_help = "Requests are greedy unless a sampling flag is given.")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The length of each random prompt
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: NonZeroUsize,
    /// Tokens to generate for each request; 1 measures prefill alone
    #[arg(long, value_name = "N", default_value = "128", conflicts_with = "max_tokens")]
    new_tokens: NonZeroUsize,
    /// Requests that run together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// The most tokens in one step; longer prompts run in chunks [default: 2048, or up to 8192 for a prompt alone on an NPU]
    #[arg(long, value_name = "N")]
    max_step_tokens: Option<NonZeroUsize>,
    /// Launch every operator from the host, instead of replaying decode steps as graphs
    #[arg(long)]
    eager: bool,
    /// Also time each operator, and write a trace that Perfetto opens; implies --eager
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "ascend-llm-trace.json")]
    profile: Option<PathBuf>,
    /// Compute nothing and load no weights: give only the counts and our own host time, for a model of any size
    #[arg(long, conflicts_with_all = ["device", "profile"])]
    dry_run: bool,
    /// Print the figures as one object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

pub fn run(args: &Args) -> Result {
    let mut builder =
        if args.dry_run { load::unopened(&args.model, args.eager) } else { load::builder(&args.model, args.eager)? };
    if let Some(tokens) = args.max_step_tokens {
        builder = builder.max_step_tokens(tokens.get());
    }
    let new_tokens = args.sampling.max_tokens.unwrap_or(args.new_tokens.get());
    let mut bench = Bench::new().prompt_tokens(args.prompt_tokens.get()).new_tokens(new_tokens);
    if args.sampling != SamplingArgs::default() {
        bench = bench.sampling(args.sampling.apply(Request::ids([])));
    }
    let report = bench.batch(args.batch.get()).dry_run(args.dry_run).profile(args.profile.is_some()).run(builder)?;

    // The figures come first, so that a trace that cannot be written does not lose them, nor a closed pipe the trace.
    let printed = if args.json { print(format_args!("{}\n", json!(report))) } else { print(&report) };
    if let (Some(path), Some(profile)) = (&args.profile, &report.profile) {
        write_trace(path, profile).map_err(|cause| Error::Output { path: path.clone(), cause })?;
        note(format_args!("wrote {}; open it at https://ui.perfetto.dev", path.display()));
    }
    printed
}

fn write_trace(path: &Path, profile: &Profile) -> io::Result<()> {
    let mut trace = Vec::new();
    profile.write_trace(&mut trace)?;
    fs::write(path, trace)
}
