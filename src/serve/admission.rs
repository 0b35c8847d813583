//! Letting requests into the engine, and refusing cheaply those that cannot get in.

use std::sync::Arc;
use std::{iter, thread};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::Shared;
use super::error::{ApiError, Result};
use crate::engine::request::{Format, Prepared, Settings};
use crate::{Engine, GenerationStream, Request};

pub(super) struct Admission {
    capacity: usize,
    /// One for each request that the engine takes. Taking them here lets a request have all that it needs or none,
    /// before any of its text is tokenised.
    permits: Arc<Semaphore>,
    /// Keeps a burst of requests from taking the cores that the engine's threads need.
    threads: Arc<Semaphore>,
}

impl Admission {
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.min(u32::MAX as usize);
        let threads = thread::available_parallelism().map_or(0, |cores| cores.get() / 2).clamp(2, 16);
        Self { capacity, permits: Arc::new(Semaphore::new(capacity)), threads: Arc::new(Semaphore::new(threads)) }
    }

    fn take_permits(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_many_owned(count as u32).map_err(|_| ApiError::queue_full(self.capacity))
    }
}

/// How a request's prompts are continued.
pub(super) struct ChoiceSettings {
    /// Choices for each prompt.
    pub n: usize,
    /// The choices differ only in their seeds.
    pub each: Settings,
    /// The field that is to blame if the schema is refused.
    schema_field: Option<&'static str>,
}

impl ChoiceSettings {
    pub fn new(n: usize, each: Settings) -> Self {
        Self { n, each, schema_field: None }
    }

    /// Holds the output to the format that `field` asks for.
    pub fn hold_to(&mut self, format: Format, field: &'static str) {
        (self.each.format, self.schema_field) = (Some(format.into()), Some(field));
    }
}

/// A request's choices, with `n` in a row for each prompt.
pub(super) struct Submitted {
    pub generations: Vec<GenerationStream>,
    pub n: usize,
}

/// A request that holds a permit, on its way into the engine.
pub(super) struct Admitted<'a> {
    shared: &'a Shared,
    permits: &'a mut OwnedSemaphorePermit,
    has_client_left: &'a dyn Fn() -> bool,
}

/// Takes a permit, and runs `work` where it may block. Returns its result with the permits that it took.
pub(super) async fn admit<T: Send + 'static>(
    shared: Arc<Shared>,
    work: impl FnOnce(&mut Admitted) -> Result<T> + Send + 'static,
) -> Result<(T, OwnedSemaphorePermit)> {
    shared.health()?;
    let mut permits = shared.admission.take_permits(1)?;
    let thread = shared.admission.threads.clone().acquire_owned().await;
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let result =
            work(&mut Admitted { shared: &shared, permits: &mut permits, has_client_left: &|| sender.is_closed() });
        drop(thread);
        // If the client has left, this drops what was submitted, which cancels it.
        let _ = sender.send(result.map(|value| (value, permits)));
    });
    receiver.await.unwrap_or_else(|_| Err(ApiError::internal("reading the request panicked, which is a bug")))
}

impl Admitted<'_> {
    pub fn shared(&self) -> &Shared {
        self.shared
    }

    pub fn engine(&self) -> &Engine {
        self.shared.engine()
    }

    /// Takes a permit for every choice. `field` is to blame if there could never be room.
    pub fn reserve(&mut self, choices: usize, field: &str) -> Result<()> {
        let admission = &self.shared.admission;
        if choices > admission.capacity {
            let message =
                format!("this asks for {choices} choices, but the server takes {} at once", admission.capacity);
            return Err(ApiError::invalid(field, message));
        }
        self.permits.merge(admission.take_permits(choices - 1)?);
        Ok(())
    }

    /// Renders, tokenises and checks a prompt, once for all its choices. `field` is where it came from.
    pub fn prepare(&self, mut prompt: Request, settings: &ChoiceSettings, field: &str) -> Result<Prepared> {
        self.check_client()?;
        settings.each.check_ids(self.engine().config().vocab_size)?;
        prompt.settings = settings.each.clone();
        self.engine().prepare(prompt).map_err(|error| ApiError::refused(error, field, settings.schema_field))
    }

    /// Submits `n` choices for each prompt, in order. If one is refused, those before it are cancelled.
    pub fn submit(&self, prompts: Vec<Prepared>, n: usize) -> Result<Submitted> {
        let submit = |(index, mut choice): (u64, Prepared)| {
            self.check_client()?;
            // A large odd stride, so that the choices of neighbouring seeds do not repeat each other.
            choice.seed = choice.seed.map(|seed| seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
            Ok(self.engine().submit_prepared(choice)?.into_stream())
        };
        let choices = prompts.into_iter().flat_map(|prompt| iter::repeat_n(prompt, n));
        Ok(Submitted { generations: (0..).zip(choices).map(submit).collect::<Result<_>>()?, n })
    }

    fn check_client(&self) -> Result<()> {
        if (self.has_client_left)() { Err(ApiError::unavailable("the client has left")) } else { Ok(()) }
    }
}
