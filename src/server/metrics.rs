//! Figures for Prometheus. Labels come from fixed lists, never from a request.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::Engine;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub(super) struct Metrics {
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub cache_hits: Counter,
    pub generated_tokens: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub first_token_seconds: Histogram,
    pub request_seconds: Histogram,
    requests: Counters,
    refusals: Counters,
    healthy: Gauge,
    slots: Gauge,
    slots_active: Gauge,
    queued: Gauge,
    checkpoints: Gauge,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("redraft");
        let r = &mut registry;
        let counter = |r: &mut Registry, name, help| add(r, name, help, Counter::default());
        let gauge = |r: &mut Registry, name, help| add(r, name, help, Gauge::default());
        let seconds =
            |r: &mut Registry, name, help| add(r, name, help, Histogram::new(exponential_buckets(0.01, 2.0, 17)));
        Self {
            prompt_tokens: counter(r, "prompt_tokens", "Prompt tokens of the requests that got a slot"),
            cached_tokens: counter(r, "cached_tokens", "Prompt tokens that came from the prefix cache"),
            cache_hits: counter(r, "cache_hits", "Requests that resumed from the prefix cache"),
            generated_tokens: counter(r, "generated_tokens", "Generated tokens"),
            drafted_tokens: counter(r, "drafted_tokens", "Drafts verified in finished replies"),
            accepted_tokens: counter(r, "accepted_tokens", "Drafts accepted in finished replies"),
            first_token_seconds: seconds(
                r,
                "time_to_first_token_seconds",
                "From a request's arrival to its first token",
            ),
            request_seconds: seconds(r, "request_duration_seconds", "From a request's arrival to its end"),
            requests: add(r, "requests", "Requests that the engine took, by how they ended", Counters::default()),
            refusals: add(r, "refusals", "Requests that were refused, by error code", Counters::default()),
            healthy: gauge(r, "healthy", "Whether the engine takes requests"),
            slots: gauge(r, "slots", "The most requests that run at once"),
            slots_active: gauge(r, "slots_active", "Requests that have a slot"),
            queued: gauge(r, "requests_queued", "Requests that wait for a slot"),
            checkpoints: gauge(r, "cache_checkpoints", "Prefixes in the cache"),
            registry,
        }
    }

    pub fn count_request(&self, outcome: &'static str) {
        self.requests.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn count_refusal(&self, code: &'static str) {
        self.refusals.get_or_create(&[("code", code)]).inc();
    }

    pub fn page(&self, engine: &Engine) -> String {
        let status = engine.status();
        self.healthy.set(engine.health().is_ok().into());
        self.slots.set(engine.info().slots as i64);
        self.slots_active.set(status.active as i64);
        self.queued.set(status.queued as i64);
        self.checkpoints.set(status.checkpoints as i64);
        let mut page = String::new();
        prometheus_client::encoding::text::encode(&mut page, &self.registry).expect("a String takes any text");
        page
    }
}
