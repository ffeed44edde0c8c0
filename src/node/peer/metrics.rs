//! What `/metrics` tells. The names are a promise.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type CountedBy = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Metrics {
    registry: Registry,
    requests: CountedBy,
    frames: CountedBy,
    pub sent_bytes: Counter,
    pub damaged_frames: Counter,
    pub store_bytes: Counter,
    pub store_errors: Counter,
    pub connections: Gauge,
    pub cache_bytes: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(to: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            to.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("onggi_peer");
        let to = &mut registry;
        let metrics = Self {
            requests: add(to, "requests", "Requests for frames, by outcome"),
            frames: add(to, "frames", "Frames asked for, by where they came from"),
            sent_bytes: add(to, "sent_bytes", "Payload sent to clients, as stored"),
            damaged_frames: add(to, "damaged_frames", "Cached frames found damaged and removed"),
            store_bytes: add(to, "store_bytes", "Payload read from the store, as stored"),
            store_errors: add(to, "store_errors", "Reads from the store that failed"),
            connections: add(to, "connections", "Open connections"),
            cache_bytes: add(to, "cache_bytes", "Size of the cache when last measured"),
            registry,
        };
        // A series that appears only with its first event has no rate for that event.
        for outcome in ["ok", "denied", "invalid"] {
            metrics.requests(outcome);
        }
        for source in ["cache", "store", "absent"] {
            metrics.frames(source);
        }
        metrics
    }

    pub fn requests(&self, outcome: &'static str) -> Counter {
        self.requests.get_or_create(&[("outcome", outcome)]).clone()
    }

    pub fn frames(&self, source: &'static str) -> Counter {
        self.frames.get_or_create(&[("source", source)]).clone()
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}
