//! The `ascend-llm` command, run as a user runs it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::common::{self, TINY};

const FRANCE: &str = "The capital of France is";

pub fn command(subcommand: &str, model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.arg(subcommand).arg("--model").arg(model.as_ref()).args(flags).env("HF_HUB_OFFLINE", "1");
    if !flags.contains(&"--device") {
        command.args(["--device", "cpu"]);
    }
    command
}

pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Run {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// The last line of stderr must be the only error, and nothing but the device may precede it.
    #[track_caller]
    pub fn fails_with(self, expected: &str) {
        assert_eq!((self.status, self.stdout.as_str()), (Some(1), ""), "{}", self.stderr);
        let lines: Vec<_> = self.stderr.lines().filter(|line| !line.starts_with("device: ")).collect();
        assert!(matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(expected)), "{lines:?}");
    }
}

pub fn run(subcommand: &str, model: impl AsRef<Path>, flags: &[&str]) -> Run {
    command(subcommand, model, flags).output().unwrap().into()
}

fn chat(model: impl AsRef<Path>, input: &str) -> Run {
    let mut command = assert_cmd::Command::from_std(command("chat", model, &["--temperature", "0"]));
    Run::from(command.write_stdin(input).output().unwrap()).succeeds()
}

#[test]
fn generate_streams_text_to_stdout_and_the_rest_to_stderr() {
    let run = run("generate", TINY, &["--prompt", FRANCE, "--threads", "1"]).succeeds();
    assert_eq!(run.stdout, " Paris.\n");
    let lines: Vec<_> = run.stderr.lines().collect();
    assert!(
        matches!(lines[..], [device, speed] if device.starts_with("device: cpu") && speed.contains("tokens/s")),
        "{lines:?}"
    );
}

#[test]
fn generate_takes_a_device_when_none_is_named() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    let run = Run::from(command.args(["generate", "--model", TINY, "--prompt", FRANCE]).output().unwrap()).succeeds();
    assert!(run.stderr.contains("device: "), "{}", run.stderr);
}

#[test]
fn generate_prints_json() {
    let answer = run("generate", TINY, &["--prompt", "What is the capital of France?", "--chat", "--json"]).json();
    assert_eq!(answer["text"], "<think>\nFrance: Paris.\n</think>\n\nThe capital of France is Paris.");
    assert_eq!(answer["finish_reason"], "stop");
    assert_eq!(answer["token_ids"].as_array().unwrap().last().unwrap(), 752);
    let flags =
        ["--prompt", "What is the capital of France?", "--chat", "--json", "--speculate", "3", "--deterministic"];
    let guessed = run("generate", TINY, &flags).json();
    assert_eq!((&answer["accepted_tokens"], &guessed["text"]), (&json!(0), &answer["text"]));
    assert!(guessed["accepted_tokens"].as_u64().unwrap() > 0, "the answer repeats the question: {guessed}");

    let flags = ["--prompt", FRANCE, "--json", "--ignore-eos", "--max-tokens", "16", "--temperature", "5"];
    let sample = |more: &[&str]| run("generate", TINY, &[&flags, more].concat()).json();
    let seeded = sample(&["--seed", "1"]);
    assert_eq!((seeded["token_ids"].as_array().unwrap().len(), &seeded["finish_reason"]), (16, &json!("length")));
    assert_eq!(seeded, sample(&["--seed", "1"]));
    assert_ne!(seeded, sample(&["--seed", "2"]));
    for narrowed in [["--top-k", "1"], ["--top-p", "0.001"]] {
        assert!(sample(&narrowed)["text"].as_str().unwrap().starts_with(" Paris."));
    }
}

#[test]
fn token_ids_need_no_tokenizer() {
    let with_text = run("generate", TINY, &["--prompt", FRANCE, "--json"]).json();
    let list = |ids: &Value| ids.to_string().trim_matches(['[', ']']).to_owned();
    let prompt = list(&with_text["prompt_ids"]);

    let model = common::copy_of_tiny();
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::remove_file(model.path().join(file)).unwrap();
    }
    let without = run("generate", &model, &["--prompt-ids", &prompt, "--json"]).json();
    assert_eq!((&without["token_ids"], &without["text"]), (&with_text["token_ids"], &Value::Null));
    let plain = run("generate", &model, &["--prompt-ids", &prompt]).succeeds();
    assert_eq!(plain.stdout, list(&with_text["token_ids"]) + "\n");
    assert!(run("score", &model, &["--prompt-ids", &prompt]).succeeds().stdout.contains("perplexity: "));
    run("generate", &model, &["--prompt", FRANCE]).fails_with("tokenizer.json");
    run("chat", &model, &[]).fails_with("tokenizer.json");
    fs::copy(Path::new(TINY).join("tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
    run("chat", &model, &[]).fails_with("template");
}

#[test]
fn score_gives_logprobs_and_perplexity() {
    let score = run("score", TINY, &["--prompt", "The capital of France is Paris.", "--json"]).json();
    let logprobs: Vec<f64> = serde_json::from_value(score["logprobs"].clone()).unwrap();
    assert_eq!(logprobs.len() + 1, score["prompt_ids"].as_array().unwrap().len());
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    approx::assert_relative_eq!(score["perplexity"].as_f64().unwrap(), perplexity, max_relative = 1e-6);

    let wrong = run("score", TINY, &["--prompt", "The capital of France is Rome.", "--json"]).json();
    assert!(wrong["perplexity"].as_f64().unwrap() > 2.0 * perplexity);
    let single = run("score", TINY, &["--prompt-ids", "5", "--json"]).json();
    assert_eq!(single, json!({ "prompt_ids": [5], "logprobs": [], "perplexity": null }));
}

/// The size of each turn's prompt, from the speed lines.
fn prompt_lengths(run: &Run) -> Vec<usize> {
    let lines = run.stderr.lines().filter_map(|line| line.strip_prefix("prompt: "));
    lines.map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn chat_keeps_history_past_a_turn_that_is_too_long() {
    let (france, japan) = ("What is the capital of France?", "What is the capital of Japan?");
    let run = chat(TINY, &format!("{france}\n\n{}\n{japan}", "7 ".repeat(5000)));
    assert!(run.stdout.contains("is Paris.\n") && run.stdout.ends_with("is Tokyo.\n"), "{}", run.stdout);
    assert!(run.stderr.contains("this turn is left out: the prompt has"), "{}", run.stderr);
    assert!(matches!(prompt_lengths(&run)[..], [first, second] if second > 2 * first), "{}", run.stderr);
}

#[test]
fn chat_forgets_the_oldest_turns_when_the_context_is_full() {
    let model = common::copy_of_tiny();
    common::edit_config(model.path(), "max_position_embeddings", 128);
    let (short, long) = (model.path(), Path::new(TINY));
    for (model, flags) in [(short, &[][..]), (short, &["--max-tokens", "40"]), (long, &["--kv-blocks", "1"])] {
        let mut command =
            assert_cmd::Command::from_std(command("chat", model, &[&["--temperature", "0"], flags].concat()));
        let run =
            Run::from(command.write_stdin("What is the capital of France?\n".repeat(8)).output().unwrap()).succeeds();
        assert_eq!(run.stdout.matches("The capital of France is Paris.\n").count(), 8, "{flags:?}: {}", run.stdout);
        assert!(run.stderr.contains("forgetting its oldest"), "{}", run.stderr);
        assert!(matches!(prompt_lengths(&run)[..], [first, .., last] if last > first), "{}", run.stderr);
    }
}

#[test]
fn a_signal_waits_for_the_end_of_a_line() {
    use std::io::{Read, Write};
    use std::os::unix::process::ExitStatusExt;
    use std::process::Stdio;

    let mut command = command("generate", TINY, &["--input", "-"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // Its answer is larger than a pipe, so the command is inside that line until it has all been read.
    let mut stdin = child.stdin.take().unwrap();
    writeln!(stdin, r#"{{"prompt": "Hi", "max_tokens": 16, "ignore_eos": true, "logprobs": 500}}"#).unwrap();
    let (mut stdout, mut output) = (child.stdout.take().unwrap(), vec![0]);
    stdout.read_exact(&mut output).unwrap();
    // SAFETY: it signals the child, which has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGTERM) }, 0);
    stdout.read_to_end(&mut output).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert!(output.ends_with(b"\n"));
    assert_eq!(serde_json::from_slice::<Value>(&output).unwrap()["token_ids"].as_array().unwrap().len(), 16);
}

#[test]
fn a_failure_is_one_line_and_status_1() {
    run("generate", TINY, &["--prompt", FRANCE, "--device", "npu:4000"]).fails_with("CANN");
    run("generate", "./no/such\nfolder", &["--prompt", FRANCE]).fails_with(r"no/such\nfolder");
    run("generate", TINY, &["--prompt", ""]).fails_with("the prompt is empty");
    run("score", TINY, &["--prompt-ids", "1,768"]).fails_with("token id 768");

    let misshapen = common::copy_of_tiny();
    common::edit_config(misshapen.path(), "num_key_value_heads", 1);
    run("generate", &misshapen, &["--prompt", FRANCE]).fails_with("but config.json implies [128, 128]");

    let sharded = common::copy_of_tiny();
    fs::remove_file(sharded.path().join("model.safetensors")).unwrap();
    let index = json!({ "weight_map": { "lm_head.weight": "model-00001-of-00001.safetensors" } });
    fs::write(sharded.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    run("generate", &sharded, &["--prompt", FRANCE]).fails_with("model-00001-of-00001.safetensors is missing");
}

#[test]
fn wrong_usage_is_status_2() {
    let cases: [&[&str]; 8] = [
        &[],
        &["--prompt", "a", "--prompt-ids", "1"],
        &["--prompt-ids", "1", "--chat"],
        &["--prompt-ids", "1,x"],
        &["--prompt", "a", "--temperature", "-1"],
        &["--prompt", "a", "--top-p", "1.5"],
        &["--prompt", "a", "--threads", "0"],
        &["--prompt", "a", "--device", "gpu"],
    ];
    for flags in cases {
        let run = run("generate", TINY, flags);
        assert!(run.status == Some(2) && run.stderr.starts_with("error: "), "{flags:?}: {}", run.stderr);
    }
}

#[test]
fn a_closed_stdout_ends_it_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = command("generate", TINY, &["--prompt", FRANCE, "--ignore-eos"]);
    let run = Run::from(command.stdout(writer).stderr(Stdio::piped()).output().unwrap()).succeeds();
    assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
}

#[test]
fn version_names_the_commit() {
    let run = Run::from(Command::new(env!("CARGO_BIN_EXE_ascend-llm")).arg("--version").output().unwrap()).succeeds();
    assert_eq!(run.stdout, format!("ascend-llm {} ({})\n", env!("CARGO_PKG_VERSION"), env!("ASCEND_LLM_COMMIT")));
}
