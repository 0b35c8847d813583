//! Several engines behind one `submit`, and prefixes that are kept apart.

use ascend_llm::{Engine, Error, Replicas, Request};

use crate::common::{self, TINY, eventually};

/// A prompt of one whole cache block and a little more.
fn prompt(token: u32) -> Request {
    Request::ids(vec![token; 130]).max_tokens(1)
}

fn cached(replicas: &Replicas, request: Request) -> usize {
    replicas.submit(request).unwrap().wait().unwrap().cached_tokens
}

#[test]
fn a_prompt_finds_its_prefix_again_only_under_the_same_salt() {
    common::with_cpu_devices(common::strict_options(), 4, |devices, _| {
        let builder = || Engine::builder(TINY).on_devices(devices.to_vec()).max_batch(2).kv_blocks(8);
        let replicas = Replicas::build(2, builder).unwrap();
        assert_eq!(replicas.engines().iter().map(Engine::ranks).collect::<Vec<_>>(), [2, 2]);
        assert_eq!([1, 2, 2, 1].map(|token| cached(&replicas, prompt(token))), [0, 0, 128, 128]);
        assert!(replicas.engines().iter().all(|engine| engine.stats().prefix_queried_tokens == 260));
        assert_eq!(["a", "b", "a"].map(|salt| cached(&replicas, prompt(1).cache_salt(salt))), [0, 0, 128]);

        let message = Replicas::build(3, builder).unwrap_err().to_string();
        assert!(message.contains("4 open devices"), "{message}");
    });
}

#[test]
fn requests_fill_every_replica_and_pass_by_one_that_has_failed() {
    common::with_cpu_devices(common::strict_options(), 2, |devices, cpu| {
        let builder = || Engine::builder(TINY).on_devices(devices.to_vec()).max_batch(1).max_queue(0).kv_blocks(32);
        let replicas = Replicas::build(2, builder).unwrap();
        let endless = || replicas.submit(Request::ids([1]).ignore_eos(true));
        let running = [endless().unwrap(), endless().unwrap()];
        assert!(matches!(endless(), Err(Error::QueueFull { .. })));

        let inject = || cpu.inject(acl_cpu::Fault::task("aclnnSwiGlu")).unwrap();
        let working = || replicas.engines().iter().filter(|engine| engine.health().is_ok()).count();
        inject();
        eventually("one replica fails", || working() == 1);
        drop(running);
        eventually("the other is idle", || replicas.engines().iter().all(|engine| engine.stats().running == 0));
        replicas.health().unwrap();
        assert_eq!([1, 2, 1].map(|token| cached(&replicas, prompt(token))), [0, 0, 128]);
        inject();
        assert!(endless().unwrap().wait().is_err());
        assert!(replicas.health().is_err() && matches!(endless(), Err(Error::EngineStopped { .. })));
    });
}
