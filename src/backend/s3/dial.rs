//! Opening connections: TCP, through a proxy or not, and TLS when the address asks for it.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use aws_smithy_runtime_api::box_error::BoxError;
use futures::{FutureExt, TryFutureExt};
use http::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower::{Service, service_fn};

use super::tls::TlsSetup;
use crate::error::{Error, Result, Setting};

#[derive(Clone)]
pub struct Dialer {
    tls: Arc<TlsSetup>,
}

impl Dialer {
    pub fn new(tls: TlsSetup) -> Self {
        Self { tls: Arc::new(tls) }
    }

    pub async fn dial(self, target: Uri, proxy: Option<Intercept>) -> Result<Wire, BoxError> {
        let Some(proxy) = proxy else { return self.direct(target).await };
        if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
            let error = Error::invalid("SOCKS proxies are not supported").adjust(
                Setting::Store,
                "name an HTTP proxy in HTTPS_PROXY, or list the store in NO_PROXY",
            );
            return Err(error.into());
        }
        if !is_https(&target) {
            return Ok(Wire { forwarded: true, ..self.direct(proxy.uri().clone()).await? });
        }
        let dialer = self.clone();
        let to_proxy =
            service_fn(move |proxy: Uri| dialer.clone().direct(proxy).map_ok(TokioIo::new).boxed());
        let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        let wire = tunnel.call(target.clone()).boxed().await?.into_inner();
        self.secure(wire, &target).await
    }

    async fn direct(self, target: Uri) -> Result<Wire, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let socket = tcp.call(target.clone()).await?.into_inner();
        let progress =
            SocketProgress { socket: Mutex::new(Some(socket.as_raw_fd())), written: 0.into() };
        let wire = Wire::new(Box::new(socket), Arc::new(progress));
        if is_https(&target) { self.secure(wire, &target).await } else { Ok(wire) }
    }

    async fn secure(&self, wire: Wire, target: &Uri) -> Result<Wire, BoxError> {
        let tls = self.tls.connector().await?;
        let host = target.host().unwrap_or_default().trim_matches(['[', ']']);
        let progress = wire.progress.0.clone();
        let secured = tls.connect(ServerName::try_from(host.to_owned())?, wire).await;
        if secured.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
            self.tls.reload().await;
        }
        Ok(Wire { innermost: false, ..Wire::new(Box::new(secured?), progress) })
    }
}

pub fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

/// A view of a socket from outside the task that drives it.
pub struct SocketProgress {
    /// Emptied before the socket closes.
    socket: Mutex<Option<RawFd>>,
    written: AtomicU64,
}

impl SocketProgress {
    /// Bytes that the other end has acknowledged, and bytes still in the kernel. Counting writes
    /// alone would not do: on a slow link the kernel's buffer takes minutes to drain.
    pub fn sent_and_queued(&self) -> (u64, u64) {
        let mut queued: libc::c_int = 0;
        if let Some(socket) = *self.socket.lock() {
            // SAFETY: the lock keeps the socket open, and this request writes one int.
            unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut queued) };
        }
        let queued = u64::try_from(queued).unwrap_or(0);
        (self.written.load(Relaxed).saturating_sub(queued), queued)
    }

    /// Ends the connection, even while its task is blocked on writing.
    pub fn hang_up(&self) {
        if let Some(socket) = *self.socket.lock() {
            // SAFETY: the lock keeps the socket open, and no memory is passed.
            unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
        }
    }
}

struct ProgressGuard(Arc<SocketProgress>);

impl Drop for ProgressGuard {
    fn drop(&mut self) {
        *self.0.socket.lock() = None;
    }
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection, or a layer of TLS on one.
pub struct Wire {
    /// Declared before `io`, so that it is dropped first.
    progress: ProgressGuard,
    io: Box<dyn Io>,
    /// Whether `io` is the socket itself.
    innermost: bool,
    /// Whether requests go to a proxy, which needs their whole URL.
    forwarded: bool,
}

impl Wire {
    fn new(io: Box<dyn Io>, progress: Arc<SocketProgress>) -> Self {
        Self { progress: ProgressGuard(progress), io, innermost: true, forwarded: false }
    }
}

impl Connection for Wire {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.forwarded).extra(self.progress.0.clone())
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.io).poll_write_vectored(cx, parts);
        if let (true, Poll::Ready(Ok(written))) = (self.innermost, &outcome) {
            self.progress.0.written.fetch_add(*written as u64, Relaxed);
        }
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
