//! `ascend-llm plan`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ascend_llm::checkpoint::{self, IntType};
use ascend_llm::plan::Plan;
use serde_json::{Value, json};

use crate::Result;
use crate::args::{int_type, json_object, overrides};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A model's config.json, or the folder that holds it
    #[arg(long, value_name = "DIR_OR_CONFIG")]
    model: PathBuf,
    /// The number of cards
    #[arg(long, value_name = "N", default_value = "1", alias = "tensor-parallel-size")]
    tp: NonZeroUsize,
    /// Give each card whole experts, instead of a slice of every expert
    #[arg(long, alias = "enable-expert-parallel")]
    expert_parallel: bool,
    /// The chip, as `npu-smi info` names it
    #[arg(long, default_value = "910B3")]
    chip: String,
    /// Tokens per request, prompt and output together [default: the model's context]
    #[arg(long, value_name = "N", alias = "max-model-len")]
    context: Option<NonZeroUsize>,
    /// Requests that must fit at once
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// The engine's setting of this name [default: 256]
    #[arg(long, value_name = "N")]
    max_batch: Option<usize>,
    /// The engine's setting of this name [default: 2048]
    #[arg(long, value_name = "N")]
    max_step_tokens: Option<usize>,
    /// The engine's setting of this name [default: 0.9]
    #[arg(long, value_name = "SHARE")]
    memory_utilization: Option<f64>,
    /// Use this in place of config.json's rope_scaling, for example to extend the context with YaRN
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    rope_scaling: Option<Value>,
    /// Plan for a float checkpoint that is quantised while loading
    #[arg(long, value_name = "TYPE", value_parser = int_type())]
    quantize: Option<IntType>,
    /// Print the figures as one object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    if !args.model.exists() {
        let fix = "give a model's folder or its config.json, which is the only file needed";
        return Err(ascend_llm::Error::InvalidInput(format!("{} does not exist; {fix}", args.model.display())).into());
    }
    // A folder may be a cache's, which holds the model's own.
    let model = if args.model.is_dir() { checkpoint::locate(&args.model)? } else { args.model.clone() };
    let overrides = overrides(args.context, args.rope_scaling.as_ref(), args.quantize);
    let mut plan = Plan::new(model).overrides(overrides).chip(&args.chip).batch(args.batch.get());
    if let Some(requests) = args.max_batch {
        plan = plan.max_batch(requests);
    }
    if let Some(tokens) = args.max_step_tokens {
        plan = plan.max_step_tokens(tokens);
    }
    if let Some(share) = args.memory_utilization {
        plan = plan.memory_utilization(share);
    }
    let report = plan.tensor_parallel(args.tp.get()).expert_parallel(args.expert_parallel).run()?;
    if args.json { print(format_args!("{}\n", json!(report))) } else { print(&report) }
}
