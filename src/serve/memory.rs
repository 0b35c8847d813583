//! The host memory that requests may make the server spend. Each takes its part before it is spent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use serde_json::{Map, Value};
use tokio::sync::Notify;

use super::error::{ApiError, Reason, Result};

/// The pool is this, and [`BODIES`] times the limit on a body.
const BASE_BYTES: usize = 128 << 20;
const BODIES: usize = 16;
/// Every request has this much outside the pool, so that large ones cannot keep ordinary ones out.
const ALLOWANCE: usize = 256 << 10;

/// What an array or object takes once parsed, and what any other value does.
const CONTAINER_BYTES: usize = 256;
const VALUE_BYTES: usize = 40;
/// Reading the fields and rendering a chat hold several copies at once.
const COPIES_IN_ADMISSION: usize = 4;
/// The keys whose strings are JSON that is parsed in its turn: a past call's arguments, and a schema.
const EMBEDDING_KEYS: [&str; 3] = ["arguments", "json", "guided_json"];

pub(super) struct Pool {
    size: usize,
    used: AtomicUsize,
    /// Told whenever a request is refused for want of room.
    shortage: Notify,
}

impl Pool {
    pub fn new(max_body_bytes: usize) -> Arc<Self> {
        let size = max_body_bytes.saturating_mul(BODIES).saturating_add(BASE_BYTES);
        Arc::new(Self { size, used: AtomicUsize::new(0), shortage: Notify::new() })
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        Lease { pool: self.clone(), bytes: 0 }
    }

    pub async fn shortage(&self) {
        self.shortage.notified().await;
    }
}

/// One request's part of the pool, until it is dropped.
pub(super) struct Lease {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Lease {
    /// Takes `bytes` more. `advice` says what to change if there could never be room.
    pub fn grow(&mut self, bytes: usize, advice: &str) -> Result<()> {
        let (pool, total) = (&self.pool, self.bytes.saturating_add(bytes));
        let limit = pool.size / 2;
        if total > limit {
            let message = format!("this request would take over {} MiB of the server's memory; {advice}", limit >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let more = pooled(total) - pooled(self.bytes);
        let take = |used: usize| used.checked_add(more).filter(|&used| used <= pool.size);
        if pool.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_err() {
            pool.shortage.notify_waiters();
            let message = "the server has no memory for another large request now; try again later";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).reason(Reason::QueueFull));
        }
        self.bytes = total;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        let left = self.bytes - bytes;
        self.pool.used.fetch_sub(pooled(self.bytes) - pooled(left), Ordering::Relaxed);
        self.bytes = left;
    }

    pub fn is_pooled(&self) -> bool {
        pooled(self.bytes) > 0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

fn pooled(bytes: usize) -> usize {
    bytes.saturating_sub(ALLOWANCE)
}

/// An estimate of what a JSON text takes once it is parsed, which can be hundreds of times its length.
pub(super) struct ParsedSize {
    /// The most while its request is admitted.
    pub peak: usize,
    /// The part of that which may stay while its request runs, as tools do.
    pub lasting: usize,
}

impl ParsedSize {
    pub fn of(json: &[u8]) -> Self {
        let (mut containers, mut values, mut is_text, mut is_escaped) = (0, 0, false, false);
        for &byte in json {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_text = !is_text,
                b'[' | b'{' if !is_text => containers += 1,
                b',' | b':' if !is_text => values += 1,
                _ => {}
            }
        }
        let lasting = containers * CONTAINER_BYTES;
        Self { peak: COPIES_IN_ADMISSION * (lasting + values * VALUE_BYTES + json.len()), lasting }
    }

    pub fn one_copy(&self) -> usize {
        self.peak / COPIES_IN_ADMISSION
    }
}

/// The peak of the JSON within strings of `fields`, which [`ParsedSize::of`] took for plain text.
pub(super) fn embedded_peak(fields: &Map<String, Value>) -> usize {
    fn of(key: &str, value: &Value) -> usize {
        match value {
            Value::String(text) if EMBEDDING_KEYS.contains(&key) => ParsedSize::of(text.as_bytes()).peak,
            Value::Array(items) => items.iter().map(|item| of("", item)).sum(),
            Value::Object(fields) => embedded_peak(fields),
            _ => 0,
        }
    }
    fields.iter().map(|(key, value)| of(key, value)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_refuses_only_large_requests_and_empties_again() {
        let pool = Pool::new(0);
        let take = |bytes| {
            let mut lease = pool.lease();
            lease.grow(bytes, "").map(|()| lease).map_err(|error| error.status.as_u16())
        };
        assert_eq!(take(BASE_BYTES / 2 + 1).err(), Some(413));
        let held = [BASE_BYTES / 2, BASE_BYTES / 2, 3 * ALLOWANCE].map(|bytes| take(bytes).unwrap());
        assert_eq!([take(ALLOWANCE).err(), take(ALLOWANCE + 1).err()], [None, Some(429)]);
        drop(held);
        assert_eq!(pool.used.load(Ordering::Relaxed), 0);
    }

    #[test]
    fn brackets_in_a_string_are_only_text() {
        assert_eq!(ParsedSize::of(br#"{"a\"[[": ["\\", {}]}"#).lasting, 3 * CONTAINER_BYTES);
    }
}
