//! The HTTP server: routes, the token, and bounds on what a client can hold.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::StreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::address::listen_addresses;
use super::answer::FrameSource;
use super::metrics::{self, Metrics};
use super::origin::ReadFrames;
use super::stall::StallGuard;
use super::wire::{MAX_REQUEST_BYTES, ROUTE, Request};
use crate::error::{Error, Kind, Result, Setting};
use crate::node::cache::Cache;
use crate::runtime::{Runtime, Task};
use crate::store::Store;
use crate::text::escaped;

/// For the head of a request, and again for its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection carries one request, so this bounds a client that reads slowly.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(300);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const TRIM_INTERVAL: Duration = Duration::from_secs(30);
const MOST_CONNECTIONS: u64 = 2048;
const BUFFER_BYTES: usize = 32 << 10;

pub struct ServeOptions {
    pub listen: String,
    pub cache: Arc<Cache>,
    pub token: Option<String>,
    /// The store to read through to.
    pub origin: Option<Arc<Store>>,
}

struct Server {
    source: Arc<FrameSource>,
    /// Hashes of BLAKE3's type are compared in constant time.
    token: Option<blake3::Hash>,
}

/// Serves the cache until `shutdown`.
pub async fn serve(
    runtime: &Runtime,
    options: ServeOptions,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    serve_with_metrics(runtime, options, Arc::default(), shutdown).await
}

/// The same for a caller that shows the metrics elsewhere too.
pub async fn serve_with_metrics(
    runtime: &Runtime,
    options: ServeOptions,
    metrics: Arc<Metrics>,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let ServeOptions { listen, cache, token, origin } = options;
    let listener = bind(&listen, token.as_deref())?;
    let read_frames = origin
        .map(|store| Box::new(move |pack, frames| store.read_frames(pack, frames)) as ReadFrames);
    run(runtime, listener, &cache, token.as_deref(), read_frames, metrics, shutdown).await;
    Ok(())
}

pub(super) fn bind(listen: &str, token: Option<&str>) -> Result<TcpListener> {
    let mut failure = ErrorKind::AddrNotAvailable;
    for address in listen_addresses(listen, token)? {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let bound = socket.and_then(|socket| {
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            // A fleet connects all at once, and a dropped SYN costs a second.
            let listener = socket.listen(MOST_CONNECTIONS as u32)?;
            Ok((listener.local_addr()?, listener))
        });
        match bound {
            Ok((address, listener)) => {
                tracing::info!("listening on {address}");
                return Ok(listener);
            }
            Err(error) => failure = error.kind(),
        }
    }
    let (kind, hint) = match failure {
        ErrorKind::AddrInUse => (Kind::Busy, "stop what listens there, or choose another port"),
        ErrorKind::PermissionDenied => (Kind::Denied, "choose a port above 1023"),
        _ => (Kind::Unavailable, "give --listen an address of this machine"),
    };
    Err(Error::new(kind, format!("cannot listen on {}: {failure}", escaped(listen)))
        .adjust(Setting::Peers, hint))
}

pub(super) async fn run(
    runtime: &Runtime,
    listener: TcpListener,
    cache: &Arc<Cache>,
    token: Option<&str>,
    read_frames: Option<ReadFrames>,
    metrics: Arc<Metrics>,
    shutdown: impl Future<Output = ()>,
) {
    let source = FrameSource::new(runtime, cache, read_frames, metrics.clone());
    let _trimming = Task::spawn(keep_trimmed(runtime.clone(), cache.clone(), metrics.clone()));
    let token = super::trimmed(token).map(|token| blake3::hash(token.as_bytes()));
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/metrics", get(show_metrics))
        .route(ROUTE, post(frames))
        .with_state(Arc::new(Server { source: source.clone(), token }));

    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .keep_alive(false)
        .max_buf_size(BUFFER_BYTES);
    let places = Arc::new(Semaphore::new(most_connections(runtime)));
    let graceful = GracefulShutdown::new();
    let mut shutdown = pin!(shutdown);
    loop {
        let next = async { (places.clone().acquire_owned().await, listener.accept().await) };
        let (place, accepted) = tokio::select! {
            next = next => next,
            () = &mut shutdown => break,
        };
        let Ok((socket, _)) = accepted else {
            // Out of descriptors, most likely: wait for some to close.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let (source, places) = (source.clone(), places.clone());
        let is_crowded = move || source.is_busy() || places.available_permits() == 0;
        let socket = StallGuard::new(socket, is_crowded);
        let service = TowerToHyperService::new(routes.clone());
        let connection = graceful.watch(http.serve_connection(TokioIo::new(socket), service));
        let open = metrics.connections.clone();
        tokio::spawn(async move {
            open.inc();
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            open.dec();
            drop(place);
        });
    }
    drop(listener);
    let _ = timeout(SHUTDOWN_TIMEOUT, graceful.shutdown()).await;
}

/// Leaves half of the descriptors to the cache and the store.
fn most_connections(runtime: &Runtime) -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let each = 2 * BUFFER_BYTES as u64;
    (runtime.limits().budget(MOST_CONNECTIONS * each, 4) / each).min(descriptors / 2).max(1)
        as usize
}

/// Holds the cap against what other processes write, too.
async fn keep_trimmed(runtime: Runtime, cache: Arc<Cache>, metrics: Arc<Metrics>) {
    loop {
        let cache = cache.clone();
        metrics.cache_bytes.set(runtime.disk().run(move || cache.maintain()).await as i64);
        sleep(TRIM_INTERVAL).await;
    }
}

async fn show_metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], server.source.metrics.text())
}

async fn frames(State(server): State<Arc<Server>>, headers: HeaderMap, body: Body) -> Response {
    let metrics = &server.source.metrics;
    // Read before refusing: closing on unread bytes resets the connection, and the reason is lost.
    let body = timeout(REQUEST_TIMEOUT, to_bytes(body, MAX_REQUEST_BYTES)).await;
    if !server.admits(&headers) {
        metrics.requests("denied").inc();
        let challenge = [(WWW_AUTHENTICATE, "Bearer")];
        return (StatusCode::UNAUTHORIZED, challenge, "the token is missing or wrong\n")
            .into_response();
    }
    let request = match body {
        Ok(Ok(body)) => Request::decode(&body).map_err(|_| StatusCode::BAD_REQUEST),
        Ok(Err(_)) => Err(StatusCode::PAYLOAD_TOO_LARGE),
        Err(_) => Err(StatusCode::REQUEST_TIMEOUT),
    };
    metrics.requests(if request.is_ok() { "ok" } else { "invalid" }).inc();
    match request {
        Ok(request) => {
            let answer = server.source.clone().answer(request).map(Ok::<_, Infallible>);
            ([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(answer))
                .into_response()
        }
        Err(status) => status.into_response(),
    }
}

impl Server {
    fn admits(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then(|| blake3::hash(token))
        });
        self.token.is_none_or(|token| given == Some(token))
    }
}
