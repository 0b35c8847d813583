//! `generate --input`, and the flags for sampling and the engine.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use ascend_llm::checkpoint::Tokenizer;
use serde_json::{Value, json};

use crate::cli::{Run, command, run};
use crate::common::{self, TINY};

const FRANCE: &str = "The capital of France is";

fn run_file(model: impl AsRef<Path>, input: impl AsRef<[u8]>, flags: &[&str]) -> (Run, Vec<Value>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let run =
        run("generate", model, &[&["--input", file.path().to_str().unwrap(), "--kv-blocks", "32"], flags].concat());
    let lines = run.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (run, lines)
}

fn jsonl(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

#[test]
fn lines_override_flags_and_come_out_in_order() {
    let question = json!([{ "role": "user", "content": "What is the capital of Japan?" }]);
    let input = jsonl([
        json!({ "prompt": FRANCE, "max_completion_tokens": 40, "stop": [] }),
        json!({ "prompt": FRANCE, "max_tokens": null, "messages": null, "stop": null }),
        json!({ "prompt": FRANCE, "stop": "s.", "top_k": -1, "seed": -1 }),
        json!({ "prompt_ids": [5], "logit_bias": { "767": 100 }, "max_tokens": 2, "logprobs": true, "top_logprobs": 3 }),
        json!({ "messages": question, "stop": [], "ignore_eos": false, "max_tokens": 99, "tools": null }),
    ]);
    let (run, lines) =
        run_file(TINY, input, &["--ignore-eos", "--temperature", "0", "--max-tokens", "9", "--stop", "."]);
    run.succeeds();
    assert_eq!(lines.len(), 5);
    assert_eq!(lines[0]["token_ids"].as_array().unwrap().len(), 40);
    assert_eq!([&lines[1]["text"], &lines[2]["text"]], [" Paris", " Pari"]);
    assert_eq!(lines[3]["token_ids"], json!([767, 767]));
    assert!(lines[3]["logprobs"][1].as_f64().unwrap() < lines[3]["top_logprobs"][1][2]["logprob"].as_f64().unwrap());
    assert!(lines[4]["text"].as_str().unwrap().ends_with("is Tokyo."), "{}", lines[4]);
}

#[test]
fn a_line_and_the_same_flags_print_the_same() {
    let settings = json!({
        "max_tokens": 30, "temperature": 4, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3,
        "presence_penalty": -0.5, "frequency_penalty": 0.7, "seed": 11, "logprobs": 2,
    });
    let mut flags = vec!["--prompt".into(), FRANCE.into(), "--json".into(), "--ignore-eos".into()];
    flags.extend(
        settings.as_object().unwrap().iter().map(|(name, value)| format!("--{}={value}", name.replace('_', "-"))),
    );
    flags.extend(["--logit-bias=9=3,8=-1".to_owned(), "--stop-token-ids=3,4".into()]);
    let expected = run("generate", TINY, &flags.iter().map(String::as_str).collect::<Vec<_>>()).json();

    let mut line = settings;
    line["prompt"] = FRANCE.into();
    line["logit_bias"] = json!({ "9": 3, "8": -1 });
    line["stop_token_ids"] = json!([3, 4]);
    let mut expected: Value = expected;
    expected["cached_tokens"] = 0.into();
    assert_eq!(run_file(TINY, jsonl([line]), &["--ignore-eos"]).1, [expected]);
}

#[test]
fn a_schema_comes_from_a_line_or_a_flag() {
    let input = jsonl([json!({ "prompt": FRANCE }), json!({ "prompt": FRANCE, "json_schema": { "const": "a" } })]);
    let (_, lines) = run_file(TINY, input, &["--json-schema", r#"{"type": "null"}"#]);
    assert_eq!([&lines[0]["text"], &lines[1]["text"]], ["null", "\"a\""]);
}

#[test]
fn a_line_takes_roles_and_an_empty_stop_as_the_server_does() {
    let chat = |role| json!([{ "role": role, "content": "Be brief." }, { "role": "user", "content": "Hi" }]);
    let lines = ["system", "developer", "User"].map(|role| json!({ "messages": chat(role), "max_tokens": 0 }));
    let input = jsonl(lines.into_iter().chain([json!({ "prompt": FRANCE, "stop": "" })]));
    let (_, lines) = run_file(TINY, input, &["--temperature", "0", "--stop", "."]);
    assert!(lines[0]["prompt_ids"].is_array() && lines[0]["prompt_ids"] == lines[1]["prompt_ids"]);
    assert!(lines[2]["error"].as_str().unwrap().contains(r#"`messages[0].role` is "User""#), "{}", lines[2]);
    assert_eq!(lines[3]["text"], " Paris.");
}

#[test]
fn a_bad_line_fails_alone() {
    let bad: [(&[u8], &str); 13] = [
        (b"{\"prompt\": \"\xFF\"}", "byte 13 is not valid UTF-8"),
        (br#"{"prompt": "a""#, "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b"{}", "needs one of"),
        (br#"{"promt": "a"}"#, r#"unknown field "promt""#),
        (br#"{"prompt": "a", "prompt_ids": [1]}"#, "only one of"),
        (br#"{"prompt": "a", "tools": [{}]}"#, "need `messages`"),
        (br#"{"prompt": "a", "temperature": "hot"}"#, "`temperature`: invalid type"),
        (br#"{"prompt": "a", "top_p": 2}"#, "top_p is 2"),
        (br#"{"prompt": "a", "logit_bias": {"x": 1}}"#, "`logit_bias"),
        (br#"{"prompt_ids": [1, -1]}"#, "`prompt_ids[1]`"),
        (br#"{"prompt_ids": [768]}"#, "token id 768"),
        (br#"{"messages": [{"content": "a"}]}"#, "`messages[0]`: a message needs a `role`"),
    ];
    let good = json!({ "prompt": FRANCE }).to_string();
    let mut input = format!("\u{FEFF}{good}\r\n\r\n \t\n").into_bytes();
    input.extend(bad.iter().flat_map(|(line, _)| [line, &b"\r\n"[..]].concat()));
    input.extend(good.bytes());
    let (run, lines) = run_file(TINY, input, &["--temperature", "0"]);
    assert!(
        run.status == Some(1) && run.stderr.contains("13 of 15 requests failed, first on line 4"),
        "{}",
        run.stderr
    );
    assert_eq!([&lines[0]["text"], &lines[14]["text"]], [" Paris."; 2]);
    for ((number, line), (_, expected)) in (4..).zip(&lines[1..]).zip(bad) {
        assert!(line["line"] == number && line["error"].as_str().unwrap().contains(expected), "{line}");
    }
}

#[test]
fn an_input_that_cannot_be_read_fails_before_the_load() {
    run("generate", "./absent", &["--input", "absent.jsonl"]).fails_with("cannot read absent.jsonl");
    run("generate", "./absent", &["--input", TINY]).fails_with("directory");
    run_file("./absent", b"\xFF\xFE{\0}\0", &[]).0.fails_with("UTF-16");
    assert_eq!(run_file(TINY, "\n", &[]).0.succeeds().stdout, "");
}

#[test]
fn more_lines_than_the_queue_holds_keep_their_order() {
    let prompt = |index: usize| json!([index / 700, index % 700]);
    let line = |index| json!({ "prompt_ids": prompt(index), "max_tokens": if index % 50 == 0 { 5 } else { 0 } });
    let (run, lines) = run_file(TINY, jsonl((0..5000).map(line)), &["--max-batch", "16", "--max-step-tokens", "7"]);
    run.succeeds();
    assert!(lines.iter().map(|line| line["prompt_ids"].clone()).eq((0..5000).map(prompt)));
}

#[test]
fn stdin_is_answered_line_by_line() {
    let mut command = command("generate", TINY, &["--input", "-", "--kv-blocks", "4", "--max-tokens", "1"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut stdin, stdout) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
    let (sender, answers) = mpsc::channel();
    std::thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
    for _ in 0..2 {
        writeln!(stdin, "{}", json!({ "prompt_ids": Vec::from_iter(0..130) })).unwrap();
        let answer: Value = serde_json::from_str(&answers.recv_timeout(Duration::from_secs(60)).unwrap()).unwrap();
        assert_eq!(answer["finish_reason"], "length");
    }
    drop(stdin);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_damaged_tokenizer_is_a_warning_for_token_ids() {
    let model = common::copy_of_tiny();
    fs::write(model.path().join("tokenizer.json"), "{").unwrap();
    let (ids_only, lines) = run_file(&model, jsonl([json!({ "prompt_ids": [5], "max_tokens": 1 })]), &[]);
    assert!(ids_only.succeeds().stderr.contains("not a valid tokenizer"));
    assert_eq!(lines[0]["text"], Value::Null);
    run("generate", &model, &["--prompt", FRANCE]).fails_with("not a valid tokenizer");
}

#[test]
fn every_command_takes_the_context_flags() {
    let yarn = r#"{"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 4096}"#;
    let golden = common::repository_path("test-data/golden/tiny-qwen3-moe.safetensors");
    let (prompt, golden) = (["--prompt", FRANCE], ["--golden", golden.to_str().unwrap()]);
    for (name, flags) in [
        ("generate", &prompt[..]),
        ("score", &prompt),
        ("chat", &[]),
        ("validate", &golden),
        ("validate", &["--against", "cpu"]),
    ] {
        let flags = [flags, &["--max-model-len", "8193", "--rope-scaling", yarn]].concat();
        run(name, TINY, &flags).fails_with("a context of 8192 tokens, not 8193");
    }
    run("score", TINY, &["--prompt", FRANCE, "--max-model-len", "8192", "--rope-scaling", yarn]).succeeds();
    run("generate", TINY, &["--prompt", FRANCE, "--kv-blocks", "1", "--max-tokens", "200"]).fails_with("cache has 1");
    for flags in [["--rope-scaling", "yarn"], ["--logprobs", "1"], ["--stop", ""], ["--input", "-"]] {
        assert_eq!(run("generate", TINY, &[prompt, flags].concat()).status, Some(2), "{flags:?}");
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_chat_case_renders_exactly() {
    let shared = common::repository_path("../shared/checkpoints");
    let mut cases: Vec<Value> = serde_json::from_slice(&fs::read(shared.join("chat-cases.json")).unwrap()).unwrap();
    assert!(!cases.is_empty());
    cases.sort_by_key(|case| case["template"].to_string());
    // The tiny tokenizer is byte-level, so different texts have different ids.
    let (model, tokenizer) = (common::copy_of_tiny(), Tokenizer::from_dir(TINY).unwrap());
    for cases in cases.chunk_by(|a, b| a["template"] == b["template"]) {
        let template = fs::read(shared.join(cases[0]["template"].as_str().unwrap())).unwrap();
        fs::write(model.path().join("chat_template.jinja"), template).unwrap();
        let line = |case: &Value| {
            json!({
                "messages": case["messages"], "tools": case["tools"], "chat_template_kwargs": case["kwargs"],
                "add_generation_prompt": case["add_generation_prompt"],
            })
        };
        let (run, lines) = run_file(&model, jsonl(cases.iter().map(line)), &["--max-tokens", "0"]);
        run.succeeds();
        assert_eq!(lines.len(), cases.len());
        for (case, line) in cases.iter().zip(lines) {
            let expected = tokenizer.encode_chat(case["expected"].as_str().unwrap()).unwrap();
            assert_eq!(line["prompt_ids"], json!(expected), "{}", case["name"]);
        }
    }
}
