//! From a volume's attributes to the digest that it gets, within its namespace's access.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::Agent;
use super::attributes::{MatchAttributes, Wanted};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::fetch::Fetcher;
use crate::kubernetes::access::{Grant, conceal};
use crate::kubernetes::api_error;
use crate::kubernetes::node_fields::Labels;
use crate::names::{Artifact, Candidate, RefName};
use crate::ops::select::{Query, Tolerance, resolve_one, select};

const API_TIMEOUT: Duration = Duration::from_secs(20);
/// While the store is down, a new replica gets what the last one got.
const TOLERANCE: Tolerance = Tolerance { stale_ok: true, allow_miss: false };

/// An artifact, and the ref by which the namespace may use it.
pub type Choice = (Digest, RefName);

impl Agent {
    pub(super) async fn choose(
        &self,
        fetcher: &Fetcher,
        grant: &Grant,
        wanted: &Wanted,
    ) -> Result<Choice> {
        let chosen = match wanted {
            Wanted::Set(name) => self.sets.resolve(grant, name, &self.node_labels().await?).await,
            Wanted::Artifact(artifact) => self.resolve(fetcher, grant, artifact).await,
            Wanted::BestMatch(attributes) => self.best_match(fetcher, grant, attributes).await,
        };
        chosen.map_err(conceal)
    }

    async fn resolve(
        &self,
        fetcher: &Fetcher,
        grant: &Grant,
        artifact: &Artifact,
    ) -> Result<Choice> {
        grant.check(&[artifact.clone().into()])?;
        match *artifact {
            Artifact::Ref(ref name) => {
                Ok((resolve_one(fetcher, artifact, TOLERANCE).await?.digest, name.clone()))
            }
            Artifact::Digest(digest) => {
                Ok((digest, self.admission.allowed_ref(fetcher, grant, digest).await?))
            }
            _ => grant.find_digest(&*fetcher.store().await?, artifact).await,
        }
    }

    async fn best_match(
        &self,
        fetcher: &Fetcher,
        grant: &Grant,
        attributes: &MatchAttributes,
    ) -> Result<Choice> {
        let MatchAttributes { candidates, request, node_fields, allow_padding, prefer } =
            attributes;
        grant.check(candidates)?;
        let labels = match node_fields.is_empty() {
            true => Labels::new(),
            false => self.node_labels().await?,
        };
        let request = node_fields.request(request, &labels)?;
        let candidates = self.allowed_part(fetcher, grant, candidates).await?;
        let query = Query {
            allow_padding: *allow_padding,
            prefer: *prefer,
            tolerance: TOLERANCE,
            ..Query::new(candidates, request)
        };
        let selection = select(fetcher, &query).await?;
        let digest = selection.winner().map_err(|error| match query.request.warning() {
            Some(warning) if error.kind == Kind::NoMatch => error.hint(warning.cause),
            _ => error,
        })?;
        match selection.refs.into_iter().find(|name| grant.allows(name)) {
            Some(name) => Ok((digest, name)),
            None => Ok((digest, self.admission.allowed_ref(fetcher, grant, digest).await?)),
        }
    }

    /// Opens the store only if the node cannot tell by itself that all of `candidates` is allowed.
    async fn allowed_part(
        &self,
        fetcher: &Fetcher,
        grant: &Grant,
        candidates: &[Candidate],
    ) -> Result<Vec<Candidate>> {
        for candidate in candidates {
            let is_allowed = match *candidate {
                Candidate::Pattern(ref pattern) => grant.covers(pattern),
                Candidate::Named(Artifact::Ref(ref name)) => grant.allows(name),
                Candidate::Named(Artifact::Digest(digest)) => {
                    self.admission.known_ref(grant, digest).await.is_some()
                }
                Candidate::Named(_) => false,
            };
            if !is_allowed {
                return grant.narrow(&*fetcher.store().await?, candidates).await;
            }
        }
        Ok(candidates.to_vec())
    }

    /// Read for each new volume, so that a firmware upgrade counts at once.
    async fn node_labels(&self) -> Result<Labels> {
        const ACTION: &str = "read the node's labels";
        let nodes = Api::<Node>::all(self.client.clone());
        match tokio::time::timeout(API_TIMEOUT, nodes.get_metadata(&self.node_name)).await {
            Ok(Ok(node)) => Ok(node.metadata.labels.unwrap_or_default()),
            Ok(Err(error)) => Err(api_error(ACTION, &error)),
            Err(_) => Err(Error::new(
                Kind::Unavailable,
                format!("cannot {ACTION}: the API server does not answer"),
            )),
        }
    }
}
