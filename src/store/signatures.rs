//! The signatures of an artifact.

use super::Store;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::bundle::{Bundle, MAX_BUNDLE_BYTES};
use crate::format::keys::{Key, RecordKey, SignatureKey};

impl Store {
    /// The well-formed bundles that claim to sign `digest`. Others are passed over.
    pub async fn bundles(&self, digest: Digest) -> Result<Vec<Bundle>> {
        let listed = self.list::<SignatureKey>(&RecordKey::prefix(digest)).await?;
        let read = self.each(listed, |listed| self.read_bundle(listed.id)).await?;
        Ok(read.into_iter().flatten().collect())
    }

    async fn read_bundle(&self, key: SignatureKey) -> Result<Option<Bundle>> {
        let read = self.client.get(&key.key(), MAX_BUNDLE_BYTES).await;
        match read.and_then(|bytes| bytes.map(|bytes| Bundle::decode(&bytes)).transpose()) {
            Ok(bundle) => Ok(bundle.filter(|bundle| bundle.digest == key.digest)),
            Err(error) if error.is_damage() => {
                tracing::warn!("ignoring the signature {}: {}", key.key(), error.cause);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}
