//! Communicators, between threads and between processes, and giving up on one.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;
use std::thread;

use acl_cpu::Instance;
use ascend_llm::acl::{
    AbortSignal, Communicator, DType, Device, DeviceSpec, Error, Graph, RootInfo, Stream, Tensor, ops,
};

use crate::common::strict_options;

/// Runs `test` on a thread for each device of `instance`.
fn on_ranks(instance: &Instance, test: impl Fn(Stream, Communicator) + Sync) {
    let ranks = instance.memory_use().len();
    let devices: Vec<_> = (0..ranks).map(|index| Device::on_cpu_index(instance, index).unwrap()).collect();
    let (root, test) = (&RootInfo::new(&devices[0]).unwrap(), &test);
    thread::scope(|scope| {
        for (rank, device) in devices.iter().enumerate() {
            scope.spawn(move || {
                test(Stream::new(device).unwrap(), Communicator::new(device, root, rank, ranks).unwrap())
            });
        }
    });
    assert_eq!(instance.violations(), [""; 0]);
}

fn on_tidy_ranks(ranks: usize, test: impl Fn(Stream, Communicator) + Sync) {
    for strict in [true, false] {
        let instance = Instance::new(strict_options().strict(strict).devices(ranks));
        on_ranks(&instance, &test);
        assert_eq!(instance.leaks(), [""; 0]);
    }
}

#[test]
fn eight_ranks_sum_and_gather_views_of_every_dtype() {
    on_tidy_ranks(8, |stream, communicator| {
        let rank = communicator.rank() as f32;
        for dtype in [DType::F32, DType::F16, DType::Bf16, DType::I8, DType::I32, DType::I64] {
            let tensor = Tensor::from_f32(&stream, &[9.0, rank, -rank, 1.0], &[4], dtype).unwrap();
            communicator.all_reduce_sum(&tensor.narrow(0, 1, 2).unwrap()).unwrap();
            assert_eq!(tensor.to_f32().unwrap(), [9.0, 28.0, -28.0, 1.0], "{dtype}");
        }
        let strided = Tensor::from_slice(&stream, &[rank, 10.0, 20.0, 30.0], &[2, 2]).unwrap().transpose(0, 1).unwrap();
        assert!(communicator.all_reduce_sum(&strided).unwrap_err().to_string().contains("contiguous"));
        let all = communicator.all_gather(&strided).unwrap();
        let expected: Vec<f32> = (0..8).flat_map(|rank| [rank as f32, 20.0, 10.0, 30.0]).collect();
        assert_eq!((all.shape(), all.to_f32().unwrap()), (&[8, 2, 2][..], expected));
    });
}

#[test]
fn a_graph_keeps_its_communicator_and_tensors() {
    on_tidy_ranks(2, |stream, communicator| {
        let count = Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap();
        let only_gathered = Tensor::from_slice(&stream, &[7.0f32], &[1]).unwrap();
        let step = || communicator.all_reduce_sum(&count).and_then(|()| communicator.all_gather(&only_gathered));
        let (graph, gathered) = Graph::capture(&stream, step).unwrap();
        drop((communicator, only_gathered));
        let _reuses_free_memory = Tensor::from_slice(&stream, &[0.0f32], &[1]).unwrap();
        for expected in [2.0, 4.0, 8.0] {
            graph.replay(&[]).unwrap();
            assert_eq!((count.to_f32().unwrap(), gathered.to_f32().unwrap()), (vec![expected], vec![7.0; 2]));
        }
    });
}

#[test]
fn a_rank_that_never_waits_still_does_its_part() {
    let finished = Barrier::new(2);
    on_tidy_ranks(2, |stream, communicator| {
        let (tensor, rank) = (Tensor::from_slice(&stream, &[3i32], &[1]).unwrap(), communicator.rank());
        communicator.all_reduce_sum(&tensor).unwrap();
        drop(communicator);
        let sum = (rank == 0).then(|| tensor.to_vec::<i32>());
        finished.wait();
        assert!(sum.is_none_or(|sum| sum.unwrap() == [6]));
    });
}

#[test]
fn an_aborted_stream_neither_blocks_nor_frees_what_its_work_uses() {
    for in_graph in [false, true] {
        let instance = Instance::new(strict_options().devices(2));
        let (signal, dropped) = (AbortSignal::new(), Barrier::new(2));
        on_ranks(&instance, |stream, communicator| {
            let tensor = Tensor::resident(&stream, &[1000], DType::F32).unwrap();
            let step = || communicator.all_reduce_sum(&tensor);
            let graph = in_graph.then(|| Graph::capture(&stream, step).unwrap().0);
            if communicator.rank() == 1 {
                // As a dead rank looks to a card: there, and silent.
                signal.abort();
                dropped.wait();
                return;
            }
            stream.set_abort_signal(&signal).unwrap();
            graph.as_ref().map_or_else(step, |graph| graph.replay(&[])).unwrap();
            let download = tensor.to_f32();
            let upload = Tensor::from_slice(&stream, &vec![0u8; 16 << 20], &[16 << 20]).map(drop);
            drop((graph, tensor, communicator, stream));
            dropped.wait();
            assert!(matches!((download, upload), (Err(Error::Aborted), Err(Error::Aborted))));
        });
        assert!(instance.leaks().contains(&"an allocation of 4000 bytes on device 0".into()));
    }
}

#[test]
fn a_healthy_stream_outlives_its_signal_and_leaks_nothing() {
    on_tidy_ranks(1, |stream, _| {
        let signal = AbortSignal::new();
        stream.set_abort_signal(&signal).unwrap();
        assert!(stream.set_abort_signal(&signal).is_err());
        stream.device().set_deterministic().unwrap();
        let negated = ops::neg(&Tensor::from_slice(&stream, &[1.0f32], &[1]).unwrap()).unwrap();
        assert_eq!(negated.to_f32().unwrap(), [-1.0]);
        signal.abort();
    });
}

#[test]
fn device_lists_parse_and_must_fit_the_ranks() {
    use DeviceSpec::{Cpu, Npu};
    assert_eq!(DeviceSpec::parse_list("npu:4, 5,npu:7").unwrap(), [Npu(4), Npu(5), Npu(7)]);
    assert_eq!(DeviceSpec::parse_list("cpu").unwrap(), [Cpu]);
    for bad in ["npu:4,", "cpu,1", "4,5", "npu,1", "npu:1,cpu"] {
        assert!(DeviceSpec::parse_list(bad).is_err(), "{bad}");
    }
    let refusal = |specs: &[DeviceSpec], count| Device::open_group(specs, count, None).unwrap_err().to_string();
    assert!(refusal(&[Npu(0), Npu(1)], 4).contains("2 devices are listed for 4"));
    assert!(refusal(&[Npu(1), Npu(1)], 2).contains("twice"));
    assert!(refusal(&[Cpu], 0).contains("from 1"));
    assert_eq!(Device::open_group(&[Cpu], 3, None).unwrap().len(), 3);
    assert!(RootInfo::from_bytes(&[0; 10]).unwrap_err().to_string().contains("4108"));
}

/// Set in a copy of this program that is to be the other rank.
const PEER: &str = "ASCEND_LLM_TEST_PEER";
const LONG: usize = 1 << 20;

fn sum_and_gather(stream: &Stream, communicator: &Communicator) {
    let values: Vec<i32> = (0..LONG as i32).map(|at| at * (communicator.rank() as i32 + 1)).collect();
    let tensor = Tensor::from_slice(stream, &values, &[LONG]).unwrap();
    let gathered = communicator.all_gather(&tensor.narrow(0, 1, 2).unwrap()).unwrap();
    communicator.all_reduce_sum(&tensor).unwrap();
    assert_eq!(gathered.to_vec::<i32>().unwrap(), [1, 2, 2, 4]);
    assert!(tensor.to_vec::<i32>().unwrap().into_iter().eq((0..LONG as i32).map(|at| 3 * at)));
}

/// Rank 1 takes the root info on stdin. It then leaves, or stays until stdin closes.
fn be_the_peer(stays: bool) {
    let (device, mut bytes) = (crate::common::cpu_device(strict_options()), [0; 4108]);
    std::io::stdin().read_exact(&mut bytes).unwrap();
    let communicator = Communicator::new(&device, &RootInfo::from_bytes(&bytes).unwrap(), 1, 2).unwrap();
    sum_and_gather(&Stream::new(&device).unwrap(), &communicator);
    if stays {
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    }
}

fn start_peer(role: &str, root: &[u8]) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "collectives::two_processes_agree_and_notice_a_loss"]).env(PEER, role);
    let mut peer = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    peer.stdin.as_mut().unwrap().write_all(root).unwrap();
    peer
}

#[test]
fn two_processes_agree_and_notice_a_loss() {
    if let Ok(role) = std::env::var(PEER) {
        return be_the_peer(role == "stays");
    }
    let device = crate::common::cpu_device(strict_options());
    for role in ["leaves", "stays"] {
        let root = RootInfo::new(&device).unwrap();
        let mut other_token = root.as_bytes().to_vec();
        let (digit, _) = other_token.iter().enumerate().filter(|(_, byte)| **byte == b' ').nth(2).unwrap();
        other_token[digit - 1] = if other_token[digit - 1] == b'0' { b'1' } else { b'0' };
        let refused = start_peer(role, &other_token).wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stdout).contains("refused the root info"), "{refused:?}");

        let mut peer = start_peer(role, root.as_bytes());
        let (stream, communicator) = (Stream::new(&device).unwrap(), Communicator::new(&device, &root, 0, 2).unwrap());
        sum_and_gather(&stream, &communicator);
        let tensor = Tensor::from_slice(&stream, &[1i32], &[1]).unwrap();
        communicator.all_reduce_sum(&tensor).unwrap();
        if role == "stays" {
            peer.kill().unwrap();
        }
        let error = tensor.to_vec::<i32>().unwrap_err().to_string();
        assert!(error.contains("rank 1 has gone"), "{error}");
        let output = peer.wait_with_output().unwrap();
        assert_eq!(output.status.success(), role == "leaves", "{output:?}");
    }
}
