//! Running the server in vLLM's place: its command line, dashboards, logs and signals.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::cli::Run;
use crate::cli_ranks::as_rank;
use crate::common::{TINY, eventually};
use crate::ranks::free_port;
use crate::serve_client::Reply;
use crate::serve_fixture::{CHAT, Process, TEXT, command, counted, terminate, with};

fn vllm(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ascend-llm"));
    command.args(["serve", TINY, "--device", "cpu", "--threads", "1"]).args(flags.split_whitespace());
    command
}

#[test]
fn vllms_command_line_starts_replicas_that_a_dashboard_can_read() {
    let flags = r#"--served_model_name a"b c --trust-remote-code --max-model-len 1k --max-num-seqs 2 -dp 2 -tp 2
        --gpu-memory-utilization 0.5 --default-chat-template-kwargs {"enable_thinking":false}"#;
    let server = Process::start(&mut vllm(flags));
    let client = server.client;
    let models = client.get("/v1/models").json();
    assert_eq!([&models["data"][0]["id"], &models["data"][1]["id"]], ["a\"b", "c"]);
    assert_eq!(models["data"][0]["max_model_len"], 1000);
    let ask = |fields| {
        let question = json!({"model": "c", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3});
        let body = with(with(question, json!({"ignore_eos": true})), fields);
        client.post(CHAT, &body).json()["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    // Without thinking, the prompt ends in an empty block of it.
    let prompts = [ask(json!({})), ask(json!({"chat_template_kwargs": {"enable_thinking": true}}))];
    assert!(prompts[0] > prompts[1]);

    let page = client.get("/metrics").text();
    for (engine, prompt) in prompts.into_iter().enumerate() {
        let labels = format!(r#"engine="{engine}",model_name="a\"b""#);
        for line in [
            format!("vllm:prompt_tokens_total{{{labels}}} {prompt}"),
            format!("vllm:generation_tokens_total{{{labels}}} 3"),
            format!("vllm:request_success_total{{{labels},finished_reason=\"length\"}} 1"),
            format!("vllm:inter_token_latency_seconds_count{{{labels}}} 2"),
            format!("vllm:request_queue_time_seconds_count{{{labels}}} 1"),
            format!("ascend_llm_engine_up{{engine=\"{engine}\"}} 1"),
        ] {
            assert!(page.lines().any(|found| found == line), "no {line} in {page}");
        }
    }
}

#[test]
fn what_is_lacking_is_named_at_once_and_a_template_can_be_replaced() {
    let refused = Run::from(vllm("--enable-lora -pp 2").output().unwrap());
    assert!(refused.status == Some(2) && refused.stderr.contains("LoRA") && refused.stderr.contains("pipeline"));

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "The capital of {{ messages[0].content }} is").unwrap();
    let server = Process::start(vllm("--kv-blocks 32 --chat-template").arg(file.path()));
    let question = json!({"messages": [{"role": "user", "content": "France"}], "max_tokens": 1});
    assert_eq!(server.client.post(CHAT, &question).json()["usage"]["prompt_tokens"], 5);
}

#[test]
fn each_request_has_an_id_and_a_line_without_its_text() {
    for (level, lines) in [("info", 4), ("warn", 0)] {
        let server =
            Process::start(&mut command(TINY, &["--kv-blocks", "32", "--log-level", level, "--api-key", "sesame"]));
        let post = |id: &str, body: serde_json::Value| {
            let headers = format!("X-Request-Id: {id}\r\nx-api-key: sesame\r\n");
            Reply::read(server.client.send("POST /v1/completions", &headers, &body.to_string()))
        };
        let streamed = post("job-7", counted(2, true));
        assert!(streamed.head.contains("x-request-id: job-7\r\n"));
        streamed.events();
        let refused = post("a status=200", with(counted(1, false), json!({"top_k": "France"})));
        assert!(refused.status == 400 && refused.head.contains("x-request-id: ") && !refused.head.contains("status="));
        assert_eq!([server.client.post(TEXT, &json!({})).status, server.client.get("/v2?France").status], [401, 404]);

        server.terminate();
        let (_, log) = server.wait();
        assert!(log.matches(" id=").count() == lines && !log.contains("France") && !log.contains("sesame"), "{log}");
        let facts = "status=200 prompt_tokens=5 cached_tokens=0 output_tokens=2 finish=length first_token_ms=";
        assert_eq!(log.lines().any(|line| line.contains("id=job-7") && line.contains(facts)), lines > 0, "{log}");
    }
}

#[test]
fn tenants_share_no_cached_tokens() {
    let server = Process::start(&mut command(TINY, &["--kv-blocks", "32"]));
    let post = |salt| server.client.post(TEXT, &json!({"prompt": vec![1; 130], "max_tokens": 1, "cache_salt": salt}));
    let cached =
        ["a", "b", "a"].map(|salt| post(salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"].clone());
    assert_eq!((cached, post("").status), ([0, 0, 128].map(Into::into), 400));
}

/// An exit status shows that the signal was handled, which a container's first process needs to get it at all.
#[test]
fn a_signal_ends_a_server_that_is_still_starting() {
    let port = free_port();
    let mut leader = as_rank(command(TINY, &["--port", "0"]), 0, port).stderr(Stdio::null()).spawn().unwrap();
    eventually("rank 0 waits for rank 1", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok_and(|mut socket| socket.read_exact(&mut [0]).is_ok())
    });
    terminate(&leader);
    assert_eq!(leader.wait().unwrap().code(), Some(143));
}

#[test]
fn a_signal_to_every_rank_lets_open_requests_end() {
    let (port, flags) = (free_port(), ["--kv-blocks", "32", "--drain-timeout", "600"]);
    let mut follower = as_rank(command(TINY, &flags), 1, port).stderr(Stdio::null()).spawn().unwrap();
    let leader = Process::start(&mut as_rank(command(TINY, &flags), 0, port));
    terminate(&follower);
    let stream = leader.client.post(TEXT, &counted(50, true));
    leader.terminate();
    assert_eq!(stream.events().last().unwrap()["choices"][0]["finish_reason"], "length");
    assert_eq!((leader.wait().0, follower.wait().unwrap().code()), (Some(0), Some(0)));
}
