//! One request to one peer, and its timeouts.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::StatusCode;
use http::header::{AUTHORIZATION, HOST};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::running_time::spend;
use super::wire::{AnswerReader, Item, ROUTE, Request};
use crate::format::pack::PackedFrame;
use crate::runtime::Task;

/// How long a peer may be silent, or how far it may fall behind the slowest rate.
const GRACE: Duration = Duration::from_secs(3);
/// The same for a peer that says it is waiting, for the store or for its turn.
const LONGEST_QUEUE: Duration = Duration::from_secs(10);
/// What a keep-alive counts for at least, so that a flood of them ends too.
const LEAST_WAIT: Duration = Duration::from_millis(100);
/// In bytes a second: the slowest that all our requests may be together, and that any one may be.
const SLOWEST_TOTAL_RATE: u32 = 4_000_000;
const SLOWEST_RATE: u32 = 200_000;
const BUFFER_BYTES: usize = 256 << 10;

/// Why a peer is not asked again. It completes "going on without the peer: …".
type Fault = String;

/// How many requests share our link.
#[derive(Default)]
pub struct Load(AtomicU32);

/// The time that a peer has left. Waiting for it spends time and its bytes earn time.
struct Patience<'a> {
    left: Duration,
    queue_left: Duration,
    load: &'a Load,
}

impl<'a> Patience<'a> {
    fn new(load: &'a Load) -> Self {
        load.0.fetch_add(1, Relaxed);
        Self { left: GRACE, queue_left: LONGEST_QUEUE, load }
    }

    async fn wait<T>(&mut self, step: impl Future<Output = T>) -> Option<T> {
        spend(&mut self.left, step).await
    }

    fn received(&mut self, bytes: usize) {
        let rate = SLOWEST_RATE.max(SLOWEST_TOTAL_RATE / self.load.0.load(Relaxed));
        let earned_at = |rate| Duration::from_secs(bytes as u64) / rate;
        self.left = GRACE.min(self.left + earned_at(rate));
        self.queue_left = LONGEST_QUEUE.min(self.queue_left + earned_at(SLOWEST_RATE));
    }

    fn told_to_wait(&mut self) {
        let granted = self.queue_left.min(GRACE - self.left);
        self.queue_left = self.queue_left.saturating_sub(granted.max(LEAST_WAIT));
        self.left += granted;
    }
}

impl Drop for Patience<'_> {
    fn drop(&mut self) {
        self.load.0.fetch_sub(1, Relaxed);
    }
}

pub struct Exchange<'a> {
    body: Incoming,
    unread: Bytes,
    answer: AnswerReader<'a>,
    patience: Patience<'a>,
    _connection: Task<hyper::Result<()>>,
}

impl<'a> Exchange<'a> {
    /// Uses a connection of its own: a request is worth megabytes, and a pooled connection that
    /// has gone stale would pass for a dead peer.
    pub async fn start(
        address: SocketAddr,
        token: Option<&str>,
        request: &'a Request,
        load: &'a Load,
    ) -> Result<Self, Fault> {
        let mut post = http::Request::post(ROUTE).header(HOST, address.to_string());
        if let Some(token) = token {
            post = post.header(AUTHORIZATION, format!("Bearer {token}").into_bytes());
        }
        let post = post
            .body(Full::new(Bytes::from(request.encode())))
            .map_err(|_| "ONGGI_PEER_TOKEN has a control character")?;

        let asking = async {
            let socket = TcpStream::connect(address).await.map_err(|e| e.kind().to_string())?;
            let _ = socket.set_nodelay(true);
            let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
                .max_buf_size(BUFFER_BYTES)
                .handshake(TokioIo::new(socket))
                .await
                .map_err(|error| error.to_string())?;
            let connection = Task::spawn(connection);
            let response = sender.send_request(post).await.map_err(|error| error.to_string())?;
            Ok::<_, Fault>((response, connection))
        };
        let mut patience = Patience::new(load);
        let (response, _connection) = patience.wait(asking).await.ok_or("it does not answer")??;
        match response.status() {
            StatusCode::OK => Ok(Self {
                body: response.into_body(),
                unread: Bytes::new(),
                answer: AnswerReader::new(request),
                patience,
                _connection,
            }),
            StatusCode::UNAUTHORIZED if token.is_some() => {
                Err("it refuses our token; set ONGGI_PEER_TOKEN to the peer's".into())
            }
            StatusCode::UNAUTHORIZED => Err("it wants a token; set ONGGI_PEER_TOKEN".into()),
            status => Err(format!("it answers with HTTP {status}")),
        }
    }

    /// The next frame that the peer has, verified, or `None` once every frame is settled.
    pub async fn next(&mut self) -> Result<Option<(PackedFrame, Bytes)>, Fault> {
        while !self.answer.is_done() {
            let mut input = &self.unread[..];
            let item = self.answer.next(&mut input).map_err(|_| "it sends wrong bytes")?;
            let taken = self.unread.len() - input.len();
            self.unread.advance(taken);
            if item != Some(Item::Wait) {
                self.patience.received(taken);
            }
            match item {
                Some(Item::Present(packed, stored)) => return Ok(Some((packed, stored.into()))),
                Some(Item::Absent) => {}
                Some(Item::Wait) => {
                    self.patience.told_to_wait();
                    if self.patience.queue_left.is_zero() {
                        return Err("it keeps us waiting".into());
                    }
                }
                None => self.receive().await?,
            }
        }
        Ok(None)
    }

    async fn receive(&mut self) -> Result<(), Fault> {
        let part = self.patience.wait(self.body.frame()).await.ok_or("it is too slow")?;
        let data = part.and_then(|part| part.ok()?.into_data().ok());
        self.unread = data.ok_or("it broke off its answer")?;
        Ok(())
    }
}
