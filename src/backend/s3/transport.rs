//! The HTTP client under the SDK. The SDK's own loads root certificates even for plain HTTP,
//! ignores `AWS_CA_BUNDLE`, and cannot tell a stalled upload from a slow one.
//!
//! It speaks HTTP/1.1 only, so that every transfer has a TCP connection of its own.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use futures::{FutureExt, TryFutureExt};
use http::header::{CONTENT_LENGTH, DATE, PROXY_AUTHORIZATION, RANGE};
use http::{Extensions, Request, Response, Uri};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use hyper_util::client::legacy::{self, ResponseFuture};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::dial::{Dialer, SocketProgress, is_https};
use super::failure;
use super::proxies::is_local;
use super::retry_window::RetryWindow;
use super::stall::{LinkStats, StallTimer, TICK};
use super::tls::TlsSetup;
use crate::backend::S3Settings;
use crate::error::{Error, Result};
use crate::runtime::ThreadPool;

/// The most that one connection holds in user space, each way.
const BUFFER: usize = 256 << 10;
/// Below the 20 s after which S3 closes an idle connection.
const KEEP_IDLE: Duration = Duration::from_secs(15);
/// How long a server that has never answered may be out of reach. It is more likely misnamed than
/// restarting, so this is short.
const FIRST_CONTACT: Duration = Duration::from_millis(1500);

type Route = Arc<dyn Fn(&Uri) -> Option<Intercept> + Send + Sync>;

#[derive(Clone)]
pub struct Transport {
    shared: Arc<ConnectionPool>,
    /// Credential providers set this, to pass quickly over a source that is not there.
    deadline: Option<Duration>,
}

struct ConnectionPool {
    send: Box<dyn Fn(Request<SdkBody>) -> ResponseFuture + Send + Sync>,
    route: Route,
    link: Arc<LinkStats>,
    first_contact: RetryWindow,
    latest_status: Mutex<Option<u16>>,
    /// Set by the first answer, and holding the latest `Date` header.
    answered: OnceLock<Mutex<Option<SystemTime>>>,
    let_in: AtomicBool,
}

impl Transport {
    pub fn for_store(settings: &S3Settings, disk: &ThreadPool) -> Self {
        let tls = TlsSetup::new(settings.ca_bundle.clone(), settings.skip_verification, disk);
        let proxies = settings.proxies.clone();
        Self::new(Dialer::new(tls), Arc::new(move |uri| proxies.route(uri)))
    }

    /// Credential sources on this node are never reached through a proxy, which would see the keys.
    pub fn for_credentials(settings: &S3Settings, disk: &ThreadPool) -> Self {
        let tls = TlsSetup::new(settings.ca_bundle.clone(), false, disk);
        let proxies = settings.proxies.clone();
        let route = move |uri: &Uri| proxies.route(uri).filter(|_| !is_local(uri));
        Self::new(Dialer::new(tls), Arc::new(route))
    }

    fn new(dialer: Dialer, route: Route) -> Self {
        let routing = route.clone();
        let connector = tower::service_fn(move |target: Uri| {
            let proxy = routing(&target);
            dialer.clone().dial(target, proxy).map_ok(TokioIo::new).boxed()
        });
        let client = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(KEEP_IDLE)
            .http1_max_buf_size(BUFFER)
            .build(connector);
        let shared = ConnectionPool {
            send: Box::new(move |request| client.request(request)),
            route,
            link: Arc::default(),
            first_contact: RetryWindow::new(FIRST_CONTACT),
            latest_status: Mutex::default(),
            answered: OnceLock::new(),
            let_in: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), deadline: None }
    }

    /// Whether any request has succeeded.
    pub fn was_let_in(&self) -> bool {
        self.shared.let_in.load(Relaxed)
    }

    /// The status of the latest answer, if there has been one since the last call.
    pub fn take_status(&self) -> Option<u16> {
        self.shared.latest_status.lock().take()
    }

    /// The server's clock at its latest answer.
    pub fn server_time(&self) -> Option<SystemTime> {
        *self.shared.answered.get()?.lock()
    }
}

impl ConnectionPool {
    async fn exchange(&self, mut request: Request<SdkBody>) -> Result<Response<SdkBody>> {
        let mut server = authority(request.uri());
        if let Some(proxy) = (self.route)(request.uri()) {
            server = format!("{server} through the proxy {}", authority(proxy.uri()));
            // A tunnel logs in when it is opened, and the server must not see the login.
            if let Some(login) = proxy.basic_auth().filter(|_| !is_https(request.uri())) {
                request.headers_mut().insert(PROXY_AUTHORIZATION, login.clone());
            }
        }
        let length = request.headers().get(CONTENT_LENGTH);
        let size = length.and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0);
        let mut timer = StallTimer::new(self.link.clone(), identity(&request));
        let connection = capture_connection(&mut request);
        let mut answer = pin!((self.send)(request));
        let mut sent = None;
        let response = loop {
            match timeout(TICK, &mut answer).await {
                Ok(Ok(response)) => break response,
                Ok(Err(error)) if error.is_connect() => {
                    return Err(self.unreachable(failure::connecting(&server, &error)));
                }
                Ok(Err(error)) => return Err(failure::broken(&server, &error)),
                Err(_) => {}
            }
            let progress = progress(&connection);
            if let Some((now, queued)) = progress.as_deref().map(SocketProgress::sent_and_queued) {
                timer.moved(now.saturating_sub(sent.replace(now).unwrap_or(now)));
                if size > 0 && queued == 0 {
                    timer.uploaded(size);
                }
            }
            if let Some(seconds) = timer.tick() {
                let Some(progress) = progress else {
                    return Err(self.unreachable(failure::not_connecting(&server, seconds)));
                };
                progress.hang_up();
                return Err(failure::stalled(&server, seconds));
            }
        };
        timer.answered();
        self.let_in.fetch_or(response.status().is_success(), Relaxed);
        *self.latest_status.lock() = Some(response.status().as_u16());
        let date = response.headers().get(DATE);
        *self.answered.get_or_init(Mutex::default).lock() =
            date.and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let tick = Box::pin(sleep(TICK));
        Ok(response.map(|body| SdkBody::from_body_1_x(TimedBody { body, timer, tick, server })))
    }

    fn unreachable(&self, mut error: Error) -> Error {
        error.transient &= self.answered.get().is_some() || self.first_contact.allows_retry();
        error
    }
}

fn authority(uri: &Uri) -> String {
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", uri.host().unwrap_or_default())
}

/// What stays the same when a request is tried again. For an upload, the key does not.
fn identity(request: &Request<SdkBody>) -> u64 {
    let mut hasher = DefaultHasher::new();
    let sums = ["content-md5", "x-amz-checksum-crc32c"];
    match sums.into_iter().find_map(|name| request.headers().get(name)) {
        Some(content) => content.hash(&mut hasher),
        None => (request.method(), request.uri(), request.headers().get(RANGE)).hash(&mut hasher),
    }
    hasher.finish()
}

fn progress(connection: &CaptureConnection) -> Option<Arc<SocketProgress>> {
    let mut extras = Extensions::new();
    connection.connection_metadata().as_ref()?.get_extras(&mut extras);
    extras.remove()
}

/// A response's body that fails when it stalls.
struct TimedBody {
    body: Incoming,
    timer: StallTimer,
    tick: Pin<Box<Sleep>>,
    server: String,
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            if let Some(Ok(frame)) = &frame {
                self.timer.moved(frame.data_ref().map_or(0, Bytes::len) as u64);
            }
            return Poll::Ready(frame.map(|it| it.map_err(|e| failure::broken(&self.server, &e))));
        }
        loop {
            ready!(self.tick.as_mut().poll(cx));
            self.tick.as_mut().reset(Instant::now() + TICK);
            if let Some(seconds) = self.timer.tick() {
                return Poll::Ready(Some(Err(failure::stalled(&self.server, seconds))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl HttpConnector for Transport {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let Self { shared, deadline } = self.clone();
        HttpConnectorFuture::new(async move {
            let request = request.try_into_http1x().map_err(|e| ConnectorError::user(e.into()))?;
            let response = timeout(deadline.unwrap_or(Duration::MAX), shared.exchange(request))
                .await
                .map_err(|elapsed| ConnectorError::timeout(elapsed.into()))?
                .map_err(|error| ConnectorError::io(BoxError::from(error)))?;
            HttpResponse::try_from(response).map_err(|e| ConnectorError::other(e.into(), None))
        })
    }
}

impl HttpClient for Transport {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        _: &RuntimeComponents,
    ) -> SharedHttpConnector {
        let deadline = settings.read_timeout();
        SharedHttpConnector::new(Self { shared: self.shared.clone(), deadline })
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}
