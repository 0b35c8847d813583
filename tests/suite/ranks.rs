//! One engine on several devices of one process, tied by channels or by sockets on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use acl_cpu::{Instance, Options};
use ascend_llm::acl::{DType, Device, Stream, Tensor};
use ascend_llm::{Completion, Engine, EngineBuilder, Error, Launch, Request};

use crate::common::{self, TINY};

/// How soon every rank must know of a failure.
pub const BOUND: Duration = Duration::from_secs(30);
const SECRET: &str = "a secret of the test's own";

fn group_with(ranks: usize, options: Options) -> (Instance, Vec<Device>) {
    let instance = Instance::new(options.devices(ranks).memory(ranks * (128 << 20)));
    let devices = (0..ranks).map(|index| Device::on_cpu_index(&instance, index).unwrap()).collect();
    (instance, devices)
}

fn group(ranks: usize) -> (Instance, Vec<Device>) {
    group_with(ranks, common::strict_options())
}

fn builder(devices: &[Device]) -> EngineBuilder {
    Engine::builder(TINY).on_devices(devices.to_vec()).max_model_len(256).max_batch(12).max_step_tokens(24)
}

fn capital(engine: &Engine) -> ascend_llm::Result<String> {
    Ok(engine.submit(Request::text("The capital of France is").temperature(0.0))?.wait()?.text)
}

/// Takes all of a device's free memory but `spare` bytes.
fn crowd(device: &Device, spare: usize) -> Vec<Tensor> {
    let stream = Stream::new(device).unwrap();
    let mut taken = Vec::new();
    for bytes in [1 << 20, 1 << 14, 1 << 8] {
        let take = |_| Tensor::resident(&stream, &[bytes], DType::U8).ok();
        taken.extend((0..).take_while(|_| device.memory().unwrap().free > spare).map_while(take));
    }
    taken
}

#[track_caller]
fn assert_blames(error: &Error, culprit: usize, reason: &str) {
    match error {
        Error::EngineStopped { cause, .. } => assert_blames(cause, culprit, reason),
        _ => assert!(
            matches!(error, Error::RankFailed { rank, cause, .. } if *rank == culprit && cause.contains(reason)),
            "{error}"
        ),
    }
}

/// Eleven at once, so that prompts are chunked beside decoding ones and a graph is padded.
fn complete_all(engine: &Engine) -> Vec<Completion> {
    let prompts = ["The capital of France is", "The capital of Japan is", "One two three", "The", "Once upon a time"];
    let submit = |(index, &prompt): (usize, &&str)| {
        engine
            .submit(Request::text(prompt).temperature(0.0).max_tokens(8 + index).ignore_eos(true).logprobs(2))
            .unwrap()
    };
    let running: Vec<_> = prompts.iter().cycle().take(11).enumerate().map(submit).collect();
    running.into_iter().map(|generation| generation.wait().unwrap()).collect()
}

#[test]
fn every_layout_gives_one_devices_tokens_up_to_ties() {
    let alone = builder(&group(1).1).build().unwrap();
    let text = "The capital of France is Paris. ".repeat(6);
    let (expected, expected_score) = (complete_all(&alone), alone.score(Request::text(&text)).unwrap());
    for (ranks, expert_parallel) in [(2, false), (2, true), (4, false), (4, true)] {
        for eager in [false, true] {
            let layout = format!("{ranks} ranks, expert_parallel {expert_parallel}, eager {eager}");
            let (instance, devices) = group(ranks);
            let engine = builder(&devices).expert_parallel(expert_parallel).eager(eager).build().unwrap();
            assert_eq!(engine.ranks(), ranks);
            for (got, expected) in complete_all(&engine).iter().zip(&expected) {
                assert_eq!(got.token_ids.len(), expected.token_ids.len());
                if let Some(at) = got.token_ids.iter().zip(&expected.token_ids).position(|(a, b)| a != b) {
                    // Two bf16 steps of a logit between 8 and 16.
                    let top = &expected.logprobs[at].top;
                    assert!(top[0].1 - top[1].1 <= 0.126, "{layout}: token {at} differs, and {top:?} is no tie");
                }
            }
            let score = engine.score(Request::text(&text)).unwrap();
            assert!(common::relative_l2(&score.logprobs, &expected_score.logprobs) < 0.02, "{layout}");
            drop(engine);
            let can_replay = !eager && !matches!(std::env::var("ACL_CPU_PROFILE").as_deref(), Ok("8.1"));
            assert_eq!(instance.counters().graph_replays > 0, can_replay, "{layout}");
            assert_eq!((instance.leaks(), instance.violations()), (vec![], vec![]), "{layout}");
        }
    }
}

#[test]
fn drafts_and_cached_prefixes_reach_the_followers() {
    let request = || Request::text("The capital of France is Paris. ".repeat(20)).temperature(0.0).max_tokens(12);
    let run = |ranks| {
        let engine = builder(&group(ranks).1).speculate(3).build().unwrap();
        [(); 2].map(|()| engine.submit(request().ignore_eos(true)).unwrap().wait().unwrap())
    };
    let ([expected, _], [first, second]) = (run(1), run(2));
    assert_eq!((&first.token_ids, &second.token_ids), (&expected.token_ids, &expected.token_ids));
    assert_eq!(second.cached_tokens, 128);
}

#[test]
fn a_layout_that_cannot_work_is_refused() {
    let (_, devices) = group(3);
    let refusal = |builder: EngineBuilder| builder.build().unwrap_err().to_string();
    assert!(refusal(builder(&devices)).contains('3'));
    assert!(refusal(builder(&devices).tensor_parallel(2)).contains("3 open devices were given for 2"));
    assert!(refusal(builder(&devices).tensor_parallel(0)).contains("tensor_parallel is 0"));
    assert!(refusal(builder(&[devices[0].clone(), devices[0].clone()])).contains("each needs its own"));
    assert!(refusal(builder(&[])).contains("0 open devices"));
}

#[test]
fn the_cache_is_that_of_the_rank_with_least_room() {
    let blocks = |spare| {
        let (_, devices) = group(2);
        let _crowd = crowd(&devices[1], spare);
        builder(&devices).max_batch(256).max_step_tokens(256).memory_utilization(0.5).build().unwrap().kv_blocks()
    };
    assert!(4 * blocks(32 << 20) < blocks(usize::MAX));
}

#[test]
fn a_rank_that_fails_to_load_is_named_and_cuts_the_others_loading_short() {
    let (_, devices) = group(4);
    let _crowd = crowd(&devices[2], 1 << 17);
    let (failure, failed) = mpsc::channel();
    let (progress, shares) = mpsc::channel();
    let builder = builder(&devices).on_rank_failure(move |_| failure.send(()).unwrap());
    let builder = builder.on_load_progress(move |done, total| {
        let _ = failed.recv();
        progress.send(done as f64 / total as f64).unwrap();
    });
    assert_blames(&builder.build().unwrap_err(), 2, "");
    assert!(shares.iter().all(|share| share < 0.5));
}

#[test]
fn a_rank_that_fails_in_a_step_is_named() {
    for culprit in [0, 1] {
        let (_, devices) = group(2);
        let engine = builder(&devices).build().unwrap();
        let (_crowd, start) = (crowd(&devices[culprit], 0), Instant::now());
        assert_blames(&capital(&engine).unwrap_err(), culprit, "memory");
        assert_blames(&engine.health().unwrap_err(), culprit, "memory");
        drop(engine);
        assert!(start.elapsed() < BOUND);
    }
}

/// The CPU device's collectives notice a destroyed communicator, and a card's do not. So the culprit keeps its own here.
#[test]
fn a_rank_that_fails_and_stays_does_not_hold_up_rank_0() {
    let (_, devices) = group(2);
    let (release, released) = mpsc::channel::<()>();
    let engine = builder(&devices).on_rank_failure(move |_| _ = released.recv_timeout(BOUND)).build().unwrap();
    let (_crowd, start) = (crowd(&devices[1], 0), Instant::now());
    assert_blames(&capital(&engine).unwrap_err(), 1, "memory");
    assert!(start.elapsed() < BOUND);
    drop(release);
}

#[test]
fn neither_slow_loading_nor_idling_meets_a_collectives_time_out() {
    let time_out = Duration::from_secs(3);
    let (_, devices) = group_with(2, common::strict_options().strict(false).collective_timeout(time_out));
    let mut delay = Some(time_out + Duration::from_secs(1));
    let engine = builder(&devices).on_load_progress(move |_, _| delay.take().into_iter().for_each(sleep));
    let engine = engine.build().unwrap();
    assert_eq!(capital(&engine).unwrap(), " Paris.");
    sleep(time_out + Duration::from_secs(1));
    assert_eq!(capital(&engine).unwrap(), " Paris.");
}

/// A port on loopback that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

struct Job {
    devices: Vec<Device>,
    port: u16,
}

impl Job {
    fn new(ranks: usize) -> Self {
        Self { devices: group(ranks).1, port: free_port() }
    }

    fn launch(&self, rank: usize) -> Launch {
        Launch::new(rank, self.devices.len(), "127.0.0.1", self.port).secret(SECRET).join_timeout(BOUND)
    }

    fn rank(&self, rank: usize) -> EngineBuilder {
        builder(&self.devices[rank..=rank]).launch(self.launch(rank))
    }

    fn lead(&self) -> JoinHandle<ascend_llm::Result<Engine>> {
        let builder = self.rank(0);
        thread::spawn(|| builder.build())
    }
}

fn follow(builder: EngineBuilder) -> JoinHandle<ascend_llm::Result<()>> {
    thread::spawn(|| builder.follow())
}

#[test]
fn strangers_are_turned_away_and_the_job_goes_on() {
    let job = Job::new(2);
    let leader = job.lead();
    let refusal = |launch| {
        // One that is admitted follows for as long as the job lasts.
        let stranger = job.rank(1).launch(launch);
        common::within(BOUND, "a stranger", || stranger.follow()).unwrap_err().to_string()
    };
    assert!(refusal(job.launch(1).secret("another secret, as long")).contains("the secrets differ"));
    assert!(refusal(Launch::new(1, 2, "127.0.0.1", job.port)).contains("the secrets differ"));
    assert!(refusal(Launch::new(1, 4, "127.0.0.1", job.port).secret(SECRET)).contains("does not have 4 ranks"));

    let connect = || TcpStream::connect(("127.0.0.1", job.port)).unwrap();
    let _silent: Vec<_> = (0..20).map(|_| connect()).collect();
    let (mut talkative, mut heard) = (connect(), Vec::new());
    talkative.set_read_timeout(Some(BOUND)).unwrap();
    talkative.write_all(&[b'?'; 72]).unwrap();
    talkative.read_to_end(&mut heard).unwrap();
    assert_eq!(heard[48..], [1; 33], "a greeting, then a refusal with no proof in it");

    let follower = follow(job.rank(1));
    assert_eq!(capital(&leader.join().unwrap().unwrap()).unwrap(), " Paris.");
    follower.join().unwrap().unwrap();
}

#[test]
fn a_second_claim_to_a_rank_is_refused() {
    let job = Job::new(4);
    let (leader, mut followers) = (job.lead(), vec![follow(job.rank(1)), follow(job.rank(1))]);
    while !followers.iter().any(JoinHandle::is_finished) {
        sleep(Duration::from_millis(5));
    }
    let refused = followers.remove(usize::from(!followers[0].is_finished())).join().unwrap().unwrap_err();
    assert!(refused.to_string().contains("already joined as rank 1"), "{refused}");
    followers.extend([2, 3].map(|rank| follow(job.rank(rank))));
    assert_eq!(capital(&leader.join().unwrap().unwrap()).unwrap(), " Paris.");
    followers.into_iter().for_each(|follower| follower.join().unwrap().unwrap());
}

#[test]
fn a_follower_does_not_trust_a_rank_0_without_the_secret() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job { port: listener.local_addr().unwrap().port(), ..Job::new(2) };
    let follower = follow(job.rank(1));
    let (mut socket, mut reply) = (listener.accept().unwrap().0, [0; 72]);
    socket.write_all(&[&b"ascend-llm ranks"[..], &[7; 32]].concat()).unwrap();
    socket.read_exact(&mut reply).unwrap();
    assert!(!reply.windows(8).any(|part| SECRET.as_bytes().starts_with(part)));
    // Admitted, with the follower's own proof for rank 0's.
    socket.write_all(&[&[0], &reply[40..]].concat()).unwrap();
    assert!(follower.join().unwrap().unwrap_err().to_string().contains("the secrets differ"));
    assert!(!format!("{:?}", job.launch(1)).contains(SECRET));
}

#[test]
fn a_rank_with_another_model_or_setting_ends_the_job_on_all() {
    let tuned = common::copy_of_tiny();
    let path = tuned.path().join("model.safetensors");
    let mut weights = std::fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    weights[data] ^= 1;
    std::fs::write(path, weights).unwrap();

    for (model, eager, reason) in [
        (tuned.path(), false, "weights' fingerprint"),
        (TINY.as_ref(), true, "its eager is true, but rank 0's is false"),
        ("/no/such/model".as_ref(), false, "/no/such/model"),
    ] {
        let job = Job::new(4);
        let odd = Engine::builder(model).on_device(job.devices[2].clone()).launch(job.launch(2));
        let followers = [job.rank(1), odd.max_model_len(256).eager(eager), job.rank(3)].map(follow);
        assert_blames(&job.rank(0).build().unwrap_err(), 2, reason);
        followers.into_iter().for_each(|follower| assert_blames(&follower.join().unwrap().unwrap_err(), 2, reason));
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let job = Job::new(2);
    let hurried = |rank| job.rank(rank).launch(job.launch(rank).join_timeout(Duration::from_millis(200)));
    assert_blames(&hurried(0).build().unwrap_err(), 1, "did not join");
    assert!(hurried(1).follow().unwrap_err().to_string().contains("cannot join rank 0"));
    assert!(job.rank(1).build().unwrap_err().to_string().contains("must call follow"));
    assert!(job.rank(0).follow().unwrap_err().to_string().contains("call build"));
}
