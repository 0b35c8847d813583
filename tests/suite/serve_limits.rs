//! What one client can cost the server and its other clients.

use std::io::Write;

use serde_json::{Value, json};

use crate::common::{TINY, eventually};
use crate::serve_client::Reply;
use crate::serve_fixture::{CHAT, Process, TEXT, command, counted, endless, with};

fn serve(flags: &[&str]) -> Process {
    Process::start(&mut command(TINY, &[&["--kv-blocks", "64"], flags].concat()))
}

#[test]
#[cfg(target_os = "linux")]
fn a_request_is_served_in_little_memory_or_refused_before_it_is_spent() {
    let server = serve(&["--max-batch", "2"]);
    let before = server.memory_kib("VmHWM:");
    let stops: Vec<_> = (0..256).map(|index| format!("{index:04}{}", "x".repeat(4092))).collect();
    let biases: serde_json::Map<_, _> = (0..700).map(|id| (id.to_string(), Value::from(-1))).collect();
    let many = |fields| with(with(endless(true), json!({"prompt": vec!["Hi"; 30], "n": 128})), fields);
    for (route, body, status) in [
        (TEXT, many(json!({"stop": stops})), 200),
        (TEXT, many(json!({"logprobs": 0})), 413),
        (TEXT, many(json!({"logit_bias": biases})), 413),
        (TEXT, many(json!({"prompt": vec![vec![1; 4000]; 30]})), 413),
        (CHAT, json!({"messages": [{"role": "user", "content": "Hi", "extra": vec![[0]; 300_000]}]}), 413),
    ] {
        assert_eq!(server.client.post(route, &body).status, status);
        server.client.wait_for_load(0, 0);
    }
    let grown = (server.memory_kib("VmHWM:") - before) >> 10;
    assert!(grown < 150, "{grown} MiB");
}

#[test]
fn json_within_a_string_and_what_an_answer_repeats_are_charged() {
    let server = serve(&[]);
    let text = format!(r#"{{"a": [{}0]}}"#, "[0],".repeat(100_000));
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": text}});
    let item = json!({"type": "function_call", "call_id": "1", "name": "f", "arguments": text});
    let long_tokens = vec!["</tool_call>".repeat(4000); 8];
    for (route, body) in [
        (CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [call]}]})),
        ("/v1/responses", json!({"input": [item]})),
        (TEXT, json!({"prompt": "Hi", "guided_json": text})),
        (TEXT, json!({"prompt": "Hi", "structured_outputs": {"json": text}})),
        (TEXT, json!({"prompt": long_tokens, "n": 128, "echo": true, "stream": true})),
        // Few enough values to parse, but not to keep as well.
        ("/v1/responses", json!({"input": "Hi", "max_output_tokens": 1, "metadata": vec![0; 530_000]})),
    ] {
        assert_eq!(server.client.post(route, &body).status, 413, "{:.99}", body.to_string());
    }
}

#[test]
fn a_pattern_is_measured_by_its_classes() {
    let server = serve(&[]);
    for (pattern, status) in
        [(r"\pL".repeat(5001), 400), (format!("(?i){}", "[a-z]".repeat(501)), 400), (r"(?i)[a-z]\w{6000}".into(), 200)]
    {
        for format in [
            json!({"regex": pattern}),
            json!({"json": {"type": "string", "pattern": pattern}}),
            json!({"json": {"type": "object", "patternProperties": {pattern.as_str(): {}}}}),
        ] {
            let body = json!({"prompt": "Hi", "max_tokens": 1, "structured_outputs": format});
            assert_eq!(server.client.post(TEXT, &body).status, status, "{:.99}", format.to_string());
        }
    }
}

#[test]
fn stalled_uploads_are_bounded_and_give_way() {
    const BYTES: usize = 4 << 20;
    let server = serve(&["--client-timeout", "600"]);
    let client = server.client;
    let upload = format!("POST {TEXT} HTTP/1.1\r\nContent-Length: {BYTES}\r\n\r\n{}", " ".repeat(BYTES - 1));
    let stall = |_| {
        let mut socket = client.connect();
        // A refused upload may be cut off.
        let _ = socket.write_all(upload.as_bytes());
        socket
    };
    let _stalled: Vec<_> = (0..60).map(stall).collect();
    let responses = |status| client.metric(&format!("http_responses_total{{status=\"{status}\"}}"));
    eventually("memory runs short", || responses(429) + responses(408) > 0.0);
    assert_eq!(client.post(TEXT, &counted(1, false)).status, 200);
    let large = with(counted(1, false), json!({"user": "x".repeat(BYTES / 2)}));
    eventually("a large request gets in", || client.post(TEXT, &large).status == 200);
}

#[test]
fn choices_that_have_ended_unread_hold_no_place() {
    // Every chunk repeats the model's name, so the stream is far more than the sockets buffer.
    let name = "x".repeat(100_000);
    let server =
        serve(&["--max-batch", "8", "--max-queue", "24", "--client-timeout", "600", "--served-model-name", &name]);
    let client = server.client;
    let filling = with(counted(10, true), json!({"n": 32}));
    let unread = client.post(TEXT, &filling);
    eventually("there is room again", || client.post(TEXT, &filling).status == 200);
    assert_eq!(unread.events().len(), 32 * 10);
}

#[test]
fn many_choices_leave_a_newcomer_room_and_end_with_their_client() {
    let server = serve(&["--max-batch", "4"]);
    let client = server.client;
    let mut crowd = client.send("POST /v1/completions", "", &with(endless(false), json!({"n": 20})).to_string());
    client.wait_for_load(3, 17);
    assert_eq!(client.post(TEXT, &counted(1, false)).status, 200);
    assert_eq!(client.finished("length"), 1);

    // Bytes after the body keep hyper from reading on to the end.
    crowd.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    client.wait_for_load(3, 17);
    drop(crowd);
    client.wait_for_load(0, 0);
    assert_eq!(client.finished("abort"), 20);
}

#[test]
fn a_cache_under_the_context_is_warned_of_and_advertised() {
    let server = Process::start(&mut command(TINY, &["--kv-blocks", "1"]));
    assert_eq!(server.client.get("/v1/models").json()["data"][0]["max_model_len"], 128);
    let filled = server.client.post(TEXT, &json!({"prompt": vec![1; 126], "max_tokens": 2, "ignore_eos": true}));
    assert_eq!(filled.json()["usage"]["total_tokens"], 128);
    server.terminate();
    let (_, log) = server.wait();
    assert!(log.contains("WARN") && log.contains("--max-model-len 128") && !log.contains('\x1b'), "{log}");
}

#[test]
fn the_limit_on_open_files_is_raised_and_reaching_it_is_logged() {
    for (limit, is_reached) in [("-Sn", false), ("-n", true)] {
        let inner = command(TINY, &["--kv-blocks", "32"]);
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} 40 && exec \"$@\""), "sh"]).arg(inner.get_program());
        let server = Process::start(shell.args(inner.get_args()));
        let ask = |_| server.client.send("GET /health", "", "");
        let mut sockets: Vec<_> = (0..60).map(ask).collect();
        if is_reached {
            eventually("no descriptor is left", || server.log().contains("open files"));
            sockets.drain(..59);
        }
        assert_eq!(Reply::read(sockets.pop().unwrap()).status, 200);
    }
}
