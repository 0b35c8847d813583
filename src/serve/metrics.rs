//! `/metrics`, for Prometheus. Each figure appears under our name, and under vLLM's if it has one.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use self::Source::{Count, Level, Outcomes, Share, Spread};
use super::Shared;
use super::error::{ApiError, Result};
use crate::{Engine, Replicas};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const OUTCOMES: [&str; 4] = ["stop", "length", "abort", "error"];

/// Our name after `ascend_llm_`, vLLM's names after `vllm:`, the meaning, and where the value is. vLLM has renamed some,
/// and dashboards use either name.
#[rustfmt::skip]
const TABLE: &[(&str, &[&str], &str, Source)] = &[
    ("engine_up", &[], "1 until the engine fails.", Level(|m| m.engine.health().is_ok().into())),
    ("num_requests_running", &["num_requests_running"], "Requests that take part in steps.", Level(|m| m.engine.stats().running)),
    ("num_requests_waiting", &["num_requests_waiting"], "Requests in the queue.", Level(|m| m.engine.stats().waiting)),
    ("request_capacity", &[], "Requests that can run or wait at once.", Level(|m| m.engine.capacity())),
    ("kv_cache_blocks", &[], "The size of the KV cache.", Level(|m| m.engine.kv_blocks())),
    ("kv_cache_used_blocks", &[], "Blocks that a request holds.", Level(|m| m.engine.stats().used_blocks)),
    ("kv_cache_cached_blocks", &[], "Free blocks that the prefix cache can still find.", Level(|m| m.engine.stats().cached_blocks)),
    ("kv_cache_usage_ratio", &["kv_cache_usage_perc", "gpu_cache_usage_perc"], "The share of the blocks that requests hold.", Share(|m| m.engine.stats().used_blocks as f64 / m.engine.kv_blocks() as f64)),
    ("prefix_cache_queries", &["prefix_cache_queries"], "Prompt tokens looked up in the prefix cache.", Count(|m| m.engine.stats().prefix_queried_tokens)),
    ("prefix_cache_hits", &["prefix_cache_hits"], "Prompt tokens found in the prefix cache.", Count(|m| m.engine.stats().prefix_hit_tokens)),
    ("num_preemptions", &["num_preemptions"], "Times that a request gave up its blocks.", Count(|m| m.engine.stats().preemptions)),
    ("spec_decode_num_draft_tokens", &["spec_decode_num_draft_tokens"], "Tokens that speculation guessed.", Count(|m| m.engine.stats().drafted_tokens)),
    ("spec_decode_num_accepted_tokens", &["spec_decode_num_accepted_tokens"], "Guesses that were right.", Count(|m| m.engine.stats().accepted_tokens)),
    ("prompt_tokens", &["prompt_tokens"], "Tokens in prompts.", Count(|m| m.prompt_tokens.get())),
    ("generation_tokens", &["generation_tokens"], "Tokens generated.", Count(|m| m.generation_tokens.get())),
    ("requests_finished", &["request_success"], "Choices that have ended, by reason.", Outcomes),
    ("time_to_first_token_seconds", &["time_to_first_token_seconds"], "From arrival to a first token.", Spread(|m| &m.time_to_first_token)),
    ("time_per_output_token_seconds", &["inter_token_latency_seconds", "time_per_output_token_seconds"], "From one token to the next.", Spread(|m| &m.time_per_token)),
    ("request_time_per_output_token_seconds", &["request_time_per_output_token_seconds"], "A request's mean time from one token to the next.", Spread(|m| &m.mean_time_per_token)),
    ("e2e_request_latency_seconds", &["e2e_request_latency_seconds"], "From arrival to a last token.", Spread(|m| &m.latency)),
    ("request_queue_time_seconds", &["request_queue_time_seconds"], "From arrival to a first step.", Spread(|m| &m.queue_time)),
    ("request_prefill_time_seconds", &["request_prefill_time_seconds"], "From a first step to a first token.", Spread(|m| &m.prefill_time)),
    ("request_decode_time_seconds", &["request_decode_time_seconds"], "From a first token to the last.", Spread(|m| &m.decode_time)),
    ("request_inference_time_seconds", &["request_inference_time_seconds"], "From a first step to a last token.", Spread(|m| &m.inference_time)),
    ("request_prompt_tokens", &["request_prompt_tokens"], "The length of a prompt.", Spread(|m| &m.prompt_length)),
    ("request_generation_tokens", &["request_generation_tokens", "request_max_num_generation_tokens"], "The length of an output.", Spread(|m| &m.output_length)),
];

enum Source {
    Level(fn(&Meters) -> usize),
    Share(fn(&Meters) -> f64),
    Count(fn(&Meters) -> u64),
    Spread(fn(&Meters) -> &Histogram),
    Outcomes,
}

/// One replica's figures. The engine's own are read at each scrape.
#[derive(Debug)]
pub(super) struct Meters {
    engine: Engine,
    finished: [Counter; OUTCOMES.len()],
    pub prompt_tokens: Counter,
    pub generation_tokens: Counter,
    pub time_to_first_token: Histogram,
    pub time_per_token: Histogram,
    pub mean_time_per_token: Histogram,
    pub latency: Histogram,
    pub queue_time: Histogram,
    pub prefill_time: Histogram,
    pub decode_time: Histogram,
    pub inference_time: Histogram,
    pub prompt_length: Histogram,
    pub output_length: Histogram,
}

impl Meters {
    fn new(engine: &Engine) -> Self {
        // From a millisecond to 17 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 21));
        // 1, 2, 5, 10 and so on, as vLLM's heat maps have them.
        let tokens = || Histogram::new(exponential_buckets(1.0, 10.0, 7).flat_map(|ten| [ten, 2.0 * ten, 5.0 * ten]));
        Self {
            engine: engine.clone(),
            finished: Default::default(),
            prompt_tokens: Counter::default(),
            generation_tokens: Counter::default(),
            time_to_first_token: seconds(),
            time_per_token: seconds(),
            mean_time_per_token: seconds(),
            latency: seconds(),
            queue_time: seconds(),
            prefill_time: seconds(),
            decode_time: seconds(),
            inference_time: seconds(),
            prompt_length: tokens(),
            output_length: tokens(),
        }
    }

    pub fn count_finished(&self, outcome: &str) {
        if let Some(index) = OUTCOMES.iter().position(|&known| known == outcome) {
            self.finished[index].inc();
        }
    }
}

pub(super) struct Metrics {
    registry: Registry,
    /// By replica.
    pub meters: Arc<[Meters]>,
    responses: Family<[(&'static str, u16); 1], Counter>,
}

impl Metrics {
    pub fn new(replicas: &Replicas, model_name: &str) -> Self {
        let meters: Arc<[_]> = replicas.engines().iter().map(Meters::new).collect();
        let (mut registry, responses) = (Registry::default(), Family::default());
        registry.register("ascend_llm_http_responses", "Responses of the APIs, by status", Family::clone(&responses));
        registry.register_collector(Box::new(Table { meters: meters.clone(), model_name: model_name.into() }));
        Self { registry, meters, responses }
    }

    pub fn render(&self) -> Result<Response> {
        let mut page = String::new();
        text::encode(&mut page, &self.registry).map_err(|_| ApiError::internal("cannot write the metrics"))?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], page).into_response())
    }
}

#[derive(Debug)]
struct Table {
    meters: Arc<[Meters]>,
    model_name: String,
}

impl Collector for Table {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (ours, theirs, help, source) in TABLE {
            self.write(&mut encoder, &format!("ascend_llm_{ours}"), help, source, false)?;
            for name in *theirs {
                self.write(&mut encoder, &format!("vllm:{name}"), help, source, true)?;
            }
        }
        Ok(())
    }
}

impl Table {
    fn write(
        &self,
        encoder: &mut DescriptorEncoder,
        name: &str,
        help: &str,
        source: &Source,
        as_vllm: bool,
    ) -> fmt::Result {
        let kind = match source {
            Level(_) | Share(_) => MetricType::Gauge,
            Count(_) | Outcomes => MetricType::Counter,
            Spread(_) => MetricType::Histogram,
        };
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        // A lone replica's figures have no labels under our names.
        if let ([meters], false, false) = (&*self.meters, as_vllm, matches!(source, Outcomes)) {
            return source.encode(meters, 0, family);
        }
        for (replica, meters) in self.meters.iter().enumerate() {
            let mut labels = Vec::new();
            labels.extend((as_vllm || self.meters.len() > 1).then(|| ("engine", replica.to_string())));
            labels.extend(as_vllm.then(|| ("model_name", self.model_name.clone())));
            if !matches!(source, Outcomes) {
                source.encode(meters, 0, family.encode_family(&labels)?)?;
                continue;
            }
            for (index, outcome) in OUTCOMES.into_iter().enumerate() {
                let reason = (if as_vllm { "finished_reason" } else { "reason" }, outcome.to_owned());
                source.encode(meters, index, family.encode_family(&[&labels[..], &[reason]].concat())?)?;
            }
        }
        Ok(())
    }
}

impl Source {
    /// Only [`Outcomes`] has a value for each `outcome`.
    fn encode(&self, meters: &Meters, outcome: usize, encoder: MetricEncoder) -> fmt::Result {
        match self {
            Level(read) => ConstGauge::new(read(meters) as i64).encode(encoder),
            Share(read) => ConstGauge::new(read(meters)).encode(encoder),
            Count(read) => ConstCounter::new(read(meters)).encode(encoder),
            Spread(find) => find(meters).encode(encoder),
            Outcomes => meters.finished[outcome].encode(encoder),
        }
    }
}

pub(super) async fn count_response(State(shared): State<Arc<Shared>>, response: Response) -> Response {
    shared.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}
