//! Letting requests into the engine, and refusing cheaply those that cannot get in.

use std::sync::Arc;
use std::thread;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::Shared;
use super::error::{ApiError, Result};
use super::settings::Settings;
use crate::{Engine, GenerationStream, Request};

pub(super) struct Admission {
    capacity: usize,
    /// One for each of the engine's. Taking them here lets a request have all that it needs or none, before any of
    /// its text is tokenised.
    places: Arc<Semaphore>,
    /// Keeps a burst of requests from taking the cores that the engine's threads need.
    threads: Arc<Semaphore>,
}

impl Admission {
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.min(u32::MAX as usize);
        let threads = thread::available_parallelism().map_or(0, |cores| cores.get() / 2).clamp(2, 16);
        Self { capacity, places: Arc::new(Semaphore::new(capacity)), threads: Arc::new(Semaphore::new(threads)) }
    }

    fn take_places(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| ApiError::queue_full(self.capacity))
    }
}

/// A request on its way in.
pub(super) struct Entry<'a> {
    shared: &'a Shared,
    places: &'a mut OwnedSemaphorePermit,
    has_client_left: &'a dyn Fn() -> bool,
}

/// Takes a place, and runs `work` where it may block. Returns its result with the places that it took.
pub(super) async fn enter<T: Send + 'static>(
    shared: Arc<Shared>,
    work: impl FnOnce(&mut Entry) -> Result<T> + Send + 'static,
) -> Result<(T, OwnedSemaphorePermit)> {
    shared.health()?;
    let mut places = shared.admission.take_places(1)?;
    let thread = shared.admission.threads.clone().acquire_owned().await;
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let result = work(&mut Entry { shared: &shared, places: &mut places, has_client_left: &|| sender.is_closed() });
        drop(thread);
        // If the client has left, this drops what was submitted, which cancels it.
        let _ = sender.send(result.map(|value| (value, places)));
    });
    receiver.await.unwrap_or_else(|_| Err(ApiError::internal("reading the request panicked, which is a bug")))
}

impl Entry<'_> {
    pub fn shared(&self) -> &Shared {
        self.shared
    }

    pub fn engine(&self) -> &Engine {
        self.shared.engine()
    }

    /// Takes a place for every choice. `param` is to blame if there could never be room.
    pub fn reserve(&mut self, choices: usize, param: &str) -> Result<()> {
        let admission = &self.shared.admission;
        if choices > admission.capacity {
            let message =
                format!("this asks for {choices} choices, but the server takes {} at once", admission.capacity);
            return Err(ApiError::invalid(param, message));
        }
        self.places.merge(admission.take_places(choices - 1)?);
        Ok(())
    }

    /// Refuses a text that is far over the context, having tokenised little more than a context of it. One that is
    /// near the limit is left to the engine's exact count.
    pub fn check_length(&self, text: &str, param: &str) -> Result<()> {
        let context = self.engine().config().max_context;
        if !self.engine().tokenizer().is_some_and(|tokenizer| tokenizer.is_far_over(text, context)) {
            return Ok(());
        }
        Err(ApiError::too_long(
            param,
            format!("the prompt is over the model's context of {context} tokens; shorten it"),
        ))
    }

    /// Submits `n` choices for each prompt, in order. If one is refused, those before it are cancelled.
    pub fn submit(&self, prompts: &[Request], settings: &Settings, param: &str) -> Result<Vec<GenerationStream>> {
        let submit = |(index, prompt): (usize, &Request)| {
            if (self.has_client_left)() {
                return Err(ApiError::unavailable("the client has left"));
            }
            let generation = self.engine().submit(settings.apply(prompt.clone(), index));
            let schema = settings.schema.as_ref().map(|schema| schema.param);
            Ok(generation.map_err(|error| ApiError::refused(error, param, schema))?.into_stream())
        };
        prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, settings.n)).enumerate().map(submit).collect()
    }
}
