//! Credentials from the AWS chain, renewed before they expire and when the server says they have.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::failure;
use crate::error::{Error, Kind, Result};

/// Credentials are renewed this long before they expire, or halfway if they are short-lived.
const MARGIN: Duration = Duration::from_secs(300);
/// How long a failed renewal stands, so that a source in trouble is not asked by every request.
const PAUSE: Duration = Duration::from_secs(1);
/// Generous, because a `credential_process` may be asking a person.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Keys(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    chain: SharedCredentialsProvider,
    held: Mutex<Option<Held>>,
    /// Locked while renewing, and holding the last failure.
    renewal: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

#[derive(Clone, Debug)]
struct Held {
    credentials: Credentials,
    renew_at: Option<Instant>,
}

impl Keys {
    pub fn new(chain: SharedCredentialsProvider) -> Self {
        Self(Arc::new(Shared { chain, held: Mutex::default(), renewal: Default::default() }))
    }

    /// Has the next request renew the credentials, and says whether they are of a kind that can be.
    pub fn expire(&self) -> bool {
        let mut held = self.0.held.lock();
        let renew_at = held.as_mut().and_then(|held| held.renew_at.as_mut());
        renew_at.map(|renew_at| *renew_at = Instant::now()).is_some()
    }

    fn fresh(&self) -> Option<Credentials> {
        let held = self.0.held.lock().clone()?;
        held.renew_at.is_none_or(|at| Instant::now() < at).then_some(held.credentials)
    }

    async fn current(&self) -> Result<Credentials> {
        if let Some(credentials) = self.fresh() {
            return Ok(credentials);
        }
        let mut failed = self.0.renewal.lock().await;
        if let Some(credentials) = self.fresh() {
            return Ok(credentials);
        }
        let error = match &*failed {
            Some((at, error)) if at.elapsed() < PAUSE => error.clone(),
            _ => match self.renew().await {
                Ok(credentials) => return Ok(credentials),
                Err(error) => failed.insert((Instant::now(), error)).1.clone(),
            },
        };
        // A source that worked before is worth waiting for.
        match self.0.held.lock().clone() {
            Some(old) if old.credentials.expiry() > Some(SystemTime::now()) => Ok(old.credentials),
            Some(_) => Err(Error { kind: Kind::Unavailable, ..error }.transient()),
            None => Err(error),
        }
    }

    async fn renew(&self) -> Result<Credentials> {
        let credentials = timeout(SOURCE_TIMEOUT, self.0.chain.provide_credentials())
            .await
            .unwrap_or_else(|_| Err(CredentialsError::provider_timed_out(SOURCE_TIMEOUT)))
            .map_err(|error| failure::no_credentials(&error))?;
        let token = credentials.session_token().unwrap_or_default();
        // The SDK panics on what cannot go into a header, and would print it.
        if !credentials.access_key_id().bytes().chain(token.bytes()).all(|b| b.is_ascii_graphic()) {
            return Err(Error::new(
                Kind::Denied,
                "the AWS access key or session token is malformed",
            )
            .hint("remove any space or line end from it"));
        }
        let renew_at = credentials.expiry().and_then(|expiry| {
            let life = expiry.duration_since(SystemTime::now()).unwrap_or_default();
            Instant::now().checked_add((life - MARGIN.min(life / 2)).max(PAUSE))
        });
        *self.0.held.lock() = Some(Held { credentials: credentials.clone(), renew_at });
        Ok(credentials)
    }
}

impl ProvideCredentials for Keys {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.current().await.map_err(CredentialsError::provider_error)
        })
    }
}
