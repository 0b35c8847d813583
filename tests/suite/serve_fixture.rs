//! A server to test, in this process or as the command.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ascend_llm::serve::Server;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::cli;
use crate::serve_client::{Client, Reply};

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

/// Serves until the runtime is dropped.
pub fn start(server: Server) -> (Client, Runtime) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let client = Client(listener.local_addr().unwrap());
    runtime.spawn(server.run(listener, std::future::pending()));
    (client, runtime)
}

/// `ascend-llm serve` on a free port, which is killed when dropped.
pub struct Process {
    pub client: Client,
    child: Child,
    stderr: BufReader<ChildStderr>,
    log: String,
}

pub fn command(model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = cli::command("serve", model, flags);
    command.args(["--threads", "1"]).env_remove("ASCEND_LLM_API_KEY").env_remove("VLLM_API_KEY");
    command
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !log.contains(" at http://") {
            assert_ne!(stderr.read_line(&mut log).unwrap(), 0, "{log}");
        }
        let address = log.rsplit_once("http://").unwrap().1.trim().parse().unwrap();
        Self { client: Client(address), child, stderr, log }
    }

    pub fn terminate(&self) {
        let kill = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Its exit status, and all that it logged.
    pub fn wait(mut self) -> (Option<i32>, String) {
        eventually("the server exits", || self.child.try_wait().unwrap().is_some());
        self.stderr.read_to_string(&mut self.log).unwrap();
        (self.child.wait().unwrap().code(), self.log.clone())
    }

    #[cfg(target_os = "linux")]
    pub fn resident_kib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Client {
    pub fn get(self, path: &str) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), "", ""))
    }

    /// 0 for a label that has not been counted yet.
    pub fn metric(self, name: &str) -> f64 {
        let (page, prefix) = (self.get("/metrics").text(), format!("ascend_llm_{name} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
        assert!(value.is_some() || name.contains('{'), "no {name} in {page}");
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    pub fn finished(self, reason: &str) -> usize {
        self.metric(&format!("requests_finished_total{{reason=\"{reason}\"}}")) as usize
    }

    pub fn wait_for_load(self, running: usize, waiting: usize) {
        eventually(&format!("{running} run and {waiting} wait"), || {
            self.metric("num_requests_running") == running as f64
                && self.metric("num_requests_waiting") == waiting as f64
        });
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// A completion of exactly this many tokens.
pub fn counted(tokens: usize, stream: bool) -> Value {
    let shape = json!({"ignore_eos": true, "return_token_ids": true, "temperature": 0});
    with(shape, json!({"prompt": "The capital of France is", "max_tokens": tokens, "stream": stream}))
}

/// A completion that outlasts any test's interest in it.
pub fn endless(stream: bool) -> Value {
    counted(4000, stream)
}
