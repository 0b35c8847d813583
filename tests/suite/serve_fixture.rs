//! A server to test, in this process or as the command.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use ascend_llm::serve::Server;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::cli;
pub use crate::common::eventually;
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
    /// A file, since a pipe that filled would stop the server.
    log: tempfile::NamedTempFile,
}

pub fn command(model: impl AsRef<Path>, flags: &[&str]) -> Command {
    let mut command = cli::command("serve", model, flags);
    command.args(["--threads", "1"]).env_remove("ASCEND_LLM_API_KEY").env_remove("VLLM_API_KEY");
    command
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut child = command.args(["--port", "0"]).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut address = None;
        eventually("the server listens", || {
            let text = fs::read_to_string(&log).unwrap();
            assert!(child.try_wait().unwrap().is_none(), "{text}");
            address = text.split_once(" at http://").and_then(|(_, rest)| rest.split_once('\n')?.0.parse().ok());
            address.is_some()
        });
        Self { client: Client(address.unwrap()), child, log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn terminate(&self) {
        terminate(&self.child);
    }

    /// Its exit status, and all that it logged.
    pub fn wait(mut self) -> (Option<i32>, String) {
        eventually("the server exits", || self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap().code(), self.log())
    }

    #[cfg(target_os = "linux")]
    pub fn resident_kib(&self) -> usize {
        self.memory_kib("VmRSS:")
    }

    #[cfg(target_os = "linux")]
    pub fn memory_kib(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

pub fn terminate(child: &Child) {
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap().success());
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
