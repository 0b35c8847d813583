//! Several engines of one model behind one `submit`.

mod route;

use std::sync::{Arc, Mutex, PoisonError};

use self::route::{Load, Router};
use super::request::Prepared;
use super::{Engine, EngineBuilder, Generation, Request};
use crate::error::ensure;
use crate::{Error, Result};

/// Copies of one model, each an [`Engine`] on devices of its own. Clones share them.
///
/// A request goes to the replica that has seen the longest start of its prompt, unless that one is much busier than
/// another. A replica that fails takes its open requests with it, and gets no more.
///
/// ```
/// use ascend_llm::{DeviceSpec, Engine, Replicas, Request};
///
/// let replicas = Replicas::build(2, || Engine::builder("test-data/tiny-qwen3-moe").device(DeviceSpec::Cpu).max_batch(1))?;
/// assert_eq!(replicas.submit(Request::text("The capital of France is").temperature(0.0))?.wait()?.text, " Paris.");
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Replicas {
    engines: Arc<[Engine]>,
    router: Arc<Mutex<Router>>,
}

impl Replicas {
    /// Builds `count` engines, one after another, from builders that `builder` makes alike.
    ///
    /// The builder's devices are those of all replicas together, and each takes the next
    /// [`tensor_parallel`](EngineBuilder::tensor_parallel) of them.
    ///
    /// # Errors
    /// As [`EngineBuilder::build`], and if the devices cannot be divided so or the builder has a launcher.
    pub fn build(count: usize, mut builder: impl FnMut() -> EngineBuilder) -> Result<Self> {
        if !(1..=1024).contains(&count) {
            return Err(Error::BadSetting { name: "replicas", value: count.to_string(), expected: "from 1 to 1024" });
        }
        let first = builder();
        if count == 1 {
            return first.build().map(Self::from);
        }
        first.check()?;
        ensure!(
            first.placement.launch.is_none(),
            "replicas run in one process, on one host's devices; start it without a launcher"
        );
        let devices = first.placement.open_for(count)?;
        let builders = std::iter::once(first).chain(std::iter::repeat_with(builder));
        let shares = devices.chunks(devices.len() / count).zip(builders);
        shares.map(|(own, builder)| builder.on_devices(own.to_vec()).build()).collect::<Result<_>>().map(Self::of)
    }

    fn of(engines: Arc<[Engine]>) -> Self {
        Self { router: Arc::new(Mutex::new(Router::new(engines.iter().map(Engine::kv_blocks)))), engines }
    }

    /// The replicas, at least one, for their health and statistics.
    pub fn engines(&self) -> &[Engine] {
        &self.engines
    }

    /// Queues a request on one of the replicas.
    ///
    /// # Errors
    /// As [`Engine::submit`]. The queue is full, or the engine has stopped, only if that is so for all of them.
    pub fn submit(&self, request: impl Into<Request>) -> Result<Generation> {
        Ok(self.submit_prepared(self.smallest().prepare(request.into())?)?.1)
    }

    /// Whether any replica can still serve requests.
    ///
    /// # Errors
    /// The first replica's failure, once all have failed.
    pub fn health(&self) -> Result<()> {
        self.engines[self.first_working()].health()
    }

    /// Or the first of all, if none works.
    fn first_working(&self) -> usize {
        self.engines.iter().position(|engine| engine.health().is_ok()).unwrap_or(0)
    }

    /// The replica with the smallest cache. What it prepares fits all, and preparing needs no working device.
    pub(crate) fn smallest(&self) -> &Engine {
        self.engines.iter().min_by_key(|engine| engine.kv_blocks()).expect("there is a replica")
    }

    /// Also tells which replica took the request.
    pub(crate) fn submit_prepared(&self, request: Prepared) -> Result<(usize, Generation)> {
        if let [only] = &*self.engines {
            return Ok((0, only.submit_prepared(request)?));
        }
        // Held until the request is queued, so that the next one sees it.
        let mut router = self.router.lock().unwrap_or_else(PoisonError::into_inner);
        let load = |(replica, engine): (usize, &Engine)| {
            let queue = &engine.shared.queue;
            (engine.room() > 0).then(|| Load { replica, open: queue.open(), max_batch: queue.max_batch() })
        };
        let loads: Vec<_> = self.engines.iter().enumerate().filter_map(load).collect();
        // If none has room, the one that is asked gives the reason.
        let replica = router.choose(&loads, &request.ids, request.salt).unwrap_or_else(|| self.first_working());
        Ok((replica, self.engines[replica].submit_prepared(request)?))
    }
}

/// One replica.
impl From<Engine> for Replicas {
    fn from(engine: Engine) -> Self {
        Self::of([engine].into())
    }
}

impl Engine {
    /// How many more requests it would take now.
    pub(crate) fn room(&self) -> usize {
        if self.health().is_ok() { self.capacity() - self.shared.queue.open() } else { 0 }
    }
}
