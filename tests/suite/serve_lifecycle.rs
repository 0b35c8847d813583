//! The server under load, with clients that leave or stall, when the device fails, and when it starts and stops.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use ascend_llm::Engine;
use ascend_llm::serve::Server;
use serde_json::{Value, json};

use crate::cli::Run;
use crate::common::{self, TINY};
use crate::serve_client::{Client, Reply};
use crate::serve_fixture::{Process, TEXT, command, counted, endless, eventually, start, with};

fn send(client: Client, body: &Value) -> TcpStream {
    client.send("POST /v1/completions", "", &body.to_string())
}

fn token_count(events: &[Value]) -> usize {
    events.iter().map(|event| event["choices"][0]["token_ids"].as_array().unwrap().len()).sum()
}

#[test]
fn a_full_queue_is_a_429_and_a_client_that_leaves_makes_room() {
    let server = Process::start(&mut command(TINY, &["--max-num-seqs", "1", "--max-queue", "2"]));
    let client = server.client;
    let running = send(client, &endless(false));
    client.wait_for_load(1, 0);
    let queued = send(client, &endless(false));
    client.wait_for_load(1, 1);

    let two = client.post(TEXT, &with(endless(true), json!({"n": 2})));
    assert!(two.status == 429 && two.head.contains("retry-after"));
    let queued_stream = client.post(TEXT, &endless(true));
    assert_eq!(queued_stream.status, 200, "the refused request kept a place");
    assert_eq!(client.post(TEXT, &endless(false)).json()["error"]["code"], "rate_limit_exceeded");

    client.wait_for_load(1, 2);
    drop((queued, queued_stream));
    client.wait_for_load(1, 0);
    drop(running);
    client.wait_for_load(0, 0);
    assert_eq!((client.finished("abort"), client.finished("length")), (3, 0));
    assert_eq!(client.metric("kv_cache_used_blocks"), 0.0);
    assert_eq!(client.post(TEXT, &with(counted(1, false), json!({"n": 3}))).status, 200);
}

#[test]
#[cfg(target_os = "linux")]
fn a_crowd_of_which_a_third_hangs_up_leaves_nothing_behind() {
    const CLIENTS: usize = 256;
    const TOKENS: usize = 3;
    /// What each request gives the server to hold, so that a leak of requests shows.
    const BALLAST_KIB: usize = 16;

    let flags = ["--max-batch", "16", "--max-queue", "80", "--kv-blocks", "16", "--max-model-len", "2048"];
    let server = Process::start(&mut command(TINY, &flags));
    let client = server.client;
    let ballast = json!({"stop": vec!["#".repeat(1024); BALLAST_KIB]});
    let together = std::sync::Barrier::new(CLIENTS);
    let visit = |index: usize| {
        let body =
            with([endless(true), counted(TOKENS, true), counted(TOKENS, false)][index % 3].clone(), ballast.clone());
        together.wait();
        let mut reply = client.post(TEXT, &body);
        match (reply.status, index % 3) {
            (429, _) => return "refused",
            (200, 0) => return reply.event().filter(|event| event["error"].is_null()).map(|_| "hung up").unwrap(),
            (200, 1) => {
                let events = reply.events();
                assert_eq!(token_count(&events), TOKENS);
                assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], "length");
            }
            (200, _) => assert_eq!(token_count(&[reply.json()]), TOKENS),
            (status, _) => panic!("{status}: {}", reply.text()),
        }
        "complete"
    };
    let (mut outcomes, mut memory) = (Vec::new(), Vec::new());
    // Allocators keep the most that any round has needed, so memory rises before it levels off. With a leak it would
    // not: this allows three rounds a third of a KiB for each request.
    let is_flat = |memory: &[usize]| matches!(*memory, [.., before, _, _, now] if now < before + CLIENTS);
    while !is_flat(&memory) {
        assert!(memory.len() < 100, "memory keeps growing; KiB after each round: {memory:?}");
        std::thread::scope(|scope| {
            let visits: Vec<_> = (0..CLIENTS).map(|index| scope.spawn(move || visit(index))).collect();
            outcomes.extend(visits.into_iter().map(|visit| visit.join().unwrap()));
        });
        client.wait_for_load(0, 0);
        assert_eq!(client.metric("kv_cache_used_blocks"), 0.0);
        memory.push(server.resident_kib());
    }
    let [complete, hung_up, refused] =
        ["complete", "hung up", "refused"].map(|kind| outcomes.iter().filter(|&&outcome| outcome == kind).count());
    println!("{complete} complete, {hung_up} hung up, {refused} refused; KiB after each round: {memory:?}");
    assert!(complete > 0 && hung_up > 0);
    assert_eq!((client.finished("length"), client.finished("abort")), (complete, hung_up));
}

#[test]
fn sigterm_lets_open_requests_end_and_logs_no_secret() {
    let mut command = command(TINY, &["--max-batch", "1", "--drain-timeout", "600", "--client-timeout", "600"]);
    let server = Process::start(command.env("VLLM_API_KEY", "sesame"));
    let client = server.client;
    assert_eq!(client.post(TEXT, &counted(1, false)).status, 401);
    let send = |body: Value| client.send("POST /v1/completions", "Authorization: Bearer sesame\r\n", &body.to_string());
    let _idle = client.connect();
    let blocker = send(endless(false));
    client.wait_for_load(1, 0);
    let (streamed, plain) = (send(counted(20, true)), send(counted(20, false)));
    client.wait_for_load(1, 2);

    server.terminate();
    eventually("the port closes", || TcpStream::connect(client.0).is_err());
    drop(blocker);
    assert_eq!([token_count(&Reply::read(streamed).events()), token_count(&[Reply::read(plain).json()])], [20, 20]);
    let (status, log) = server.wait();
    assert!(status == Some(0) && !log.contains("sesame") && !log.contains("France"), "{status:?}: {log}");
}

#[test]
fn requests_that_outlast_the_drain_are_told_so() {
    let server = Process::start(&mut command(TINY, &["--max-batch", "1", "--drain-timeout", "0"]));
    let mut stalled = server.client.connect();
    stalled.write_all(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").unwrap();
    let (streamed, plain) = (send(server.client, &endless(true)), send(server.client, &endless(false)));
    server.client.wait_for_load(1, 1);
    server.terminate();
    assert_eq!(Reply::read(streamed).events().last().unwrap()["error"]["type"], "server_error");
    assert_eq!(Reply::read(plain).status, 503);
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn a_client_that_stalls_loses_its_connection() {
    let device = common::device();
    let engine = Engine::builder(TINY).on_device(device.clone()).max_batch(1).build().unwrap();
    let (client, _runtime) = start(Server::new(engine).client_timeout(Duration::from_millis(500)));
    let stalls = [
        ("", ""),
        ("GET /health HT", ""),
        ("GET /health HTTP/1.1\r\n\r\n", "HTTP/1.1 200"),
        ("POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{", "HTTP/1.1 408"),
    ];
    let sockets = stalls.map(|(sent, expected)| {
        let mut socket = client.connect();
        socket.write_all(sent.as_bytes()).unwrap();
        (socket, expected)
    });
    for (mut socket, expected) in sockets {
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(expected), "{answer}");
    }
}

#[test]
fn a_device_fault_fails_the_open_requests_and_health() {
    let device = common::cpu_device(common::strict_options().memory(64 << 20));
    let engine = Engine::builder(TINY).on_device(device.clone()).max_batch(1).kv_blocks(32).max_step_tokens(256);
    let (client, _runtime) = start(Server::new(engine.build().unwrap()));
    assert_eq!(client.get("/health").status, 200);
    let inject = |fault| device.cpu.as_ref().unwrap().inject(fault).unwrap();

    // A refusal is one request's bad luck.
    inject(acl_cpu::Fault::call("aclnnSwiGlu"));
    assert_eq!([client.post(TEXT, &counted(1, false)).status, client.get("/health").status], [503, 200]);

    let streamed = send(client, &endless(true));
    client.wait_for_load(1, 0);
    let plain = send(client, &endless(false));
    client.wait_for_load(1, 1);
    inject(acl_cpu::Fault::task("aclnnSwiGlu"));
    let error = Reply::read(streamed).events().pop().unwrap();
    assert!(error["error"]["message"].as_str().unwrap().contains("injected"), "{error}");
    assert_eq!(Reply::read(plain).status, 503);
    assert_eq!([client.get("/health").status, client.post(TEXT, &counted(1, true)).status], [503, 503]);
}

#[test]
fn a_taken_port_or_an_empty_key_shows_before_the_load() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let run =
        |flags: &[&str], key| Run::from(command("./absent", flags).env("ASCEND_LLM_API_KEY", key).output().unwrap());
    for (run, cause) in
        [(run(&["--port", &port], "sesame"), "in use"), (run(&["--port", "0"], ""), "ASCEND_LLM_API_KEY is empty")]
    {
        assert!(run.status == Some(1) && run.stderr.contains(cause), "{}", run.stderr);
    }
    assert!(!run(&["--help"], "sesame").succeeds().stdout.contains("sesame"));
}
