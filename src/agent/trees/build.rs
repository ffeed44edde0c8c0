//! Making a tree ready: hashing the stored one, or building one beside it. A repair is a build that
//! finds most of its bytes in the damaged tree.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::DropGuard;

use super::layout::TreeNote;
use super::sharing::file_ids;
use super::staging::{self, MissingFile, StagedTree};
use super::switching::Reuse;
use super::{SharedTrees, TreeId, TreeSpec, tree_manifest};
use crate::error::{Error, IoContext, Result};
use crate::fetch::{self, FetchJob, Fetcher, Output, Subset};
use crate::format::manifest::{EntryRef, Manifest, Node};
use crate::format::record::Record;
use crate::format::span::span_count;
use crate::names::Artifact;
use crate::node::writer::TreeWriter;
use crate::runtime::Operation;
use crate::tree::{Differences, compare};

impl SharedTrees {
    pub(super) async fn make_ready(
        self: &Arc<Self>,
        op: &Operation,
        id: TreeId,
        spec: &TreeSpec,
    ) -> Result<()> {
        if self.catalog.update(id, |entry| entry.note.is_some()) {
            if self.is_intact(op, id).await {
                self.on_disk(move |trees| trees.mark_verified(id)).await;
                return Ok(());
            }
            self.metrics.damaged.inc();
            tracing::warn!(tree = %id.0, manifest = %spec.manifest, "repairing a damaged tree");
        }
        self.build(op, id, spec).await?;
        self.metrics.built.inc();
        let usage = op.traffic().usage();
        tracing::info!(
            tree = %id.0,
            manifest = %spec.manifest,
            read_bytes = usage.read_bytes,
            peer_bytes = usage.peer_bytes,
            cache_bytes = usage.cache_bytes,
            base_bytes = usage.base_bytes,
            "built a tree"
        );
        let cache = self.cache.clone();
        op.disk().spawn(move || cache.trim());
        Ok(())
    }

    pub(super) async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let trees = self.clone();
        self.runtime.disk().run(move || work(&trees)).await
    }

    async fn is_intact(self: &Arc<Self>, op: &Operation, id: TreeId) -> bool {
        let Some(manifest) = self.on_disk(move |trees| trees.layout.manifest(id)).await else {
            return false;
        };
        let found = self.rehash(op, &manifest, &self.layout.files(id), true).await;
        found.is_ok_and(|differences| differences.is_empty())
    }

    async fn rehash(
        &self,
        op: &Operation,
        manifest: &Arc<Manifest>,
        dir: &Path,
        stop_early: bool,
    ) -> Result<Differences> {
        self.metrics.rehashed_bytes.inc_by(manifest.logical_bytes());
        compare(op, manifest, dir, stop_early).await
    }

    async fn build(self: &Arc<Self>, op: &Operation, id: TreeId, spec: &TreeSpec) -> Result<()> {
        let digest = spec.manifest;
        let fetcher = Fetcher::new(op, &self.sources, Some(vec![Artifact::Digest(digest).into()]));
        let record = match self.on_disk(move |trees| trees.layout.record(id, digest)).await {
            Some(record) => record,
            None => fetcher.record(digest).await?,
        };
        let (wanted, artifact) = (spec.clone(), record.manifest.clone());
        let describe = move || {
            let subset = wanted.subset_of(&artifact)?;
            Ok::<_, Error>((Arc::new(tree_manifest(&subset)?), subset))
        };
        let (manifest, subset) = op.cpu().run(describe).await?;
        if manifest.digest() != id.0 {
            return Err(self.on_disk(move |trees| trees.disown(id)).await);
        }

        op.progress().begin("waiting for another download of", manifest.logical_bytes());
        let wanted = manifest.clone();
        let lacking = self.on_disk(move |trees| trees.large_files_lacking(&wanted)).await;
        let _large_files = self.file_locks.lock(lacking).await;
        let staged = self.stage(op, manifest).await?;
        let tree = staged.clone();
        let missing = Arc::new(op.disk().run(move || tree.missing_files()).await);
        let (record, _base_claims) =
            self.fetch(&fetcher, record, subset, &staged, &missing).await?;

        let mut note = self.catalog.update(id, |entry| entry.note.clone()).unwrap_or_default();
        note.add(spec.clone());
        note.built_from = Some(spec.clone());
        note.logical_bytes = staged.manifest.logical_bytes();
        let finish = move |trees: &Self| {
            staged.seal(&missing, &record, &note)?;
            trees.commit(id, &staged, &missing, note)
        };
        self.on_disk(finish).await
    }

    /// For a note that names an artifact of other files. The next attempt goes by the manifest.
    fn disown(&self, id: TreeId) -> Error {
        self.catalog.update(id, |entry| entry.note.iter_mut().for_each(|it| it.artifacts.clear()));
        Error::corrupt(format!("the node's note of the tree {} is damaged", id.0.short()))
    }

    /// A new tree that has, intact, the files which the node already holds.
    async fn stage(
        self: &Arc<Self>,
        op: &Operation,
        manifest: Arc<Manifest>,
    ) -> Result<Arc<StagedTree>> {
        let create = move |trees: &Self| {
            let folder = trees.layout.staging.join(trees.runtime.nonce().hex());
            let donors = trees.donors(file_ids(&manifest).map(|(_, id)| id).collect());
            let staged = StagedTree::create(folder, manifest, trees.runtime.disk())?;
            let linking = trees.linking.read();
            let doubtful = staged.link_from(&donors);
            drop(linking);
            let doubtful = only_files(&staged.manifest, &doubtful)?;
            Ok::<_, Error>((Arc::new(staged), doubtful))
        };
        let (staged, doubtful) = self.on_disk(create).await?;
        let Some(doubtful) = doubtful else { return Ok(staged) };
        let damaged = self.rehash(op, &Arc::new(doubtful), &staged.files, false).await?.damaged;
        let unlink = move || {
            let mut paths = damaged.iter().map(|path| staged.files.join(path));
            paths.try_for_each(|path| fs::remove_file(&path).at("remove", &path))?;
            Ok(staged)
        };
        op.disk().run(unlink).await
    }

    /// Returns the record that served, and the claims on its bases.
    async fn fetch(
        self: &Arc<Self>,
        fetcher: &Arc<Fetcher>,
        record: Arc<Record>,
        subset: Subset,
        staged: &Arc<StagedTree>,
        missing: &Arc<Vec<MissingFile>>,
    ) -> Result<(Arc<Record>, Vec<DropGuard>)> {
        if missing.is_empty() {
            return Ok((record, Vec::new()));
        }
        let (op, part) = (fetcher.op(), fetch::narrowed(fetcher, &record, Some(&subset)).await);
        // What this tree needs of the cache is evicted last.
        let wanted = part.clone();
        self.on_disk(move |trees| {
            wanted.recipe.streams.iter().for_each(|it| trees.cache.touch(it.id))
        })
        .await;
        let Reuse { bases, extents, room, consumed, claims } =
            self.choose_reuse(fetcher, &record, &subset, &part, missing).await?;
        let (tree, manifest) = (staged.clone(), part.manifest.clone());
        let begin = move |trees: &Self| {
            let writer =
                TreeWriter::new(tree.clone(), &tree.files, &manifest, &trees.runtime, true);
            let writer = Arc::new(writer.with_reservation(room));
            Ok::<_, Error>((extents.apply(&bases, &writer)?, writer, bases, consumed))
        };
        let (in_place, writer, bases, _consumed) = self.on_disk(begin).await?;
        let spans = missing
            .iter()
            .flat_map(|file| (0..span_count(file.id.size) as u32).map(|span| (file.number, span)));
        let job = FetchJob {
            output: Some(Output::new(&part, writer.clone(), spans)),
            bases,
            in_place,
            subset: Some(subset),
            ..FetchJob::default()
        };
        let record = fetch::fetch(fetcher, record, &job).await?;
        op.disk().run(move || writer.finish()).await.map(|()| (record, claims))
    }

    /// Puts a sealed tree in place, and a damaged one, which cannot be mounted, out of the way.
    fn commit(
        &self,
        id: TreeId,
        staged: &StagedTree,
        fetched: &[MissingFile],
        note: TreeNote,
    ) -> Result<()> {
        let renaming = self.renaming.lock();
        // An abandoned job may have got this far after all.
        if self.catalog.update(id, |entry| entry.is_verified) {
            return Ok(());
        }
        staged.relink(fetched, &self.donors(fetched.iter().map(|file| file.id).collect()));
        staged.complete()?;
        let (folder, damaged) = (self.layout.folder(id), self.take_away(id)?);
        fs::rename(&staged.folder, &folder).at("publish", &folder)?;
        self.catalog.update(id, |entry| entry.note = Some(note));
        self.mark_verified(id);
        drop(renaming);
        self.runtime.disk().spawn(move || staging::discard(&damaged));
        self.layout.flush_trees()
    }
}

/// The folders of `manifest` with the files at `paths`, if there are any.
fn only_files(manifest: &Manifest, paths: &HashSet<String>) -> Result<Option<Manifest>> {
    let is_kept = |it: &EntryRef| matches!(it.node, Node::Folder { .. }) || paths.contains(it.path);
    let narrow = || Manifest::of_sorted(manifest.entries().iter().filter(is_kept).collect(), None);
    (!paths.is_empty()).then(narrow).transpose()
}
