//! `ascend-llm diff`

use std::path::PathBuf;

use ascend_llm::validate::Diff;

use crate::output::print;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// A dump, a run saved by `validate --save`, or anything else that `validate --golden` takes
    a: PathBuf,
    /// The one to compare with it
    b: PathBuf,
    /// The relative L2 error that each token of a tap may have, such as 0.01 [default: equal bit for bit]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Print one object with equal, first_difference and differences
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let diff = Diff::between(&args.a, &args.b, args.tolerance)?;
    let printed = if args.json { print(diff.to_json() + "\n") } else { print(format_args!("{diff}\n")) };
    // The verdict decides the exit status even if the reader has gone, as `head` does.
    diff.first_difference().map_or(printed, |name| Err(Error::Different(name.into())))
}

fn tolerance(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..f64::INFINITY).contains(value)).ok_or("must be a number, at least 0")
}
