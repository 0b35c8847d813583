//! A rank's life: agree on the job, make the communicator, load, and for a follower, run rank 0's plans.

use std::sync::{Arc, mpsc};

use hmac_sha256::Hash;

use super::message::{Message, Planned};
use super::{Rank, out_of_step, spawn};
use crate::acl::{AbortSignal, Communicator, Device, RootInfo, Stream, Tensor};
use crate::checkpoint::Checkpoint;
use crate::engine::limits::Sizing;
use crate::engine::runner::Runner;
use crate::error::catch_panic;
use crate::model::{Model, Replayer, Sharding};
use crate::{Error, Result};

/// How much of each tensor goes into the weights' fingerprint, and of how many tensors at most.
const SAMPLED_BYTES: usize = 256;
const SAMPLED_TENSORS: usize = 256;

/// The builder's settings that every rank needs.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Settings {
    pub expert_parallel: bool,
    pub deterministic: bool,
    pub eager: bool,
    /// Only rank 0's counts.
    pub sizing: Sizing,
}

/// What one rank is to load, and where.
pub(in crate::engine) struct Shard {
    pub stream: Stream,
    pub checkpoint: Arc<Checkpoint>,
    pub settings: Settings,
}

impl Rank {
    /// Loads this rank's part of the model, and returns once every rank has.
    pub fn load(&mut self, shard: Shard, progress: &mut dyn FnMut(u64, u64)) -> Result<(Model, Replayer)> {
        let Shard { stream, checkpoint, settings } = &shard;
        if settings.deterministic {
            stream.device().set_deterministic()?;
        }
        let (sizing, model) = if self.count == 1 {
            (settings.sizing, Model::load(stream, checkpoint, progress)?)
        } else {
            stream.set_abort_signal(&self.alarm.signal)?;
            stream.stop_on_fault()?;
            let sizing = self.agree(&shard)?;
            // HCCL waits only minutes for a rank to join, and loading can take longer, so this comes first.
            let sharding = Sharding::new(self.connect(stream.device())?).expert_parallel(settings.expert_parallel);
            (sizing, Model::load_sharded(stream, checkpoint, sharding, progress)?)
        };
        let blocks = self.minimum(sizing.blocks(&model)?)?;
        let mut replayer = Replayer::new(&model, blocks, !settings.eager)?;
        stream.synchronize()?;
        if !self.all(replayer.is_on())? {
            replayer.turn_off();
        }
        Ok((model, replayer))
    }

    /// Loads what `prepare` gives, and runs rank 0's steps until it ends.
    pub fn follow(mut self, prepare: impl FnOnce() -> Result<Shard>) -> Result<()> {
        let loaded = catch_panic(|| self.load(prepare()?, &mut |_, _| {}));
        let (model, replayer) = loaded.map_err(|error| self.fail(error))?;
        let mut runner = Runner::new(model, replayer, self);
        let served = catch_panic(|| {
            loop {
                match &*runner.rank().receive()? {
                    Message::Step(plan) => runner.follow(plan.iter().map(Planned::work))?,
                    Message::Stop => return Ok(()),
                    _ => return Err(out_of_step()),
                }
            }
        });
        served.map_err(|error| runner.rank().fail(error))
    }

    /// Checks that all ranks run the same thing, and returns rank 0's sizing once they all have the model at hand.
    fn agree(&self, shard: &Shard) -> Result<Sizing> {
        let identity = if self.spans_processes { identity(shard)? } else { Vec::new() };
        let sizing = if self.index == 0 {
            self.send(Message::Identity(identity));
            self.send(Message::Sizing(shard.settings.sizing));
            shard.settings.sizing
        } else {
            let Message::Identity(leaders) = &*self.receive()? else { return Err(out_of_step()) };
            if let Some(((name, ours), (_, theirs))) = identity.iter().zip(leaders).find(|(a, b)| a != b) {
                return Err(Error::Join(format!(
                    "its {name} is {ours}, but rank 0's is {theirs}; start every rank with the same program, model \
                     and flags"
                )));
            }
            let Message::Sizing(sizing) = *self.receive()? else { return Err(out_of_step()) };
            sizing
        };
        self.all(true)?;
        Ok(sizing)
    }

    fn connect(&mut self, device: &Device) -> Result<Communicator> {
        let root = if self.index == 0 {
            let root = RootInfo::new(device)?;
            self.send(Message::RootInfo(root.as_bytes().into()));
            root
        } else {
            let Message::RootInfo(bytes) = &*self.receive()? else { return Err(out_of_step()) };
            RootInfo::from_bytes(bytes)?
        };
        // Joining, and a first collective, block in HCCL where no alarm reaches. So a thread that can be left does both.
        let (device, signal, index, count) = (device.clone(), self.alarm.signal.clone(), self.index, self.count);
        let (sender, receiver) = mpsc::channel();
        self.threads.push(spawn(format!("ascend-llm-hccl-{index}"), move || {
            let joined = Communicator::new(&device, &root, index, count).map(|communicator| {
                let warmed = warm_up(&communicator, &device, &signal);
                (communicator, warmed)
            });
            drop(device);
            let _ = sender.send(joined);
        })?);
        let (communicator, warmed) = self.wait_for(&receiver)??;
        self.communicator = Some(communicator.clone());
        warmed.map(|()| communicator)
    }
}

/// Brings up the links, so that a network that does not work is found out before the weights are read.
fn warm_up(communicator: &Communicator, device: &Device, signal: &AbortSignal) -> Result<()> {
    let stream = Stream::new(device)?;
    stream.set_abort_signal(signal)?;
    communicator.all_reduce_sum(&Tensor::from_slice(&stream, &[0f32; 256], &[256])?)?;
    Ok(stream.synchronize()?)
}

/// What must be the same in every process. The version is first, since the rest may differ in form if that does.
fn identity(Shard { stream, checkpoint, settings }: &Shard) -> Result<Vec<(String, String)>> {
    let weights = checkpoint.weights();
    // Two fine-tunes of one model differ in nothing but their values, so a few of those are read.
    let mut sample = Hash::new();
    sample.update(weights.total_bytes().to_le_bytes());
    for name in weights.names().step_by(weights.names().len() / SAMPLED_TENSORS + 1) {
        let bytes = weights.get(name)?.bytes();
        sample.update(name);
        sample.update(&bytes[..bytes.len().min(SAMPLED_BYTES)]);
    }
    let digest = |hash: [u8; 32]| hash[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let identity = [
        ("version", concat!(env!("CARGO_PKG_VERSION"), " (", env!("ASCEND_LLM_COMMIT"), ")").into()),
        ("device", if stream.device().is_card() { "an NPU" } else { "the CPU" }.into()),
        ("max_model_len", checkpoint.config().max_context.to_string()),
        ("config's fingerprint", digest(Hash::hash(format!("{:?}", checkpoint.config()).as_bytes()))),
        ("weights' fingerprint", digest(sample.finalize())),
        ("expert_parallel", settings.expert_parallel.to_string()),
        ("deterministic", settings.deterministic.to_string()),
        ("eager", settings.eager.to_string()),
    ];
    Ok(identity.map(|(name, value): (&str, String)| (name.into(), value)).into())
}
