//! The builder's settings for which devices run the model.

use super::EngineBuilder;
use crate::acl::{Device, DeviceSpec};
use crate::error::ensure;
use crate::group::{Launch, OnFailure};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Placement {
    devices: Devices,
    pub threads: Option<usize>,
    ranks: Option<usize>,
    pub expert_parallel: bool,
    pub deterministic: bool,
    pub leaves_threads_unpinned: bool,
    pub launch: Option<Launch>,
    pub on_failure: Option<OnFailure>,
}

enum Devices {
    Open(Vec<DeviceSpec>),
    Opened(Vec<Device>),
    /// A dry run for rank 0, and none for the others.
    Dry,
}

impl Default for Devices {
    fn default() -> Self {
        Self::Open(vec![DeviceSpec::Auto])
    }
}

impl Placement {
    /// The devices of this process, at least one, in the order of their ranks.
    pub fn open(&self) -> Result<Vec<Device>> {
        self.open_for(1)
    }

    /// As many again for each further replica.
    pub fn open_for(&self, replicas: usize) -> Result<Vec<Device>> {
        let needed = |given: usize| self.ranks.unwrap_or(given.div_ceil(replicas)).max(1) * replicas;
        if let (Some(launch), Some(ranks)) = (&self.launch, self.ranks) {
            let started = launch.ranks();
            ensure!(
                ranks == started,
                "tensor_parallel is {ranks}, but the launcher started {started} processes; each drives one device"
            );
        }
        match (&self.devices, &self.launch) {
            (Devices::Dry, _) => Ok(vec![Device::without_memory()?]),
            (Devices::Open(specs), Some(launch)) => Ok(vec![launch.open_device(specs, self.threads)?]),
            (Devices::Open(specs), None) => Ok(Device::open_group(specs, needed(specs.len()), self.threads)?),
            (Devices::Opened(devices), launch) => {
                let given = devices.len();
                let needed = if launch.is_some() { 1 } else { needed(given) };
                ensure!(given == needed, "{given} open devices were given for {needed} rank(s) in this process");
                for (rank, device) in devices.iter().enumerate() {
                    let is_new = !devices[..rank].iter().any(|earlier| earlier.is(device));
                    ensure!(is_new, "rank {rank} was given an earlier rank's device; each needs its own");
                }
                Ok(devices.clone())
            }
        }
    }

    pub fn is_dry(&self) -> bool {
        matches!(self.devices, Devices::Dry)
    }

    pub fn check(&self) -> Result<()> {
        match self.ranks {
            Some(ranks @ (0 | 1025..)) => {
                Err(Error::BadSetting { name: "tensor_parallel", value: ranks.to_string(), expected: "from 1 to 1024" })
            }
            _ => Ok(()),
        }
    }
}

impl EngineBuilder {
    /// How many ranks it would have, as far as that can be told without opening a device.
    pub(crate) fn ranks(&self) -> usize {
        let given = match (&self.placement.launch, &self.placement.devices) {
            (Some(launch), _) => launch.ranks(),
            (None, Devices::Open(specs)) => specs.len(),
            (None, Devices::Opened(devices)) => devices.len(),
            (None, Devices::Dry) => 1,
        };
        self.placement.ranks.unwrap_or(given)
    }

    /// Loads no weights and computes nothing. The other ranks only take rank 0's messages.
    pub(crate) fn dry_run(mut self) -> Self {
        self.placement.ranks = Some(self.ranks());
        (self.placement.devices, self.placement.launch) = (Devices::Dry, None);
        self
    }

    /// The device to open, or with [`tensor_parallel`](Self::tensor_parallel) the first of them. The default is an NPU
    /// if CANN is installed, and an error if none opens. Without CANN it is the CPU.
    pub fn device(self, device: DeviceSpec) -> Self {
        self.devices([device])
    }

    /// The NPUs to open, one for each rank. Under a launcher, one for each rank of this host.
    pub fn devices(mut self, devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        self.placement.devices = Devices::Open(devices.into_iter().collect());
        self
    }

    /// Runs on a device that is already open, in place of [`device`](Self::device) and [`threads`](Self::threads).
    pub fn on_device(self, device: Device) -> Self {
        self.on_devices([device])
    }

    /// Like [`on_device`](Self::on_device), with a device for each rank.
    pub fn on_devices(mut self, devices: impl IntoIterator<Item = Device>) -> Self {
        self.placement.devices = Devices::Opened(devices.into_iter().collect());
        self
    }

    /// How many threads the CPU device computes with. An NPU does not use it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.placement.threads = Some(threads);
        self
    }

    /// Splits the model over this many devices, each driven by a thread of this process. The default is as many as
    /// were listed or [launched](Self::launch), else one.
    ///
    /// ```
    /// use ascend_llm::{DeviceSpec, Engine, Request};
    ///
    /// let builder = Engine::builder("test-data/tiny-qwen3-moe").device(DeviceSpec::Cpu).max_batch(1);
    /// let engine = builder.tensor_parallel(2).build()?;
    /// assert_eq!(engine.submit(Request::text("The capital of France is").temperature(0.0))?.wait()?.text, " Paris.");
    /// # Ok::<(), ascend_llm::Error>(())
    /// ```
    pub fn tensor_parallel(mut self, ranks: usize) -> Self {
        self.placement.ranks = Some(ranks);
        self
    }

    /// With `true`, each rank holds whole experts instead of a slice of every expert.
    pub fn expert_parallel(mut self, expert_parallel: bool) -> Self {
        self.placement.expert_parallel = expert_parallel;
        self
    }

    /// With `true`, asks CANN and HCCL for the same bits on every run, which can be slower. On a card it must be asked of
    /// the process's first engine, since CANN reads it at the first operator, and it holds from then on.
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.placement.deterministic = deterministic;
        self
    }

    /// Whether the thread that drives an NPU keeps to cores of its own near that card, among those that the calling
    /// thread may use. It is on by default, and does nothing on the CPU device.
    pub fn pin_threads(mut self, is_on: bool) -> Self {
        self.placement.leaves_threads_unpinned = !is_on;
        self
    }

    /// Makes this process one rank of a job of several. Rank 0 then calls [`build`](Self::build) and the others
    /// [`follow`](Self::follow). Batch and cache sizes are rank 0's; the model and the other settings must match.
    pub fn launch(mut self, launch: Launch) -> Self {
        self.placement.launch = Some(launch);
        self
    }

    /// Calls `callback` with an [`Error::RankFailed`] as soon as any of several ranks has failed, even while the engine
    /// is idle or loading. It runs once, on one of the engine's threads, and should not block.
    pub fn on_rank_failure(mut self, callback: impl FnOnce(&Error) + Send + 'static) -> Self {
        self.placement.on_failure = Some(Box::new(callback));
        self
    }
}
