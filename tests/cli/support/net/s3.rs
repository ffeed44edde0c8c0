//! An S3 server in memory. `s3s` checks signatures; the rest follows what real servers answer.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::TryStreamExt;
use http::{Method, Request, Response};
use md5::{Digest, Md5};
use parking_lot::Mutex;
use s3s::access::{S3Access, S3AccessContext};
use s3s::auth::{S3Auth, SecretKey};
use s3s::config::{S3Config, StaticConfigProvider};
use s3s::dto::*;
use s3s::host::{S3Host, VirtualHost};
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::{S3Request, S3Response, S3Result, s3_error};

use super::http::{Authority, Server};
use super::{ACCESS_KEY, BUCKET, PREFIX, REGION, SECRET_KEY, store_at};

/// An access key that goes with [`SECRET_KEY`] and can only read and list.
pub const READ_ONLY_KEY: &str = "GK000000000000000000000002";

/// A host name under this one names a bucket.
pub const DOMAIN: &str = "s3.localhost";

/// Has the bucket [`BUCKET`]. The methods name keys relative to the store at [`S3::store`].
pub struct S3 {
    server: Server,
    state: Handle,
}

#[derive(Clone)]
struct Handle(Arc<Mutex<State>>);

struct State {
    objects: BTreeMap<String, (Bytes, SystemTime)>,
    /// Temporary access keys, and whether each has expired.
    sessions: HashMap<String, bool>,
    /// The access key that may do everything, and its secret.
    owner: (String, String),
    archived: HashMap<String, Archive>,
    versioned: bool,
    region: String,
    public: bool,
    page: usize,
    ahead: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Archive {
    Glacier,
    IntelligentTiering,
}

impl S3 {
    pub fn start() -> Self {
        Self::with(None)
    }

    pub fn start_https(authority: &Authority) -> Self {
        Self::with(Some(authority))
    }

    fn with(authority: Option<&Authority>) -> Self {
        let state = Handle(Arc::new(Mutex::new(State {
            objects: BTreeMap::new(),
            sessions: HashMap::new(),
            owner: (ACCESS_KEY.into(), SECRET_KEY.into()),
            archived: HashMap::new(),
            versioned: false,
            region: REGION.into(),
            public: false,
            page: 1000,
            ahead: Duration::ZERO,
        })));
        let mut service = S3ServiceBuilder::new(state.clone());
        // Clients sign by the `Date` that they last saw, and `s3s` knows only the real time.
        let mut config = S3Config::default();
        config.presigned_url_max_skew_time_secs = u32::MAX;
        service.set_config(Arc::new(StaticConfigProvider::new(Arc::new(config))));
        service.set_host(state.clone());
        service.set_auth(state.clone());
        service.set_access(state.clone());
        let (service, handle) = (service.build(), state.clone());
        let answer = move |request| handle.clone().answer(service.clone(), request);
        Self { server: Server::start(authority, answer), state }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    pub fn store(&self) -> String {
        store_at(self.address())
    }

    pub fn keys(&self) -> Vec<String> {
        let state = self.state.0.lock();
        state.objects.keys().filter_map(|key| key.strip_prefix(PREFIX)).map(Into::into).collect()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.state.0.lock().objects.values().map(|(bytes, _)| bytes.len() as u64).sum()
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        Some(self.state.0.lock().objects.get(&format!("{PREFIX}{key}"))?.0.to_vec())
    }

    pub fn put(&self, key: &str, content: impl Into<Vec<u8>>) {
        self.state.0.lock().put(format!("{PREFIX}{key}"), content.into());
    }

    pub fn delete(&self, key: &str) {
        self.state.0.lock().objects.remove(&format!("{PREFIX}{key}"));
    }

    /// Accepts this pair in place of [`ACCESS_KEY`] and [`SECRET_KEY`].
    pub fn set_keys(&self, access_key: &str, secret_key: &str) {
        self.state.0.lock().owner = (access_key.into(), secret_key.into());
    }

    /// Moves the keys that now start with `prefix` to the class `GLACIER`.
    pub fn archive(&self, prefix: &str) {
        self.move_to(Archive::Glacier, prefix);
    }

    /// Moves them to an archive tier of Intelligent-Tiering, which listings do not show.
    pub fn archive_unlisted(&self, prefix: &str) {
        self.move_to(Archive::IntelligentTiering, prefix);
    }

    fn move_to(&self, archive: Archive, prefix: &str) {
        let keys = self.keys().into_iter().filter(|key| key.starts_with(prefix));
        self.state.0.lock().archived.extend(keys.map(|key| (format!("{PREFIX}{key}"), archive)));
    }

    /// Answers deletions with a delete marker, as a versioned bucket does.
    pub fn keep_versions(&self) {
        self.state.0.lock().versioned = true;
    }

    /// Lets unsigned requests read and list.
    pub fn make_public(&self) {
        self.state.0.lock().public = true;
    }

    pub fn set_region(&self, region: &str) {
        self.state.0.lock().region = region.into();
    }

    pub fn set_page_size(&self, keys: usize) {
        self.state.0.lock().page = keys;
    }

    /// Moves the clock behind `Date` and new objects' times. Signatures are not affected.
    pub fn advance_clock(&self, by: Duration) {
        self.state.0.lock().ahead += by;
    }

    /// Accepts `key` with [`SECRET_KEY`], if it comes with the session token `token-of-<key>`.
    pub fn start_session(&self, key: &str) {
        self.state.0.lock().sessions.insert(key.into(), false);
    }

    pub fn expire_sessions(&self) {
        self.state.0.lock().sessions.values_mut().for_each(|expired| *expired = true);
    }
}

impl State {
    fn now(&self) -> SystemTime {
        SystemTime::now() + self.ahead
    }

    fn put(&mut self, key: String, content: Vec<u8>) {
        self.archived.remove(&key);
        self.objects.insert(key, (content.into(), self.now()));
    }

    fn storage_class(&self, key: &str) -> &'static str {
        match self.archived.get(key) {
            Some(Archive::Glacier) => "GLACIER",
            Some(Archive::IntelligentTiering) => "INTELLIGENT_TIERING",
            None => "STANDARD",
        }
    }
}

impl Handle {
    async fn answer(self, service: S3Service, request: Request<Bytes>) -> Response<s3s::Body> {
        let region = self.0.lock().region.clone();
        let signature = request.headers().get("authorization").and_then(|it| it.to_str().ok());
        let mut response = if signature.is_some_and(|it| !it.contains(&format!("/{region}/s3/"))) {
            let code = "<Code>AuthorizationHeaderMalformed</Code>";
            let body = format!("<Error>{code}<Region>{region}</Region></Error>");
            Response::builder().status(400).body(body.into()).unwrap()
        } else {
            service.call(request.map(s3s::Body::from)).await.unwrap()
        };
        let date = httpdate::fmt_http_date(self.0.lock().now());
        response.headers_mut().insert("date", date.parse().unwrap());
        response
    }

    fn object(&self, key: &str) -> S3Result<(Bytes, SystemTime)> {
        self.0.lock().objects.get(key).cloned().ok_or_else(|| s3_error!(NoSuchKey))
    }
}

impl S3Host for Handle {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> S3Result<VirtualHost<'a>> {
        Ok(match host.split_once('.').filter(|(_, domain)| domain.starts_with(DOMAIN)) {
            Some((bucket, domain)) => VirtualHost::new(domain).with_bucket(bucket),
            None => VirtualHost::new(host),
        })
    }
}

#[async_trait]
impl S3Auth for Handle {
    async fn get_secret_key(&self, key: &str) -> S3Result<SecretKey> {
        let state = self.0.lock();
        if key == state.owner.0 {
            return Ok(state.owner.1.as_str().into());
        }
        if key == READ_ONLY_KEY || state.sessions.contains_key(key) {
            return Ok(SECRET_KEY.into());
        }
        Err(s3_error!(InvalidAccessKeyId))
    }
}

#[async_trait]
impl S3Access for Handle {
    async fn check(&self, request: &mut S3AccessContext<'_>) -> S3Result<()> {
        let state = self.0.lock();
        let reads = [Method::GET, Method::HEAD].contains(request.method());
        let token = request.headers().get("x-amz-security-token");
        let allowed = match request.credentials().map(|it| it.access_key.as_str()) {
            None => reads && state.public,
            Some(READ_ONLY_KEY) => reads,
            Some(key) if key == state.owner.0 => true,
            Some(key) if state.sessions[key] => return Err(s3_error!(ExpiredToken)),
            Some(key) => token.is_some_and(|token| *token == format!("token-of-{key}")),
        };
        if request.s3_path().get_bucket_name() != Some(BUCKET) {
            return Err(s3_error!(NoSuchBucket));
        }
        if allowed { Ok(()) } else { Err(s3_error!(AccessDenied)) }
    }
}

#[async_trait]
impl s3s::S3 for Handle {
    async fn put_object(
        &self,
        request: S3Request<PutObjectInput>,
    ) -> S3Result<S3Response<PutObjectOutput>> {
        let PutObjectInput { key, body, content_md5, .. } = request.input;
        let mut content = Vec::new();
        if let Some(mut body) = body {
            while let Some(part) = body.try_next().await.map_err(|_| s3_error!(IncompleteBody))? {
                content.extend_from_slice(&part);
            }
        }
        if content_md5.is_some_and(|md5| md5 != BASE64_STANDARD.encode(Md5::digest(&content))) {
            return Err(s3_error!(BadDigest));
        }
        self.0.lock().put(key, content);
        Ok(S3Response::new(PutObjectOutput::default()))
    }

    async fn get_object(
        &self,
        request: S3Request<GetObjectInput>,
    ) -> S3Result<S3Response<GetObjectOutput>> {
        let (mut content, modified) = self.object(&request.input.key)?;
        if self.0.lock().archived.contains_key(&request.input.key) {
            let mut error = s3_error!(InvalidObjectState);
            error.set_status_code(http::StatusCode::FORBIDDEN);
            return Err(error);
        }
        let (total, mut content_range) = (content.len(), None);
        if let Some(range) = request.input.range {
            let range = range.check(total as u64)?;
            content = content.slice(range.start as usize..range.end as usize);
            content_range = Some(format!("bytes {}-{}/{total}", range.start, range.end - 1));
        }
        Ok(S3Response::new(GetObjectOutput {
            content_length: Some(content.len() as i64),
            content_range,
            last_modified: Some(modified.into()),
            body: Some(s3s::Body::from(content).into()),
            ..Default::default()
        }))
    }

    async fn head_object(
        &self,
        request: S3Request<HeadObjectInput>,
    ) -> S3Result<S3Response<HeadObjectOutput>> {
        let (content, modified) = self.object(&request.input.key)?;
        let (state, key) = (self.0.lock(), &request.input.key);
        let is_tiered = state.archived.get(key) == Some(&Archive::IntelligentTiering);
        Ok(S3Response::new(HeadObjectOutput {
            storage_class: Some(StorageClass::from_static(state.storage_class(key))),
            archive_status: is_tiered.then(|| ArchiveStatus::from_static("ARCHIVE_ACCESS")),
            content_length: Some(content.len() as i64),
            last_modified: Some(modified.into()),
            ..Default::default()
        }))
    }

    async fn delete_object(
        &self,
        request: S3Request<DeleteObjectInput>,
    ) -> S3Result<S3Response<DeleteObjectOutput>> {
        let mut state = self.0.lock();
        state.objects.remove(&request.input.key);
        let delete_marker = state.versioned.then_some(true);
        Ok(S3Response::new(DeleteObjectOutput { delete_marker, ..Default::default() }))
    }

    async fn list_objects_v2(
        &self,
        request: S3Request<ListObjectsV2Input>,
    ) -> S3Result<S3Response<ListObjectsV2Output>> {
        let ListObjectsV2Input { bucket, prefix, continuation_token, max_keys, .. } = request.input;
        let (state, prefix) = (self.0.lock(), prefix.unwrap_or_default());
        let from = continuation_token.unwrap_or_else(|| prefix.clone());
        let mut found = state.objects.range(from..).take_while(|(key, _)| key.starts_with(&prefix));
        let page = found.by_ref().take(state.page.min(max_keys.unwrap_or(1000) as usize));
        let contents = page.map(|(key, (content, modified))| Object {
            key: Some(key.clone()),
            storage_class: Some(ObjectStorageClass::from_static(state.storage_class(key))),
            size: Some(content.len() as i64),
            last_modified: Some((*modified).into()),
            ..Default::default()
        });
        let contents = Some(contents.collect());
        let next_continuation_token = found.next().map(|(key, _)| key.clone());
        Ok(S3Response::new(ListObjectsV2Output {
            name: Some(bucket),
            contents,
            is_truncated: Some(next_continuation_token.is_some()),
            next_continuation_token,
            ..Default::default()
        }))
    }
}
