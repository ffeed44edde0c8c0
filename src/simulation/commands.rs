//! The commands that simulated processes run, which are the real ones, and the files they work on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::bucket::{Bucket, Link};
use crate::backend::Client;
use crate::context::{Context, Ctx};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::fetch::Sources;
use crate::names::{Artifact, Candidate, RefName};
use crate::prepare::{self, Delivery, Request};
use crate::store::Store;
use crate::tree::{ScanOptions, SourceTree, scan};
use crate::{copy, destination, gc, profile, push};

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
    trees: Vec<Arc<SourceTree>>,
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

async fn direct(bucket: &Arc<Mutex<Bucket>>, ctx: &Ctx) -> Arc<Store> {
    let client = Client::new(Arc::new(Link::Direct(bucket.clone())), ctx.clone());
    Store::open_or_create(client).await.unwrap()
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
            let options = ScanOptions { normalize_modes: true, ..ScanOptions::default() };
            Arc::new(scan(&root, &options).unwrap())
        };
        let trees = (0..TREE_COUNT).map(tree).collect();
        let archive = Arc::new(Mutex::new(Bucket::new()));
        let mut fixtures = Self { folder, trees, digests: Vec::new(), archive, starts: Vec::new() };

        let ctx = Context::seeded(u64::MAX);
        let store = direct(&fixtures.archive, &ctx).await;
        // The largest first, so that a copy from here has larger packs than a push would make.
        let names = [Some("b"), Some("c"), Some("a"), None, None];
        for (tree, name) in names.into_iter().enumerate().rev() {
            let digest = fixtures.push(&store, tree, name).await.unwrap();
            fixtures.digests.insert(0, digest);
        }
        ctx.finish().await;

        let bucket = Arc::new(Mutex::new(Bucket::new()));
        let store = direct(&bucket, &ctx).await;
        let pushes = [(0, Some("a")), (1, Some("b")), (2, None)];
        let pushes = pushes.map(|(tree, name)| Command::Push(tree, name));
        for commands in [&pushes[..], &[Command::Remove("a")]] {
            for &command in commands {
                fixtures.run(command, &store).await.unwrap();
            }
            ctx.finish().await;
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

    pub async fn run(&self, command: Command, store: &Arc<Store>) -> Result<Promise> {
        match command {
            Command::Push(tree, to) => {
                let digest = self.push(store, tree, to).await?;
                Ok(to.map(|to| (to, Some(digest))))
            }
            Command::Tag(target, to) => {
                let Candidate::Named(artifact) = self.candidate(target) else { unreachable!() };
                Ok(Some((to, Some(store.tag(&artifact, &name(to)).await?))))
            }
            Command::Remove(gone) => {
                store.remove_refs(&[name(gone)]).await.map(|_| Some((gone, None)))
            }
            Command::CopyIn(which) => {
                let from = direct(&self.archive, store.ctx()).await;
                let copied =
                    copy::copy(&from, store, &[self.candidate(Target::Ref(which))]).await?;
                Ok(Some((which, Some(copied[0].manifest))))
            }
            Command::CopyOut(target) => {
                let to = direct(&Arc::new(Mutex::new(Bucket::new())), store.ctx()).await;
                for copied in copy::copy(store, &to, &[self.candidate(target)]).await? {
                    let candidate = Artifact::Digest(copied.manifest).into();
                    self.prepare(&to, candidate).await.expect("a copy is whole");
                }
                Ok(None)
            }
            Command::Prepare(target) => {
                self.prepare(store, self.candidate(target)).await.map(|()| None)
            }
            Command::Collect(grace) => {
                gc::collect(store, &gc::Options { grace, dry_run: false }).await.map(|_| None)
            }
        }
    }

    async fn push(&self, store: &Arc<Store>, tree: usize, to: Option<Ref>) -> Result<Digest> {
        let (refs, profile) = (to.into_iter().map(name).collect(), Some(profile::sample()));
        push::push(store, self.trees[tree].clone(), &push::Options { refs, profile, repair: false })
            .await
    }

    /// Panics if it delivers a wrong tree, or leaves one behind when it fails.
    async fn prepare(&self, store: &Arc<Store>, candidate: Candidate) -> Result<()> {
        let candidates = vec![candidate];
        let open = std::future::ready(Ok(store.clone()));
        let sources = Sources::new(store.ctx(), open, Some(candidates.clone()), None, None);
        let request = Request { profile: profile::sample(), allow_padding: false };
        let selection = prepare::select(&sources, &request, &candidates).await?;
        if let Some(rejected) = selection.rejected.first() {
            return Err(Error::new(Kind::Corrupt, format!("{rejected:?}")));
        }
        let digest = selection.manifest.expect("every candidate matches");

        let parent = tempfile::tempdir_in(&self.folder).unwrap();
        let dest = parent.path().join("dest");
        let destination =
            destination::Options { replace: false, sync: false, lock_timeout: Duration::ZERO };
        let delivery = Delivery { destination, base_dir: None };
        let delivered = prepare::deliver(&sources, digest, &dest, &delivery).await;
        let tree = self.digests.iter().position(|&known| known == digest).unwrap();
        assert_eq!(read_files(&dest), delivered.is_ok().then(|| files_of(tree)));
        delivered.map(drop)
    }
}

fn read_files(folder: &Path) -> Option<BTreeMap<PathBuf, Vec<u8>>> {
    let entries = fs::read_dir(folder).ok()?.map(Result::unwrap);
    Some(entries.map(|it| (it.file_name().into(), fs::read(it.path()).unwrap())).collect())
}
