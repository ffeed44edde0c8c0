//! The SDK's configuration, from the store's address and the usual AWS variables and files.

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    Builder, Config, IdentityCache, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_types::service_config::ServiceConfigKey;

use super::credentials::Keys;
use super::dial::Dialer;
use super::transport::Transport;
use crate::backend::location::{Bucket, endpoint_of, is_region};
use crate::error::{Error, Result};

/// Servers without regions accept it, and the others answer with the right one.
const DEFAULT_REGION: &str = "us-east-1";

pub struct Setup {
    pub config: Config,
    pub endpoint: Option<String>,
    pub transport: Transport,
    /// None for anonymous access.
    pub keys: Option<Keys>,
    /// Whether nobody named a region, so that the server's word may be taken for it.
    pub region_is_guess: bool,
}

pub async fn from_environment(bucket: &Bucket, anonymous: bool) -> Result<Setup> {
    // Unlike the SDK's own chain, this one does not wait for the instance metadata service.
    let region = RegionProviderChain::first_try(bucket.region.clone().map(Region::new))
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new())
        .region()
        .await
        .filter(|region| !region.as_ref().is_empty());
    if region.as_ref().is_some_and(|region| !is_region(region.as_ref())) {
        return Err(Error::invalid("the region in AWS_REGION or the AWS profile is not valid")
            .hint("write it like eu-west-1"));
    }
    let dialer = Dialer::default();
    let loader = aws_config::defaults(BehaviorVersion::latest())
        .region(region.clone().unwrap_or(Region::from_static(DEFAULT_REGION)))
        .http_client(Transport::for_credentials(dialer.clone()));
    let shared = if anonymous { loader.no_credentials() } else { loader }.load().await;
    Setup::new(bucket, &shared, Transport::for_store(dialer), region.is_none())
}

impl Setup {
    pub fn new(
        bucket: &Bucket,
        shared: &SdkConfig,
        transport: Transport,
        region_is_guess: bool,
    ) -> Result<Self> {
        let endpoint = match (&bucket.endpoint, configured_endpoint(shared)) {
            (Some(endpoint), _) => Some(endpoint.clone()),
            (None, Some(text)) => Some(
                endpoint_of(&text, bucket.insecure)
                    .map_err(|error| error.about("AWS_ENDPOINT_URL_S3 or AWS_ENDPOINT_URL"))?,
            ),
            (None, None) if bucket.insecure => {
                return Err(Error::invalid("the store has insecure=1 but no endpoint")
                    .hint("add endpoint=host:port"));
            }
            (None, None) => None,
        };
        let keys = shared.credentials_provider().map(Keys::new);
        let mut config = Builder::from(shared)
            .http_client(transport.clone())
            // The SDK would send an upload again under the same key.
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            // Servers store or refuse the SDK's own way of sending checksums, so we add ours.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .identity_cache(IdentityCache::no_cache())
            .force_path_style(endpoint.is_some());
        if endpoint.is_some() {
            config = config.use_fips(false).use_dual_stack(false);
        }
        config.set_endpoint_url(endpoint.clone());
        if let Some(keys) = &keys {
            config = config.credentials_provider(keys.clone());
        }
        Ok(Self { config: config.build(), endpoint, transport, keys, region_is_guess })
    }
}

fn configured_endpoint(shared: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL");
    let key = key.profile("endpoint_url").build().ok()?;
    let for_s3 = shared.service_config().and_then(|config| config.load_config(key));
    let for_all = shared.endpoint_url().map(str::to_owned);
    [for_s3, for_all].into_iter().flatten().find(|text| !text.trim().is_empty())
}
