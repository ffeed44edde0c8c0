//! Which stored trees the builds under way are reading or consuming, so that none loses its base.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::TreeId;
use crate::format::record::Record;

#[derive(Default)]
pub struct BaseClaims(Mutex<Vec<Claim>>);

struct Claim {
    tree: TreeId,
    /// The tree's record, if it is being consumed.
    consumed: Option<Arc<Record>>,
    ended: CancellationToken,
}

impl BaseClaims {
    /// `None` if the tree is being consumed.
    pub fn to_read(&self, tree: TreeId) -> Option<DropGuard> {
        self.claim(tree, None)
    }

    /// `None` if another build is using the tree.
    pub fn to_consume(&self, tree: TreeId, record: &Arc<Record>) -> Option<DropGuard> {
        self.claim(tree, Some(record.clone()))
    }

    fn claim(&self, tree: TreeId, consumed: Option<Arc<Record>>) -> Option<DropGuard> {
        let mut claims = self.0.lock();
        claims.retain(|it| !it.ended.is_cancelled());
        if claims.iter().any(|it| it.tree == tree && (it.consumed.is_some() || consumed.is_some()))
        {
            return None;
        }
        let ended = CancellationToken::new();
        claims.push(Claim { tree, consumed, ended: ended.clone() });
        Some(ended.drop_guard())
    }

    /// Waits for the builds that are consuming a tree akin to `wanted`, whose results will serve as
    /// bases in its place.
    pub async fn await_edits(&self, wanted: &Record) {
        let streams = wanted.recipe.stream_places();
        let is_akin =
            |old: &Arc<Record>| old.recipe.streams.iter().any(|it| streams.contains_key(&it.id));
        let ending =
            |it: &Claim| it.consumed.as_ref().is_some_and(is_akin).then(|| it.ended.clone());
        let edits: Vec<_> = self.0.lock().iter().filter_map(ending).collect();
        for edit in edits {
            edit.cancelled().await;
        }
    }
}
