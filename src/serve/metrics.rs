//! `/metrics`, for Prometheus.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::Shared;
use super::error::{ApiError, Result};
use crate::Engine;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) struct Metrics {
    registry: Registry,
    pub prompt_tokens: Counter,
    pub generation_tokens: Counter,
    pub time_to_first_token: Histogram,
    pub time_per_token: Histogram,
    pub latency: Histogram,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    responses: Family<[(&'static str, u16); 1], Counter>,
}

impl Metrics {
    pub fn new(engine: Engine) -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        // From a millisecond to 17 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 21));
        let mut registry = Registry::with_prefix("ascend_llm");
        registry.register_collector(Box::new(Load(engine)));
        let all = &mut registry;
        Self {
            prompt_tokens: add(all, "prompt_tokens", "Tokens in prompts", Counter::default()),
            generation_tokens: add(all, "generation_tokens", "Tokens generated", Counter::default()),
            time_to_first_token: add(all, "time_to_first_token_seconds", "From arrival to a first token", seconds()),
            time_per_token: add(all, "time_per_output_token_seconds", "From one token to the next", seconds()),
            latency: add(all, "e2e_request_latency_seconds", "From arrival to a last token", seconds()),
            finished: add(all, "requests_finished", "Choices that have ended, by reason", Family::default()),
            responses: add(all, "http_responses", "Responses under /v1, by status", Family::default()),
            registry,
        }
    }

    pub fn render(&self) -> Result<Response> {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).map_err(|_| ApiError::internal("cannot write the metrics"))?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], page).into_response())
    }

    pub fn count_finished(&self, reason: &'static str) {
        self.finished.get_or_create(&[("reason", reason)]).inc();
    }
}

/// Reads the engine's own figures at each scrape.
#[derive(Debug)]
struct Load(Engine);

impl Collector for Load {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut write = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        let (stats, blocks) = (self.0.stats(), self.0.kv_blocks());
        for (name, help, value) in [
            ("num_requests_running", "Requests that take part in steps.", stats.running),
            ("num_requests_waiting", "Requests in the queue.", stats.waiting),
            ("request_capacity", "Requests that can run or wait at once.", self.0.capacity()),
            ("kv_cache_blocks", "The size of the KV cache.", blocks),
            ("kv_cache_used_blocks", "Blocks that a request holds.", stats.used_blocks),
            ("kv_cache_cached_blocks", "Free blocks that the prefix cache can still find.", stats.cached_blocks),
        ] {
            write(name, help, &ConstGauge::new(value as i64))?;
        }
        let usage = ConstGauge::new(stats.used_blocks as f64 / blocks as f64);
        write("kv_cache_usage_ratio", "The share of the blocks that requests hold.", &usage)?;
        for (name, help, value) in [
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.prefix_queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.prefix_hit_tokens),
            ("num_preemptions", "Times that a request gave up its blocks.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens that speculation guessed.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses that were right.", stats.accepted_tokens),
        ] {
            write(name, help, &ConstCounter::new(value))?;
        }
        Ok(())
    }
}

pub(super) async fn count_response(State(shared): State<Arc<Shared>>, response: Response) -> Response {
    shared.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}
