//! Reads a `vllm serve` command line: the table of its flags, and their rewriting into ours.

use std::ffi::OsString;

use clap::{Arg, Args as _};
use serde_json::{Map, Value};

use self::Rule::{Count, Lacking, Only, Renamed, Switch, Unneeded, UnneededSwitch, With};

/// Our flags for a value of vLLM's, given all of vLLM's flags; or what is lacking.
type Translated = Result<Vec<String>, String>;

enum Rule {
    /// A flag that has no value, and ours for it.
    Switch(&'static [&'static str]),
    Renamed(&'static str),
    /// Renamed, and its value may be written as `32k`.
    Count(&'static str),
    With(fn(&Value, &Map<String, Value>) -> Translated),
    /// It tunes something that is not here, or asks for what happens anyway. No answer depends on it.
    Unneeded,
    UnneededSwitch,
    /// Unneeded with one of these values. Any other asks for the named capability.
    Only(&'static [&'static str], &'static str),
    Lacking(&'static str),
}

const SEVERAL_HOSTS: &str = "replicas on several hosts (run a server on each)";
const TEXT_ONLY: &str = "anything but text generation";

/// Names are separated by spaces. Flags that are also ours, such as `--max-num-seqs`, are here only if vLLM takes more.
const TABLE: &[(&str, Rule)] = &[
    // Honoured.
    ("tp", Renamed("--tp")),
    ("data-parallel-size dp", Renamed("--data-parallel-size")),
    ("max-num-batched-tokens", Count("--max-step-tokens")),
    ("num-gpu-blocks-override", Renamed("--kv-blocks")),
    ("max-model-len", With(max_model_len)),
    ("hf-overrides", With(hf_overrides)),
    ("speculative-config", With(speculation)),
    ("uvicorn-log-level", Renamed("--log-level")),
    ("disable-uvicorn-access-log", Switch(&["--log-level", "warn"])),
    ("ep", Switch(&["--expert-parallel"])),
    // The checkpoint and its chat template tell these.
    ("quantization q tool-call-parser reasoning-parser tokenizer-mode chat-template-content-format", Unneeded),
    ("enable-auto-tool-choice enable-reasoning trust-remote-code", UnneededSwitch),
    ("dtype", Only(&["auto", "bfloat16", "float16", "half"], "types other than the checkpoint's")),
    // Always so here.
    ("enable-prefix-caching enable-chunked-prefill enable-prompt-tokens-details", UnneededSwitch),
    ("enable-request-id-headers disable-log-requests enable-log-requests language-model-only", UnneededSwitch),
    // vLLM's own machinery. Its seed only starts the generator for requests that have none.
    ("distributed-executor-backend api-server-count compilation-config cc additional-config block-size seed", Unneeded),
    ("safetensors-load-strategy model-loader-extra-config swap-space long-prefill-token-threshold", Unneeded),
    ("max-seq-len-to-capture cuda-graph-sizes cudagraph-capture-sizes max-cudagraph-capture-size", Unneeded),
    ("guided-decoding-backend max-log-len optimization-level data-parallel-backend profiler-config", Unneeded),
    ("data-parallel-address data-parallel-rpc-port master-addr master-port cp-kv-cache-interleave-size", Unneeded),
    ("limit-mm-per-prompt mm-processor-cache-gb mm-encoder-tp-mode allowed-local-media-path", Unneeded),
    ("mamba-ssm-cache-dtype", Unneeded),
    ("async-scheduling disable-log-stats disable-custom-all-reduce disable-hybrid-kv-cache-manager", UnneededSwitch),
    ("disable-fastapi-docs skip-mm-profiling enable-ep-weight-filter O0 O1 O2 O3", UnneededSwitch),
    // Lacking, unless turned off.
    ("pipeline-parallel-size pp", Only(&["1"], "pipeline parallelism")),
    ("decode-context-parallel-size dcp prefill-context-parallel-size pcp", Only(&["1"], "context parallelism")),
    ("data-parallel-size-local dpl", With(local_replicas)),
    ("data-parallel-start-rank", Only(&["0"], SEVERAL_HOSTS)),
    ("data-parallel-rank headless data-parallel-hybrid-lb data-parallel-external-lb", Lacking(SEVERAL_HOSTS)),
    ("nnodes", Only(&["1"], "vLLM's launcher (use torchrun or mpirun)")),
    ("node-rank", Only(&["0"], "vLLM's launcher (use torchrun or mpirun)")),
    ("kv-transfer-config kv-events-config", Lacking("KV transfer between servers")),
    ("kv-cache-dtype", Only(&["auto"], "a quantised KV cache")),
    ("kv-cache-memory-bytes", Lacking("a cache sized in bytes (use --kv-blocks)")),
    ("cpu-offload-gb", Only(&["0"], "offloading to the host")),
    ("enable-lora lora-modules max-loras max-lora-rank max-cpu-loras", Lacking("LoRA adapters")),
    ("enable-eplb eplb-config", Lacking("balancing of experts")),
    ("enable-sleep-mode weight-transfer-config", Lacking("sleeping and weight transfer")),
    ("enable-return-routed-experts", Lacking("returning the routed experts")),
    ("task runner", Only(&["auto", "generate"], TEXT_ONLY)),
    ("convert", Only(&["auto", "none"], TEXT_ONLY)),
    ("load-format", Only(&["auto", "safetensors"], "weights other than safetensors")),
    ("scheduling-policy", Only(&["fcfs"], "priorities")),
    ("generation-config", Only(&["auto"], "other sampling defaults (send them in each request)")),
    ("override-generation-config", Lacking("other sampling defaults (send them in each request)")),
    ("tokenizer", Lacking("a tokenizer from outside the model's folder")),
    ("revision", Only(&["main"], "other revisions (download one, and give its folder)")),
    ("download-dir", Lacking("another download folder (set HF_HUB_CACHE)")),
    (
        "ssl-keyfile ssl-certfile ssl-ca-certs allowed-origins root-path",
        Lacking("TLS, CORS and prefixes (use a proxy)"),
    ),
    ("config", Lacking("flags in a YAML file")),
];

/// A command line in our terms.
#[derive(Debug, Default)]
pub struct Translation {
    pub args: Vec<OsString>,
    /// The flags that were accepted and have no effect.
    pub unneeded: Vec<String>,
}

/// Rewrites what follows `serve`. The error names everything that it asks for and we lack.
pub fn translate(args: impl IntoIterator<Item = OsString>) -> Result<Translation, String> {
    let ours = super::Args::augment_args(clap::Command::new("serve"));
    let our_flag = |name: &str| {
        let is_named =
            |arg: &&Arg| arg.get_long() == Some(name) || arg.get_all_aliases().unwrap_or_default().contains(&name);
        ours.get_arguments().find(is_named)
    };
    let (mut out, mut theirs, mut unknown) = (Translation::default(), Map::new(), Vec::new());
    let (mut args, mut has_model) = (args.into_iter().peekable(), false);
    while let Some(arg) = args.next() {
        if !is_flag(&arg) && !std::mem::replace(&mut has_model, true) {
            out.args.push("--model".into());
        }
        let Some(text) = arg.to_str().filter(|text| is_flag(&arg) && !["-h", "--help"].contains(text)) else {
            out.args.push(arg);
            continue;
        };
        let (flag, attached) = text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
        let mut path = flag.trim_start_matches('-').split('.');
        let name = path.next().unwrap_or_default().replace('_', "-");
        let takes_value = |arg: &Arg| arg.get_action().takes_values();

        if let Some(rule) = rule(&name) {
            let has_value = attached.is_none() && !matches!(rule, Switch(_) | UnneededSwitch);
            let words = std::iter::from_fn(|| args.next_if(|next| has_value && !is_flag(next)));
            // Before the model is named, a second word is the model and not part of a list.
            let words: Vec<_> = words.take(if has_model { usize::MAX } else { 1 }).collect();
            let value = attached.map_or_else(|| words.join(" ".as_ref()).to_string_lossy().into(), String::from);
            set(theirs.entry(name).or_insert(Value::Null), path, value);
        } else if let Some(own) = our_flag(&name) {
            has_model |= name == "model";
            out.args.push(attached.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into());
            if attached.is_none() && takes_value(own) {
                out.args.extend(args.next());
                let is_list = own.get_num_args().is_some_and(|count| count.max_values() > 1);
                out.args.extend(std::iter::from_fn(|| args.next_if(|next| is_list && !is_flag(next))));
            }
        } else if name
            .strip_prefix("no-")
            .is_some_and(|on| rule(on).is_some() || our_flag(on).is_some_and(|own| !takes_value(own)))
        {
            out.unneeded.push(format!("--{name}"));
        } else {
            unknown.push(flag.to_owned());
            while args.next_if(|next| !is_flag(next)).is_some() {}
        }
    }

    let mut lacking = Vec::new();
    for (name, value) in &theirs {
        match rule(name).map_or(Ok(Vec::new()), |rule| rule.apply(value, &theirs)) {
            Ok(flags) if flags.is_empty() => out.unneeded.push(format!("--{name}")),
            Ok(flags) => out.args.extend(flags.into_iter().map(OsString::from)),
            Err(capability) => lacking.push(format!("--{name}: {capability}")),
        }
    }
    // A lone unknown flag is most likely a slip, for which clap has a suggestion.
    if lacking.is_empty() && unknown.len() <= 1 {
        out.args.extend(unknown.into_iter().map(OsString::from));
        return Ok(out);
    }
    lacking.extend(unknown.into_iter().map(|flag| format!("{flag}: not a known flag")));
    Err(format!("this command line asks for what ascend-llm lacks; leave out {}", lacking.join("; ")))
}

fn rule(name: &str) -> Option<&'static Rule> {
    TABLE.iter().find(|(names, _)| names.split(' ').any(|known| known == name)).map(|(_, rule)| rule)
}

/// A negative number is a value.
fn is_flag(arg: &OsString) -> bool {
    matches!(arg.as_encoded_bytes(), [b'-', second, ..] if !second.is_ascii_digit())
}

/// vLLM takes a JSON object whole, or key by key as in `--speculative-config.method ngram`.
fn set<'a>(mut slot: &mut Value, path: impl Iterator<Item = &'a str>, text: String) {
    for key in path {
        if !slot.is_object() {
            *slot = Map::new().into();
        }
        slot = &mut slot[key.replace('-', "_")];
    }
    *slot = serde_json::from_str(&text).unwrap_or(Value::String(text));
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Rule {
    fn apply(&self, value: &Value, all: &Map<String, Value>) -> Translated {
        match *self {
            Switch(flags) => Ok(flags.iter().map(|&flag| flag.into()).collect()),
            Renamed(flag) => Ok(vec![format!("{flag}={}", text(value))]),
            Count(flag) => Ok(vec![format!("{flag}={}", count(value))]),
            With(translate) => translate(value, all),
            Unneeded | UnneededSwitch => Ok(Vec::new()),
            Only(values, _) if values.contains(&&*text(value)) => Ok(Vec::new()),
            Only(_, capability) | Lacking(capability) => Err(capability.into()),
        }
    }
}

/// As in vLLM, `2k` is 2,000 and `2K` is 2,048. Anything else is left for clap to judge.
fn count(value: &Value) -> String {
    let text = text(value);
    let scaled = |(suffix, unit): (char, f64)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit);
    let number = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1_048_576.0)].into_iter().find_map(scaled);
    number.map_or_else(|| text.clone(), |number| number.round().to_string())
}

/// `auto` is as much as the cache holds, which is what the server advertises anyway.
fn max_model_len(value: &Value, all: &Map<String, Value>) -> Translated {
    if *value == "auto" || *value == -1 { Ok(Vec::new()) } else { Count("--max-model-len").apply(value, all) }
}

fn hf_overrides(value: &Value, _: &Map<String, Value>) -> Translated {
    let translate = |(key, value): (&String, &Value)| match key.as_str() {
        "rope_parameters" | "rope_scaling" => Ok(format!("--rope-scaling={value}")),
        _ => Err(format!("overriding {key} (edit config.json)")),
    };
    value.as_object().ok_or("overrides that are not a JSON object")?.iter().map(translate).collect()
}

/// A head of another kind is refused. Other methods need no weights and change only the speed, so they are passed over.
fn speculation(value: &Value, _: &Map<String, Value>) -> Translated {
    let settings = value.as_object().ok_or("a value that is not a JSON object")?;
    let setting = |key| settings.get(key).filter(|value| !value.is_null()).map(text);
    let (method, model) = (setting("method"), setting("model"));
    let source = match (method.as_deref(), model.as_deref()) {
        (Some("ngram" | "ngram_gpu"), _) | (None, Some("ngram" | "[ngram]")) => "--draft-method=lookup".into(),
        (Some(method), _) if method == "mtp" || method.ends_with("_mtp") => "--draft-method=mtp".into(),
        (None, None) => "--draft-method=mtp".into(),
        (Some("eagle3"), None) => return Err("eagle3 without a `model`".into()),
        // The head's own config tells what it is.
        (Some("eagle3") | None, Some(model)) => format!("--draft-model={model}"),
        (Some(method), Some(_)) => {
            return Err(format!("draft models of the method {method} (use eagle3, mtp or ngram)"));
        }
        (Some(_), None) => return Ok(Vec::new()),
    };
    let tokens = setting("num_speculative_tokens").map(|tokens| format!("--speculate={tokens}"));
    Ok([source].into_iter().chain(tokens).collect())
}

fn local_replicas(value: &Value, all: &Map<String, Value>) -> Translated {
    let replicas = all.get("data-parallel-size").or(all.get("dp")).map_or("1".into(), text);
    if text(value) == replicas { Ok(Vec::new()) } else { Err(SEVERAL_HOSTS.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> Result<String, String> {
        translate(line.split(' ').map(OsString::from)).map(|out| out.args.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn each_of_vllms_spellings_becomes_ours() {
        for (theirs, ours) in [
            ("--trust-remote-code m --seed 7 -O3 --no-enforce-eager", "--model m"),
            ("--dtype half m -tp 2 -dp=4 --data-parallel-size-local 4", "--model m --tp=2 --data-parallel-size=4"),
            ("m --served_model_name a_b c --max_num_seqs=8", "--model m --served-model-name a_b c --max-num-seqs=8"),
            (
                "m --max-model-len 2.5k --max-num-batched-tokens 2K",
                "--model m --max-model-len=2500 --max-step-tokens=2048",
            ),
            ("m --max-model-len -1 --cudagraph-capture-sizes 1 2", "--model m"),
            (
                "--model m --api-key --seed --no-enable-prefix-caching",
                "--model m --api-key --seed --no-enable-prefix-caching",
            ),
            (
                "m --speculative-config.method ngram --speculative-config.num-speculative-tokens 3",
                "--model m --draft-method=lookup --speculate=3",
            ),
            (r#"m --hf-overrides {"rope_parameters":{"factor":4}}"#, r#"--model m --rope-scaling={"factor":4}"#),
            (
                r#"m --speculative-config {"method":"eagle3","model":"a/b","num_speculative_tokens":2}"#,
                "--model m --draft-model=a/b --speculate=2",
            ),
            (r#"m --speculative-config {"model":"/heads/b"}"#, "--model m --draft-model=/heads/b"),
            (r#"m --speculative-config {"method":"qwen3_next_mtp"}"#, "--model m --draft-method=mtp"),
            (r#"m --speculative-config {"method":"suffix","num_speculative_tokens":3}"#, "--model m"),
            ("m --prot 80", "--model m --prot"),
        ] {
            assert_eq!(translated(theirs).as_deref(), Ok(ours));
        }
    }

    #[test]
    fn one_message_names_all_that_is_lacking() {
        let line = r#"m -pp 2 --enable-lora --seed 1 --dp 2 --dpl 1 --hf-overrides {"head_dim":8} --new=sesame"#;
        let message = translated(line).unwrap_err();
        for word in ["pipeline", "LoRA", "several hosts", "head_dim", "--new:"] {
            assert!(message.contains(word) && !message.contains("seed") && !message.contains("sesame"), "{message}");
        }
    }

    #[test]
    fn a_head_of_another_method_is_refused_by_name() {
        let message = translated(r#"m --speculative-config {"method":"dflash","model":"a/b"}"#).unwrap_err();
        assert!(message.contains("dflash"), "{message}");
    }

    #[test]
    fn no_flag_has_two_rules() {
        let mut names: Vec<_> = TABLE.iter().flat_map(|(names, _)| names.split(' ')).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
