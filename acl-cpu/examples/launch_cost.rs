//! Times the host's side of an operator call: three descriptors, both phases, and destroying the descriptors.
//!
//! `cargo run -p ascend-acl-cpu --example launch_cost`

use std::ptr::{null, null_mut};
use std::time::{Duration, Instant};

use acl_cpu::{Instance, Options};
use acl_sys::*;

const CALLS_PER_ROUND: u32 = 500;
const ROUNDS: usize = 201;
const LEN: i64 = 2048;

fn main() {
    let instance = Instance::new(Options::default());
    let api = instance.api();
    instance.select();
    macro_rules! call {
        ($name:ident($($arg:expr),*)) => {
            // SAFETY: every host pointer is NULL where CANN allows that, or valid.
            unsafe { api.$name.unwrap()($($arg),*) }
        };
    }
    let (mut context, mut stream, mut buffers) = (null_mut(), null_mut(), [null_mut(); 3]);
    assert_eq!(call!(aclInit(null())) | call!(aclnnInit(null())) | call!(aclrtSetDevice(0)), 0);
    assert_eq!(call!(aclrtGetCurrentContext(&mut context)) | call!(aclrtCreateStream(&mut stream)), 0);
    for buffer in &mut buffers {
        assert_eq!(call!(aclrtMalloc(buffer, 2 * LEN as usize, ACL_MEM_MALLOC_HUGE_FIRST)), 0);
    }

    let tensor = |data| call!(aclCreateTensor(&LEN, 1, ACL_BF16, &1, 0, ACL_FORMAT_ND, &LEN, 1, data));
    let with_executor = |consume: &dyn Fn(*mut aclOpExecutor) -> i32| {
        let [x, y, out] = buffers.map(tensor);
        let (mut size, mut executor) = (0, null_mut());
        assert_eq!(call!(aclnnMulGetWorkspaceSize(x, y, out, &mut size, &mut executor)) | consume(executor), 0);
        assert_eq!([x, y, out].map(|tensor| call!(aclDestroyTensor(tensor))), [0; 3]);
    };
    let mut gate = null_mut();
    assert_eq!(call!(aclrtCreateEventWithFlag(&mut gate, ACL_EVENT_EXTERNAL)), 0);
    // A stream that is held back stands for one that is busy with long operators, as in a model's step.
    let report = |name: &str, held_back: bool, action: &dyn Fn()| {
        let round = |_| {
            if held_back {
                assert_eq!(call!(aclrtStreamWaitEvent(stream, gate)) | call!(aclrtResetEvent(gate, stream)), 0);
            }
            let start = Instant::now();
            (0..CALLS_PER_ROUND).for_each(|_| action());
            let elapsed = start.elapsed();
            if held_back {
                assert_eq!(call!(aclrtRecordEvent(gate, null_mut())), 0);
            }
            assert_eq!(call!(aclrtSynchronizeStream(stream)), 0);
            elapsed
        };
        let mut rounds: Vec<Duration> = (0..ROUNDS).map(round).collect();
        rounds.sort();
        println!("{name:<44}{:>6} ns", (rounds[ROUNDS / 2] / CALLS_PER_ROUND).as_nanos());
    };
    let plan = || with_executor(&|executor| call!(aclDestroyAclOpExecutor(executor)));
    let launch = || with_executor(&|executor| call!(aclnnMul(null_mut(), 0, executor, stream)));
    report("aclrtSetCurrentContext", false, &|| assert_eq!(call!(aclrtSetCurrentContext(context)), 0));
    report("one descriptor", false, &|| assert_eq!(call!(aclDestroyTensor(tensor(buffers[0]))), 0));
    report("aclnnMul: descriptors and phase one", false, &plan);
    report("aclnnMul: whole call, stream busy", true, &launch);
    report("aclnnMul: whole call, stream keeping up", false, &launch);
    assert_eq!(call!(aclrtResetDevice(0)), 0);
}
