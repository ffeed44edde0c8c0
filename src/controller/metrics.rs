//! `/healthz` and `/metrics`. The names are a promise.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::fleet::Fleet;
use crate::error::{Error, Result};
use crate::kubernetes::artifact_set::VariantState;
use crate::runtime::Task;
use crate::text::escaped;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    registry: Arc<Registry>,
    leading: Gauge,
    variants: Family<[(&'static str, &'static str); 1], Gauge>,
    pub api_writes: Counter,
    pub api_errors: Counter,
    pub store_requests: Counter,
    pub store_errors: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("onggi_controller");
        let (leading, variants) = (Gauge::default(), Family::default());
        registry.register("leading", "1 while this controller is the leader", leading.clone());
        registry.register("variants", "Variants of all sets, by state", variants.clone());
        let [api_writes, api_errors, store_requests, store_errors] = [
            ("api_writes", "Writes to the Kubernetes API, apart from the election's"),
            ("api_errors", "Those that failed"),
            ("store_requests", "Requests to the store"),
            ("store_errors", "Polls in which the store could not be used"),
        ]
        .map(|(name, help)| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        });
        let registry = Arc::new(registry);
        Self { registry, leading, variants, api_writes, api_errors, store_requests, store_errors }
    }

    /// A standby reports no variants, so that a sum over the pods is right.
    pub fn set_leading(&self, is_leading: bool) {
        self.leading.set(is_leading.into());
        self.variants.clear();
    }

    pub fn count_variants(&self, fleet: &Fleet) {
        use VariantState::{Compiling, Failed, NoMatch, Ready, Warming};
        for state in [Ready, Warming, Compiling, NoMatch, Failed] {
            let variants = fleet.sets.values().flat_map(|set| set.variants());
            let count = variants.filter(|variant| variant.state == state).count();
            self.variants.get_or_create(&[("state", state.name())]).set(count as i64);
        }
    }

    /// Serves for as long as the task is kept.
    pub async fn serve(&self, address: &str) -> Result<Task<()>> {
        // A pod's IPv6 address comes without brackets.
        let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
        let refused = |reason: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot listen on {}: {reason}", escaped(address)))
                .hint("give an address of this machine and a free port, such as 127.0.0.1:7422")
        };
        let port = port.parse::<u16>().map_err(|_| refused(&"it has no port"))?;
        let bound = TcpListener::bind((host.trim_matches(['[', ']']), port)).await;
        let listener = bound.map_err(|error| refused(&error))?;
        let registry = self.registry.clone();
        let metrics = move || async move {
            let mut text = String::new();
            prometheus_client::encoding::text::encode(&mut text, &registry)
                .expect("writing to a string cannot fail");
            ([(CONTENT_TYPE, OPEN_METRICS)], text)
        };
        let routes =
            Router::new().route("/healthz", get(async || "ok\n")).route("/metrics", get(metrics));
        Ok(Task::spawn(async move { drop(axum::serve(listener, routes).await) }))
    }
}
