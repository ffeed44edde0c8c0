//! Building a tree out of the blocks of another: by clones where the disk has them, or else by
//! consuming an idle tree.

use std::path::PathBuf;
use std::sync::Arc;

use tokio_util::sync::DropGuard;

use super::layout::FILES;
use super::staging::{self, MissingFile};
use super::{SharedTrees, TreeId, mount};
use crate::disk::Space;
use crate::error::Result;
use crate::fetch::{self, Base, ExtentPlan, Fetcher, Subset};
use crate::format::record::Record;
use crate::node::cache::Reservation;
use crate::node::destination::Published;
use crate::runtime::ThreadPool;

/// The stored trees that a build could use.
struct Candidates {
    /// The one that shares the most streams. It may be damaged or evicted while it is read, since a
    /// fetch checks all that it takes from a base.
    best: Option<(TreeId, Base)>,
    consumption: Option<Consumption>,
}

/// Editing an idle tree, which is the last of `bases`.
struct Consumption {
    id: TreeId,
    bases: Vec<Base>,
    edits: ExtentPlan,
}

/// What a build does use, and the room for the rest.
pub struct Reuse {
    pub bases: Vec<Base>,
    pub extents: ExtentPlan,
    pub room: Option<Reservation>,
    pub consumed: Option<ConsumedTree>,
    /// To be kept until the new tree is stored.
    pub claims: Vec<DropGuard>,
}

/// Removed when it is dropped.
pub struct ConsumedTree(PathBuf, ThreadPool);

impl Drop for ConsumedTree {
    fn drop(&mut self) {
        let folder = self.0.clone();
        self.1.spawn(move || staging::discard(&folder));
    }
}

impl SharedTrees {
    /// Chooses the bases for the `missing` files of `part`, which is `subset` of `record`.
    pub(super) async fn choose_reuse(
        self: &Arc<Self>,
        fetcher: &Fetcher,
        record: &Arc<Record>,
        subset: &Subset,
        part: &Arc<Record>,
        missing: &Arc<Vec<MissingFile>>,
    ) -> Result<Reuse> {
        loop {
            self.base_claims.await_edits(part).await;
            let (wanted, files) = (part.clone(), missing.clone());
            let mut candidates =
                self.on_disk(move |trees| trees.candidates(&wanted, &files)).await?;
            if let Some(Consumption { bases, .. }) = &candidates.consumption {
                // A tree is not given up for a build whose other bytes the store may not give.
                let plans: Vec<_> = bases.iter().map(|base| base.plan.clone()).collect();
                if fetch::subset_fetch_bytes(fetcher, record, subset, &plans).await.is_err() {
                    candidates.consumption = None;
                }
            }
            let files = missing.clone();
            if let Some(reuse) = self.on_disk(move |trees| trees.reuse(candidates, &files)).await? {
                return Ok(reuse);
            }
        }
    }
}

/// Every call here blocks.
impl SharedTrees {
    fn candidates(&self, wanted: &Record, missing: &[MissingFile]) -> Result<Candidates> {
        let base = |(id, tree)| (id, Base::of(tree, wanted));
        let may_edit = !self.extents.can_clone && ExtentPlan::may_help(wanted);
        let idle = if may_edit { self.idle_trees()? } else { Vec::new() };
        let best = self.most_alike(wanted, |_| true).map(base);
        let is_idle = |id| idle.iter().any(|&(_, idle)| idle == id);
        let best_idle = match &best {
            Some((id, _)) if !is_idle(*id) => self.most_alike(wanted, is_idle).map(base),
            _ => best.clone(),
        };
        let consumption = best_idle.and_then(|(id, idle)| {
            let idle_bytes = idle.tree.record.manifest.logical_bytes();
            let other = best.iter().filter(|(best, _)| *best != id).map(|(_, base)| base.clone());
            let bases: Vec<_> = other.chain([idle]).collect();
            let files: Vec<_> = missing.iter().map(|file| file.number).collect();
            let edits = ExtentPlan::edits(wanted, &bases, &files, self.extents);
            // A tree that is ready to mount is not given up for a small part of it.
            (edits.saved_bytes() > idle_bytes / 2).then_some(Consumption { id, bases, edits })
        });
        Ok(Candidates { best, consumption })
    }

    /// Of the stored trees that are `allowed`, the one that shares the most streams with `wanted`.
    fn most_alike(
        &self,
        wanted: &Record,
        allowed: impl Fn(TreeId) -> bool,
    ) -> Option<(TreeId, Published)> {
        let streams = wanted.recipe.stream_places();
        let built = self.catalog.stored(|id, it| Some((id, it.note.as_ref()?.built_from.clone()?)));
        let sharing = built.into_iter().filter(|(id, _)| allowed(*id)).filter_map(|(id, spec)| {
            let whole = self.layout.record(id, spec.manifest)?;
            let record = spec.subset_of(&whole.manifest).ok()?.narrow(&whole);
            let own = record.recipe.streams.iter();
            let shared = own.filter(|stream| streams.contains_key(&stream.id)).count();
            (shared > 0).then(|| (shared, id, Published { dir: self.layout.files(id), record }))
        });
        sharing.max_by_key(|(shared, ..)| *shared).map(|(_, id, tree)| (id, tree))
    }

    /// Makes room for the `missing` files, and takes the tree to consume if it is still idle. `None`
    /// if the best base has gone since it was chosen.
    fn reuse(&self, candidates: Candidates, missing: &[MissingFile]) -> Result<Option<Reuse>> {
        let needed: Space = missing.iter().map(|file| Space::of_file(file.id.size)).sum();
        let less = |plan: &ExtentPlan| needed - Space { bytes: plan.saved_bytes(), inodes: 0 };
        let (best_id, best) = candidates.best.unzip();
        let is_stored = |id| self.catalog.update(id, |entry| entry.note.is_some());
        let to_read = |id| self.base_claims.to_read(id).filter(|_| is_stored(id));

        if let Some(Consumption { id, mut bases, edits }) = candidates.consumption
            && let Some(idle) = bases.last_mut()
            && let Some(claim) = self.base_claims.to_consume(id, &idle.tree.record)
            && let Ok(room) = self.reserve(less(&edits), best_id, Some(id))
            && let Some(consumed) = self.consume(id)?
        {
            idle.consume_at(consumed.0.join(FILES));
            let claims = [claim].into_iter().chain(best_id.and_then(to_read)).collect();
            return Ok(Some(Reuse {
                bases,
                extents: edits,
                room,
                consumed: Some(consumed),
                claims,
            }));
        }
        let Some(claims) = best_id.into_iter().map(to_read).collect() else { return Ok(None) };
        let mut bases = Vec::from_iter(best);
        let mut extents =
            ExtentPlan::clones(&bases, missing.iter().map(|file| file.number), self.extents);
        let beside_clones =
            (extents.saved_bytes() > 0).then(|| self.reserve(less(&extents), None, best_id));
        let room = match beside_clones {
            Some(Ok(room)) => room,
            _ => {
                extents = ExtentPlan::default();
                self.reserve(needed, best_id, None)?
            }
        };
        bases.retain(|base| base.tree.dir.exists());
        Ok(Some(Reuse { bases, extents, room, consumed: None, claims }))
    }

    /// `None` if the tree has been taken into use, or evicted, since it was found idle.
    fn consume(&self, id: TreeId) -> Result<Option<ConsumedTree>> {
        // No link to its files may be on its way when their links are counted.
        let linking = self.linking.write();
        let taken = if mount::mounted_trees()?.contains(&id) { None } else { self.take_idle(id)? };
        drop(linking);
        let Some(folder) = taken else { return Ok(None) };
        let consumed = ConsumedTree(folder, self.runtime.disk().clone());
        // Or a power cut could bring the tree back with edited files.
        self.layout.flush_trees()?;
        self.metrics.consumed.inc();
        tracing::info!(tree = %id.0, "consuming an idle tree");
        Ok(Some(consumed))
    }
}
