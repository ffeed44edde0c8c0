//! A backend made reliable: retries, resumed downloads and counted traffic.

use std::future::Future;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::time::Instant;

use super::{Backend, Body, Object};
use crate::context::Ctx;
use crate::digest::Nonce;
use crate::error::{Error, Result};
use crate::text::size;

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);
/// How long a call may fail without progress before the run gives up.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    backend: Arc<dyn Backend>,
    ctx: Ctx,
}

#[derive(Default)]
struct Backoff {
    failures: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Waits before another attempt, or gives `error` back if there should be none.
    async fn after(&mut self, error: Error, client: &Client) -> Result<()> {
        let since = *self.since.get_or_insert_with(Instant::now);
        if !error.transient || since.elapsed() > PATIENCE {
            return Err(error);
        }
        tracing::debug!("retrying: {}", error.cause);
        let delay = (FIRST_DELAY * (1 << self.failures.min(10))).min(LONGEST_DELAY);
        self.failures += 1;
        tokio::time::sleep(delay.mul_f64(0.5 + client.ctx.jitter() / 2.0)).await;
        Ok(())
    }
}

impl Client {
    pub fn new(backend: Arc<dyn Backend>, ctx: Ctx) -> Self {
        Self { backend, ctx }
    }

    pub fn ctx(&self) -> &Ctx {
        &self.ctx
    }

    pub fn location(&self) -> String {
        self.backend.location()
    }

    async fn retried<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::default();
        loop {
            self.ctx.traffic.requests.add(1);
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => backoff.after(error, self).await?,
            }
        }
    }

    /// A whole object, counted as metadata. One larger than `limit` is corrupt.
    pub async fn get(&self, key: &str, limit: u64) -> Result<Option<Bytes>> {
        self.collect(key, None, limit).await
    }

    /// As much of `range` as the object has, counted as metadata.
    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let limit = range.end - range.start;
        self.collect(key, Some(range), limit).await
    }

    async fn collect(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        limit: u64,
    ) -> Result<Option<Bytes>> {
        self.retried(|| async {
            let Some(mut download) = self.backend.get(key, range.clone()).await? else {
                return Ok(None);
            };
            let mut bytes = Vec::new();
            while let Some(part) = download.body.next().await.transpose()? {
                self.ctx.traffic.metadata.add(part.len() as u64);
                if download.len.max((bytes.len() + part.len()) as u64) > limit {
                    return Err(Error::corrupt(format!("{key} is larger than {}", size(limit))));
                }
                bytes.extend_from_slice(&part);
            }
            Ok(Some(bytes.into()))
        })
        .await
    }

    /// Streams payload. Nothing is requested before the first read.
    pub fn read(&self, key: String, range: Range<u64>) -> RangeReader {
        RangeReader { client: self.clone(), key, unread: range, body: None, held: Bytes::new() }
    }

    /// Writes under a key that may be written again: the header, a lease or a seal.
    pub async fn put(&self, key: &str, body: Body) -> Result<()> {
        self.retried(|| self.backend.put(key, body.clone())).await
    }

    /// Writes under a fresh key on every attempt, so that an attempt which lands late cannot bring
    /// back a key that was deleted meanwhile. Returns the nonce of the attempt that succeeded.
    pub async fn put_new(
        &self,
        mut key: impl FnMut(Nonce) -> String + Send,
        body: Body,
    ) -> Result<Nonce> {
        self.retried(|| {
            let nonce = self.ctx.nonce();
            let (key, body) = (key(nonce), body.clone());
            async move { self.backend.put(&key, body).await.map(|()| nonce) }
        })
        .await
    }

    pub async fn stat(&self, key: &str) -> Result<Option<Object>> {
        self.retried(|| self.backend.stat(key)).await
    }

    /// Every key that starts with `prefix`, sorted.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        let mut objects = Vec::new();
        let mut next = None;
        loop {
            let page = self.retried(|| self.backend.list(prefix, next.clone())).await?;
            objects.extend(page.objects);
            next = page.next;
            if next.is_none() {
                objects.sort_by(|a, b| a.key.cmp(&b.key));
                return Ok(objects);
            }
        }
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.retried(|| self.backend.delete(key)).await
    }

    pub async fn is_empty(&self) -> Result<bool> {
        self.retried(|| self.backend.is_empty()).await
    }

    pub async fn now(&self) -> Result<SystemTime> {
        self.retried(|| self.backend.now()).await
    }

    pub async fn sweep(&self, before: SystemTime) -> Result<()> {
        self.retried(|| self.backend.sweep(before)).await
    }
}

/// Reads one range of an object in pieces, asking again for the rest when the body breaks.
pub struct RangeReader {
    client: Client,
    key: String,
    /// What has not arrived yet.
    unread: Range<u64>,
    body: Option<BoxStream<'static, Result<Bytes>>>,
    /// What has arrived and not been taken.
    held: Bytes,
}

impl RangeReader {
    /// The next `len` bytes. An object that is missing or ends early is `Kind::Corrupt`.
    pub async fn take(&mut self, len: usize) -> Result<Bytes> {
        if self.held.is_empty() && len > 0 {
            self.held = self.receive().await?;
        }
        if self.held.len() >= len {
            return Ok(self.held.split_to(len));
        }
        let mut bytes = Vec::with_capacity(len);
        loop {
            let usable = self.held.len().min(len - bytes.len());
            bytes.extend_from_slice(&self.held[..usable]);
            self.held.advance(usable);
            if bytes.len() == len {
                return Ok(bytes.into());
            }
            self.held = self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_receive().await {
                Ok(part) => return Ok(part),
                Err(error) => backoff.after(error, &self.client).await?,
            }
        }
    }

    async fn try_receive(&mut self) -> Result<Bytes> {
        let traffic = &self.client.ctx.traffic;
        let cut_short = || Error::corrupt(format!("{} is cut short", self.key));
        let mut body = match self.body.take() {
            Some(body) => body,
            None if self.unread.is_empty() => return Err(cut_short()),
            None => {
                traffic.requests.add(1);
                let download =
                    self.client.backend.get(&self.key, Some(self.unread.clone())).await?;
                download.ok_or_else(|| Error::corrupt(format!("{} is missing", self.key)))?.body
            }
        };
        let part = body.next().await.ok_or_else(cut_short)??;
        traffic.read.add(part.len() as u64);
        self.unread.start += part.len() as u64;
        self.body = Some(body);
        Ok(part)
    }
}
