//! The command on several devices: in one process, and in two with a launcher's variables set by hand.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::cli::{Run, command, run};
use crate::common::TINY;
use crate::ranks::{BOUND, free_port};

const FRANCE: [&str; 5] = ["--prompt", "The capital of France is", "--temperature", "0", "--json"];
const ENDLESS: [&str; 5] = ["--prompt", "The", "--ignore-eos", "--max-tokens", "4000"];

/// A process that does not outlive a failed test.
struct Process(Child);

impl Process {
    fn finish(&mut self) -> Run {
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < BOUND, "the process is still running");
            std::thread::sleep(Duration::from_millis(10));
        }
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        self.0.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        self.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Run { status: self.0.wait().unwrap().code(), stdout: String::from_utf8_lossy(&stdout).into(), stderr }
    }

    fn wait_for_output(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    }

    #[track_caller]
    fn ends_blaming(&mut self, rank: usize, reason: &str) {
        let Run { status, stderr, .. } = self.finish();
        assert_eq!(status, Some(1), "{stderr}");
        assert!(stderr.contains(&format!("rank {rank} failed: ")) && stderr.contains(reason), "{stderr}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn as_rank(mut command: Command, rank: usize, port: u16) -> Command {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2").env("MASTER_ADDR", "127.0.0.1");
    command.env("ASCEND_LLM_PORT", port.to_string()).env_remove("ASCEND_LLM_SECRET").env("ACL_CPU_THREADS", "1");
    command
}

fn start(subcommand: &str, flags: &[&str]) -> [Process; 2] {
    let port = free_port();
    [0, 1].map(|rank| {
        let mut command = as_rank(command(subcommand, TINY, flags), rank, port);
        Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    })
}

#[test]
fn threads_and_processes_give_one_devices_tokens() {
    let expected = run("generate", TINY, &FRANCE).json();
    for flags in [&["--tp", "2", "--deterministic"][..], &["--tensor-parallel-size", "4", "--expert-parallel"]] {
        assert_eq!(run("generate", TINY, &[&FRANCE, flags].concat()).json(), expected);
    }
    let [mut leader, mut follower] = start("generate", &FRANCE);
    assert_eq!(leader.finish().json(), expected);
    let Run { stdout, stderr, .. } = follower.finish().succeeds();
    assert_eq!((&*stdout, &*stderr), ("", ""));
}

#[test]
fn bench_runs_on_several_ranks() {
    let flags = ["--tp", "2", "--prompt-tokens", "8", "--new-tokens", "4", "--json"];
    assert!(run("bench", TINY, &flags).json().is_object());
}

#[test]
fn killing_either_process_in_mid_generation_ends_the_other() {
    for victim in [0, 1] {
        let mut job = start("generate", &ENDLESS);
        job[0].wait_for_output();
        job[victim].0.kill().unwrap();
        job[1 - victim].ends_blaming(victim, "connection closed");
    }
}

#[test]
fn a_rank_0_that_waits_for_input_ends_when_a_follower_is_killed() {
    let [mut leader, mut follower] = start("chat", &[]);
    let mut loaded = String::new();
    BufReader::with_capacity(1, leader.0.stderr.as_mut().unwrap()).read_line(&mut loaded).unwrap();
    assert!(loaded.starts_with("device: cpu and 1 more"), "{loaded}");
    follower.0.kill().unwrap();
    leader.ends_blaming(1, "connection closed");
}

/// A frozen process closes no socket, so the CPU device's collective waits for it as a card's does for a dead one.
#[test]
#[ignore = "waits out the heartbeat's time limit"]
fn a_frozen_process_ends_the_other() {
    let [mut leader, follower] = start("generate", &ENDLESS);
    leader.wait_for_output();
    assert!(Command::new("sh").args(["-c", &format!("kill -STOP {}", follower.0.id())]).status().unwrap().success());
    leader.ends_blaming(1, "silent");
}

#[test]
fn a_job_that_cannot_start_says_why() {
    run("generate", TINY, &["--prompt", "x", "--device", "npu:0,1", "--tp", "4"]).fails_with("2 devices are listed");
    let mut exposed = as_rank(command("generate", TINY, &FRANCE), 0, free_port());
    Run::from(exposed.env("MASTER_ADDR", "0.0.0.0").output().unwrap()).fails_with("set ASCEND_LLM_SECRET");
    for mut process in start("generate", &["--prompt", "x", "--tp", "4"]) {
        process.finish().fails_with("the launcher started 2 processes");
    }
}
