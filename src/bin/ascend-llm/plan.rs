//! `ascend-llm plan`

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ascend_llm::checkpoint::IntType;
use ascend_llm::plan::{Choice, Plan, Ranking};
use ascend_llm::{Engine, EngineBuilder};
use serde_json::{Value, json};

use crate::Result;
use crate::args::{DEFAULT_MAX_BATCH, DraftArgs, SizingArgs, int_type, json_object};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A model's config.json, the folder that holds it, or a Hugging Face id, of which no weights are downloaded
    #[arg(long, value_name = "DIR_CONFIG_OR_HUB_ID")]
    model: PathBuf,
    /// The number of cards that one copy of the model is split over
    #[arg(long, value_name = "N", default_value = "1", alias = "tensor-parallel-size")]
    tp: NonZeroUsize,
    /// Give each card whole experts, instead of a slice of every expert
    #[arg(long, alias = "enable-expert-parallel")]
    expert_parallel: bool,
    /// Rank every way to use this many cards by its estimated speed, and print the command for the best
    #[arg(long, value_name = "N", conflicts_with_all = ["tp", "expert_parallel"])]
    cards: Option<NonZeroUsize>,
    /// The chip, as `npu-smi info` names it [default: that of --timings, else 910B3]
    #[arg(long)]
    chip: Option<String>,
    /// Tokens per request, prompt and output together [default: --prompt-tokens and --new-tokens, else the model's context]
    #[arg(long, value_name = "N", alias = "max-model-len")]
    context: Option<NonZeroUsize>,
    /// Requests that must fit at once, and that run together in an estimate
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// Estimate the speed for prompts of this length [default: 512]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<NonZeroUsize>,
    /// Estimate the speed for answers of this length [default: 128]
    #[arg(long, value_name = "N")]
    new_tokens: Option<NonZeroUsize>,
    /// Estimate from the times in this file of `doctor --full --out`, in place of published ones
    #[arg(long, value_name = "FILE")]
    timings: Option<PathBuf>,
    #[command(flatten)]
    sizing: SizingArgs,
    /// The share of each card's whole memory for weights, activations and the KV cache, as in vLLM
    #[arg(long, value_name = "SHARE", conflicts_with = "memory_utilization")]
    gpu_memory_utilization: Option<f64>,
    /// Plan for an engine that replays no graphs
    #[arg(long, alias = "enforce-eager")]
    eager: bool,
    /// Use this in place of config.json's rope_scaling, for example to extend the context with YaRN
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    rope_scaling: Option<Value>,
    /// Plan for a float checkpoint that is quantised while loading
    #[arg(long, value_name = "TYPE", value_parser = int_type())]
    quantize: Option<IntType>,
    #[command(flatten)]
    draft: DraftArgs,
    /// Print the figures as one object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let mut plan = Plan::for_engine(&args.builder()).batch(args.batch.get());
    if let Some(chip) = &args.chip {
        plan = plan.chip(chip);
    }
    if let Some(file) = &args.timings {
        plan = plan.timings(file);
    }
    if let Some(tokens) = args.prompt_tokens {
        plan = plan.prompt_tokens(tokens.get());
    }
    if let Some(tokens) = args.new_tokens {
        plan = plan.new_tokens(tokens.get());
    }
    if let Some(cards) = args.cards {
        return print_ranking(args, &plan.rank(cards.get())?);
    }
    let report = plan.run()?;
    if args.json { print(format_args!("{}\n", json!(report))) } else { print(&report) }
}

fn print_ranking(args: &Args, ranking: &Ranking) -> Result {
    let best = ranking.choices.first();
    if args.json {
        let mut object = json!(ranking);
        object["command"] = json!(best.map(|best| args.serve_command(best)));
        for (index, choice) in ranking.choices.iter().enumerate() {
            object["choices"][index]["command"] = json!(args.serve_command(choice));
        }
        return print(format_args!("{object}\n"));
    }
    print(ranking)?;
    let Some(best) = best else { return Ok(()) };
    print(format_args!("\nThe fastest:\n  {}\n", args.serve_command(best)))?;
    if let Some(as_stored) = ranking.choices.iter().find(|choice| choice.quantize.is_none() && best.quantize.is_some())
    {
        print(format_args!("The fastest without quantising:\n  {}\n", args.serve_command(as_stored)))?;
    }
    if ranking.cards > ranking.cards_per_host {
        let each = ranking.cards_per_host;
        print(format_args!(
            "A host has {each} of these cards. Give each host its share of the replicas, and start a --tp above {each} \
             with torchrun or mpirun.\n"
        ))?;
    }
    Ok(())
}

impl Args {
    fn builder(&self) -> EngineBuilder {
        let builder = Engine::builder(&self.model).tensor_parallel(self.tp.get()).expert_parallel(self.expert_parallel);
        let mut builder = self.draft.apply(self.sizing.apply(builder.eager(self.eager)));
        if let Some(tokens) = self.context {
            builder = builder.max_model_len(tokens.get());
        }
        if let Some(share) = self.gpu_memory_utilization {
            builder = builder.total_memory_utilization(share);
        }
        if let Some(scaling) = &self.rope_scaling {
            builder = builder.rope_scaling(scaling.clone());
        }
        if let Some(int_type) = self.quantize {
            builder = builder.quantize(int_type);
        }
        builder
    }

    /// The command for the engine that was planned.
    fn serve_command(&self, choice: &Choice) -> String {
        let folder = self.model.parent().filter(|_| self.model.is_file()).unwrap_or(&self.model);
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        let mut command = format!("ascend-llm serve --model {} {choice}", quoted(&folder.to_string_lossy()));
        let mut add = |flag: &str, value: Option<String>| {
            command.extend(value.map(|value| format!(" --{flag} {}", quoted(&value))));
        };
        let SizingArgs { max_batch, max_step_tokens, kv_blocks, memory_utilization } = self.sizing;
        // The plan has raised these two to a replica's requests.
        let requests = self.batch.get().div_ceil(choice.replicas);
        let at_least = |given: Option<NonZeroUsize>| given.map(|count| count.get().max(requests));
        let max_batch = at_least(max_batch).or((requests > DEFAULT_MAX_BATCH).then_some(requests));
        add("max-model-len", self.context.map(|tokens| tokens.to_string()));
        add("max-batch", max_batch.map(|count| count.to_string()));
        add("max-step-tokens", at_least(max_step_tokens).map(|count| count.to_string()));
        add("kv-blocks", kv_blocks.map(|count| count.to_string()));
        add("memory-utilization", memory_utilization.map(|share| share.to_string()));
        add("gpu-memory-utilization", self.gpu_memory_utilization.map(|share| share.to_string()));
        add("rope-scaling", self.rope_scaling.as_ref().map(Value::to_string));
        self.draft.flags().into_iter().for_each(|(flag, value)| add(flag, value));
        command + if self.eager { " --eager" } else { "" }
    }
}

/// As one word of a POSIX shell.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.into(), Into::into)
}
