//! The node's trees, as ArtifactSets use them.

use async_trait::async_trait;

use super::sets::{SetTrees, SetVolume};
use super::volumes::PodVolume;
use super::{Agent, event};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::fetch::Fetcher;
use crate::node::trees::TreeSpec;

#[async_trait]
impl SetTrees for Agent {
    async fn hold(&self, manifest: Digest, include: &[String]) -> Result<Box<dyn Send>> {
        let hold = async {
            let scope = self.runtime.begin();
            let fetcher = Fetcher::new(scope.op(), &self.sources, None);
            self.admission.require_trust(&fetcher, manifest).await?;
            self.trees.hold(&TreeSpec { manifest, include: include.to_vec() }).await
        };
        match hold.await {
            Ok(tree) => Ok(Box::new(tree)),
            // It ends up in the set's status, which has the same readers as a pod's event.
            Err(error) => Err(Error::new(error.kind, event::message(&error))),
        }
    }

    async fn has(&self, manifest: Digest) -> bool {
        self.trees.has(&TreeSpec { manifest, include: Vec::new() })
    }

    fn volumes(&self) -> Vec<SetVolume> {
        let of_set = |PodVolume { namespace, artifact_set, artifact, .. }| {
            Some(SetVolume { namespace, set: artifact_set?, include: artifact.include })
        };
        self.volumes.all().into_iter().filter_map(of_set).collect()
    }
}
