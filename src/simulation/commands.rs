//! The commands that simulated processes run, which are the real ones, and the files they work on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::bucket::{Bucket, Link};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::names::{Artifact, Candidate, RefName};
use crate::node::destination::PublishOptions;
use crate::ops::deliver::DeliveryOptions;
use crate::ops::select::Query;
use crate::ops::{copy, gc, prepare, push, refs};
use crate::profile;
use crate::runtime::{CLEANUP_TIMEOUT, Operation, Runtime};
use crate::store::StoreHandle;
use crate::tree::ScanOptions;

/// The pieces that each tree is made of. They overlap, so that packs are shared and partly dead.
const TREES: [&[u8]; 5] = [&[0, 1, 2], &[0, 3], &[1, 4], &[4, 5], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]];
pub const TREE_COUNT: usize = TREES.len();
pub const REFS: [&str; 3] = ["a", "b", "c"];

pub type Ref = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Ref(Ref),
    /// The digest of this tree.
    Tree(usize),
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Push(usize, Option<Ref>),
    Tag(Target, Ref),
    Remove(Ref),
    /// From a store in which each ref names a tree of its own.
    CopyIn(Ref),
    CopyOut(Target),
    Prepare(Target),
    Collect(Duration),
}

/// What a command that succeeded has promised: that this ref now names this, or nothing.
pub type Promise = Option<(Ref, Option<Digest>)>;

pub struct Fixtures {
    folder: TempDir,
    trees: Vec<PathBuf>,
    pub digests: Vec<Digest>,
    archive: Arc<Mutex<Bucket>>,
    /// Stores to start from: `a` and `b` name the first two trees and the third is garbage; and the
    /// same with `a` removed, which leaves a pack to repack.
    pub starts: Vec<Bucket>,
}

pub fn name(text: &str) -> RefName {
    text.parse().unwrap()
}

fn files_of(tree: usize) -> BTreeMap<PathBuf, Vec<u8>> {
    let content = |piece| [[piece, 0], [piece, 1]].map(|seed| Digest::of(&seed).0).concat();
    TREES[tree].iter().map(|&piece| (piece.to_string().into(), content(piece))).collect()
}

fn direct(bucket: &Arc<Mutex<Bucket>>) -> StoreHandle {
    StoreHandle::over(Arc::new(Link::Direct(bucket.clone())), None)
}

impl Fixtures {
    pub async fn new() -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let tree = |number: usize| {
            let root = folder.path().join(number.to_string());
            fs::create_dir(&root).unwrap();
            for (path, content) in files_of(number) {
                fs::write(root.join(path), content).unwrap();
            }
            root
        };
        let trees = (0..TREE_COUNT).map(tree).collect();
        let archive = Arc::new(Mutex::new(Bucket::new()));
        let mut fixtures = Self { folder, trees, digests: Vec::new(), archive, starts: Vec::new() };

        let runtime = Runtime::seeded(u64::MAX);
        let (scope, store) = (runtime.begin(), direct(&fixtures.archive));
        // The largest first, so that a copy from here has larger packs than a push would make.
        let names = [Some("b"), Some("c"), Some("a"), None, None];
        for (tree, name) in names.into_iter().enumerate().rev() {
            let digest = fixtures.push(scope.op(), &store, tree, name).await.unwrap();
            fixtures.digests.insert(0, digest);
        }
        scope.finish(CLEANUP_TIMEOUT).await;

        let bucket = Arc::new(Mutex::new(Bucket::new()));
        let store = direct(&bucket);
        let pushes = [(0, Some("a")), (1, Some("b")), (2, None)];
        let pushes = pushes.map(|(tree, name)| Command::Push(tree, name));
        for commands in [&pushes[..], &[Command::Remove("a")]] {
            let scope = runtime.begin();
            for &command in commands {
                fixtures.run(command, scope.op(), &store).await.unwrap();
            }
            scope.finish(CLEANUP_TIMEOUT).await;
            fixtures.starts.push(bucket.lock().clone());
        }
        fixtures
    }

    fn candidate(&self, target: Target) -> Candidate {
        match target {
            Target::Ref(text) => Artifact::Ref(name(text)).into(),
            Target::Tree(tree) => Artifact::Digest(self.digests[tree]).into(),
            Target::Everything => "*".parse().unwrap(),
        }
    }

    pub async fn run(
        &self,
        command: Command,
        op: &Operation,
        store: &StoreHandle,
    ) -> Result<Promise> {
        match command {
            Command::Push(tree, to) => {
                let digest = self.push(op, store, tree, to).await?;
                Ok(to.map(|to| (to, Some(digest))))
            }
            Command::Tag(target, to) => {
                let Candidate::Named(artifact) = self.candidate(target) else { unreachable!() };
                Ok(Some((to, Some(refs::tag(op, store, &artifact, &name(to)).await?.manifest))))
            }
            Command::Remove(gone) => {
                refs::remove(op, store, &[name(gone)]).await.map(|_| Some((gone, None)))
            }
            Command::CopyIn(which) => {
                let from = direct(&self.archive);
                let copied =
                    copy::copy(op, &from, store, &[self.candidate(Target::Ref(which))]).await?;
                Ok(Some((which, Some(copied[0].manifest))))
            }
            Command::CopyOut(target) => {
                let to = direct(&Arc::new(Mutex::new(Bucket::new())));
                for copied in copy::copy(op, store, &to, &[self.candidate(target)]).await? {
                    let candidate = Artifact::Digest(copied.manifest).into();
                    self.prepare(op, &to, candidate).await.expect("a copy is whole");
                }
                Ok(None)
            }
            Command::Prepare(target) => {
                self.prepare(op, store, self.candidate(target)).await.map(|()| None)
            }
            Command::Collect(grace) => {
                gc::collect(op, store, &gc::GcOptions { grace, dry_run: false }).await.map(|_| None)
            }
        }
    }

    async fn push(
        &self,
        op: &Operation,
        store: &StoreHandle,
        tree: usize,
        to: Option<Ref>,
    ) -> Result<Digest> {
        let options = push::PushOptions {
            scan: ScanOptions { normalize_modes: true, ..ScanOptions::default() },
            refs: to.into_iter().map(name).collect(),
            profile: Some(profile::sample()),
            ..push::PushOptions::default()
        };
        Ok(push::push(op, store, &self.trees[tree], &options).await?.manifest)
    }

    /// Panics if it delivers a wrong tree, or leaves one behind when it fails.
    async fn prepare(
        &self,
        op: &Operation,
        store: &StoreHandle,
        candidate: Candidate,
    ) -> Result<()> {
        let parent = tempfile::tempdir_in(&self.folder).unwrap();
        let dest = parent.path().join("dest");
        let query = Query::new(vec![candidate], profile::sample());
        let options = DeliveryOptions::default();
        let options = DeliveryOptions {
            destination: PublishOptions { sync: false, ..options.destination },
            ..options
        };
        let mut rejection = None;
        let delivered =
            prepare::prepare(op, &store.clone().into(), &query, &dest, &options, |it| {
                rejection = it.rejected.first().cloned();
            })
            .await;
        let tree_of = |digest| self.digests.iter().position(|&known| known == digest).unwrap();
        assert_eq!(
            read_files(&dest),
            delivered.as_ref().ok().map(|it| files_of(tree_of(it.manifest)))
        );
        // Every candidate matches, so one that is rejected could not be read.
        match rejection {
            Some(rejected) => Err(Error::new(Kind::Corrupt, format!("{rejected:?}"))),
            None => delivered.map(drop),
        }
    }
}

fn read_files(folder: &Path) -> Option<BTreeMap<PathBuf, Vec<u8>>> {
    let entries = fs::read_dir(folder).ok()?.map(Result::unwrap);
    Some(entries.map(|it| (it.file_name().into(), fs::read(it.path()).unwrap())).collect())
}
