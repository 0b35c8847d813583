//! Models divided among ranks, held to the same bound against transformers as one device.

use std::path::Path;

use acl_cpu::{Instance, Options, Profile};
use ascend_llm::acl::{AbortSignal, Communicator, Device, RootInfo, Stream};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::{Model, Sharding};

use crate::{accuracy, common};

/// Ends the other ranks' waits if this one fails an assertion.
struct AbortOnPanic<'a>(&'a AbortSignal);

impl Drop for AbortOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort();
        }
    }
}

/// Runs `work` on a thread for each rank, and fails on any hazard or leak.
fn on_ranks<T: Send>(options: Options, ranks: usize, work: impl Fn(&Stream, Sharding) -> T + Sync) -> Vec<T> {
    let instance = Instance::new(options.devices(ranks).memory(1 << 30));
    let devices: Vec<_> = (0..ranks).map(|index| Device::on_cpu_index(&instance, index).unwrap()).collect();
    let (root, abort) = (RootInfo::new(&devices[0]).unwrap(), AbortSignal::new());
    let run = |rank: usize| {
        let stream = Stream::new(&devices[rank]).unwrap();
        stream.set_abort_signal(&abort).unwrap();
        let _guard = AbortOnPanic(&abort);
        work(&stream, Sharding::new(Communicator::new(&devices[rank], &root, rank, ranks).unwrap()))
    };
    let results = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(instance.leaks(), [""; 0], "leaked on the device");
    drop(devices);
    assert_eq!(instance.violations(), [""; 0], "hazards on the device");
    results
}

fn check(dir: &Path, reference: &Path, ranks: usize, expert_parallel: bool, options: Options) {
    let checkpoint = Checkpoint::open(dir).unwrap();
    let label = format!("{}, {ranks} ranks, expert parallel {expert_parallel}", dir.file_name().unwrap().display());
    on_ranks(options, ranks, |stream, sharding| {
        let mut last = (0, 1);
        let sharding = sharding.expert_parallel(expert_parallel);
        let model =
            Model::load_sharded(stream, &checkpoint, sharding, &mut |done, total| last = (done, total)).unwrap();
        assert_eq!(last.0, last.1, "{label}: the fit check counts other bytes than are loaded");
        accuracy::check_model(&model, reference, &label);
    });
}

fn check_tiny(ranks: usize, expert_parallel: bool, options: Options) {
    let reference = common::repository_path("test-data/reference/tiny-qwen3-moe.json");
    check(Path::new(common::TINY), &reference, ranks, expert_parallel, options);
}

/// The tiny model has two key-value heads, so four ranks hold copies.
#[test]
fn tensor_parallel_ranks_agree_with_transformers() {
    check_tiny(2, false, common::strict_options().strict(false));
    check_tiny(4, false, common::strict_options());
}

#[test]
fn expert_parallel_ranks_agree_with_transformers() {
    check_tiny(2, true, common::strict_options());
    check_tiny(4, true, common::strict_options().strict(false));
}

#[test]
fn ranks_agree_with_transformers_on_cann_8_1() {
    check_tiny(2, false, common::strict_options().profile(Profile::Cann8_1));
    check_tiny(4, true, common::strict_options().profile(Profile::Cann8_1));
}
