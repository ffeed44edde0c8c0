//! Which refs a push is to write.

use super::{Change, Precondition};
use crate::digest::Digest;
use crate::error::Result;
use crate::names::RefName;
use crate::store::Store;

/// The refs of a push as they are in the store now.
#[derive(Default)]
pub struct RefStates {
    /// Each with what it names.
    pub to_write: Vec<(RefName, Option<Digest>)>,
    pub existing: Vec<(RefName, Digest)>,
}

impl RefStates {
    pub async fn read(
        store: &Store,
        names: &[RefName],
        precondition: &Precondition,
    ) -> Result<Self> {
        let read = |name: RefName| async move { Ok((store.history(&name).await?.target(), name)) };
        let mut states = Self::default();
        for (current, name) in store.each(names.to_vec(), read).await? {
            match precondition.allows(&name, current)? {
                true => states.to_write.push((name, current)),
                false => states.existing.extend(current.map(|current| (name, current))),
            }
        }
        Ok(states)
    }

    /// What the first ref names, if there are refs and none is to be written.
    pub fn all_existing(&self) -> Option<Digest> {
        self.existing.first().filter(|_| self.to_write.is_empty()).map(|(_, digest)| *digest)
    }

    pub fn changes(&self, manifest: Digest) -> Vec<Change> {
        let changing = self.to_write.iter().filter(|(_, previous)| *previous != Some(manifest));
        changing.cloned().map(|(name, previous)| Change { name, previous, manifest }).collect()
    }
}
