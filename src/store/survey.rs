//! What listings alone tell of many refs or artifacts, in few requests however many they are.

use std::collections::{BTreeMap, BTreeSet};

use super::refs::CurrentVersion;
use super::{History, Listed, Marks, Step, Store, histories_of};
use crate::backend::Object;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::keys::{Label, RecordKey, SignatureKey};

/// From this many prefixes on, one listing of what they have in common replaces one for each.
const LIST_TOGETHER_FROM: usize = 16;

/// The objects that lie under an artifact's digest.
#[derive(Clone, Debug, Default)]
pub struct ArtifactKeys {
    /// Newest first.
    pub records: Vec<Listed<RecordKey>>,
    pub signatures: Vec<SignatureKey>,
}

/// Current versions that a writer may rely on in place of writing one.
#[derive(Default)]
pub struct SettledRefs {
    pub versions: BTreeMap<Label, CurrentVersion>,
    /// Read after each version was seen sealed, and before its entry was seen once more. A key of
    /// its artifact that these do not name, and that is found afterwards, is safe from collectors.
    pub marks: Marks,
}

impl Store {
    /// Those of `wanted` that name their digest already, by a settled version. This is
    /// [`Self::settled_note`] for many refs, with a second listing in place of reading each entry.
    pub async fn settled_refs(&self, wanted: &BTreeMap<Label, Digest>) -> Result<SettledRefs> {
        let mut versions = self.last_versions(wanted.keys()).await?;
        versions.retain(|label, version| wanted.get(label) == Some(&version.digest));
        if versions.is_empty() {
            return Ok(SettledRefs::default());
        }
        // A collector that saw an entry unsealed may yet delete it. Its mark outlives the deletion,
        // so such an entry is either marked now or absent afterwards.
        let marks = self.marks().await?;
        if self.performs(Step::SkipOnlyUnmarkedVersions) {
            versions.retain(|_, version| !marks.names(&version.id.entry_key()));
        }
        if self.performs(Step::ListRefsAgainAfterMarks) {
            let again = self.last_versions(versions.keys()).await?;
            versions
                .retain(|label, version| again.get(label).is_some_and(|it| it.id == version.id));
        }
        Ok(SettledRefs { versions, marks })
    }

    /// The current version of each ref that exists and has no other under way.
    async fn last_versions(
        &self,
        labels: impl Iterator<Item = &Label>,
    ) -> Result<BTreeMap<Label, CurrentVersion>> {
        let listed = self.list_under(labels.map(Label::prefix).collect()).await?;
        let last = |(label, history): (Label, History)| {
            let current = history.live()?;
            (history.0.last()?.id == current.id).then_some((label, current))
        };
        let histories = histories_of(listed.iter().filter_map(Listed::of).collect());
        Ok(histories.into_iter().filter_map(last).collect())
    }

    /// The keys of each of `digests`, of which there may be none.
    pub async fn artifact_keys(
        &self,
        digests: impl Iterator<Item = Digest>,
    ) -> Result<BTreeMap<Digest, ArtifactKeys>> {
        let mut found: BTreeMap<_, _> = digests.map(|it| (it, ArtifactKeys::default())).collect();
        let mut listed =
            self.list_under(found.keys().map(|&it| RecordKey::prefix(it)).collect()).await?;
        listed.sort_by_key(|object| std::cmp::Reverse(object.modified));
        for object in &listed {
            if let Some(record) = Listed::<RecordKey>::of(object) {
                found.entry(record.id.digest).and_modify(|keys| keys.records.push(record));
            } else if let Some(Listed { id, .. }) = Listed::<SignatureKey>::of(object) {
                found.entry(id.digest).and_modify(|keys| keys.signatures.push(id));
            }
        }
        Ok(found)
    }

    /// The objects under `prefixes`, which are of one folder, and perhaps others of that folder.
    async fn list_under(&self, prefixes: BTreeSet<String>) -> Result<Vec<Object>> {
        if prefixes.len() >= LIST_TOGETHER_FROM
            && let Some((first, last)) = prefixes.first().zip(prefixes.last())
        {
            let shared = first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count();
            return self.client.list(&first[..shared]).await;
        }
        let list = |prefix: String| async move { self.client.list(&prefix).await };
        Ok(self.each(prefixes, list).await?.concat())
    }
}
