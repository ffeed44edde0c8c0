//! `push`: chunk a tree, store the chunks that the store lacks, and commit.

mod buffers;
mod chunker;
mod dedup;
mod fingerprint;
mod index;
mod packer;
mod repair;
mod tables;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use self::chunker::{Block, Blocks, Content};
use self::dedup::{DedupIndex, ReuseCheck};
use self::packer::Packer;
use self::tables::ChunkLocation;
use crate::digest::{Digest, StreamId};
use crate::error::{Result, Setting};
use crate::format::pack::{Chunk, PackRef};
use crate::format::recipe::{Extent, FileRecipe, Recipe, Stream};
use crate::format::record::Record;
use crate::format::span::merge_spans;
use crate::names::RefName;
use crate::profile::Profile;
use crate::runtime::Operation;
use crate::store::{CommitOutcome, Marks, Store, StoreHandle, StoredRecord};
use crate::tree::{ScanOptions, SourceTree, scan};

/// Each further attempt needs a collector to have deleted something that the one before reused.
const MOST_ATTEMPTS: usize = 8;

/// About what a push holds in buffers: spans being cut, and packs being uploaded.
const BUFFER_BYTES: u64 = 128 << 20;

#[derive(Clone, Debug, Default)]
pub struct PushOptions {
    pub scan: ScanOptions,
    pub refs: Vec<RefName>,
    pub profile: Option<Profile>,
    /// Read back whatever is reused, and flag what is damaged.
    pub repair: bool,
}

#[derive(Clone, Debug)]
pub struct Pushed {
    pub manifest: Digest,
    pub files: usize,
    pub logical_bytes: u64,
}

/// Stores the folder at `source`, making the store if there is none.
pub async fn push(
    op: &Operation,
    store: &StoreHandle,
    source: &Path,
    options: &PushOptions,
) -> Result<Pushed> {
    let (source, scanning) = (source.to_owned(), options.scan.clone());
    let tree = Arc::new(op.disk().run(move || scan(&source, &scanning)).await?);
    let (files, logical_bytes) = (tree.files.len(), tree.size());
    let store = store.open_or_create(op).await?;
    let _memory = op.budgets().memory(logical_bytes.min(BUFFER_BYTES)).await;
    Ok(Pushed { manifest: upload(&store, tree, options).await?, files, logical_bytes })
}

async fn upload(
    store: &Arc<Store>,
    tree: Arc<SourceTree>,
    options: &PushOptions,
) -> Result<Digest> {
    let _lease = store.lease_to_upload(Vec::new(), tree.size()).await?;
    let mut reuse_check = if options.repair { ReuseCheck::Frames } else { ReuseCheck::Tables };
    let mut attempts = 1;
    loop {
        match attempt(store, &tree, options, reuse_check).await? {
            (digest, CommitOutcome::Committed) => return Ok(digest),
            (_, CommitOutcome::Lost(error)) if attempts == MOST_ATTEMPTS => {
                return Err(error.adjust(
                    Setting::Grace,
                    "push again; if gc is running, give it a longer --grace",
                ));
            }
            (_, CommitOutcome::Lost(error)) => {
                tracing::info!("{}; sending its bytes again", error.cause)
            }
        }
        reuse_check = reuse_check.max(ReuseCheck::Size);
        attempts += 1;
    }
}

async fn attempt(
    store: &Arc<Store>,
    tree: &Arc<SourceTree>,
    options: &PushOptions,
    reuse_check: ReuseCheck,
) -> Result<(Digest, CommitOutcome)> {
    let op = store.op();
    op.progress().begin("pushing", tree.size());
    let mut blocks = Blocks::start(op, tree.clone());
    let batch = Arc::new(store.batch());
    let mut dedup = DedupIndex::new(store.clone(), reuse_check);
    batch.absorb(dedup.refresh().await?).await;
    let mut writer = RecipeBuilder {
        dedup,
        packer: Packer::new(op, batch.clone()),
        recipe: Recipe {
            streams: Vec::new(),
            files: vec![FileRecipe::default(); tree.files.len()],
        },
        places: BTreeMap::new(),
        last_place: 0,
    };

    // One block ahead, so that a run of known chunks is recognised from its start and not only
    // from its first hook.
    let mut behind: Option<Block> = None;
    loop {
        let ahead = blocks.next().await?;
        if let Some(block) = &ahead {
            writer.dedup.load_tables_for(block).await?;
        }
        if let Some(block) = std::mem::replace(&mut behind, ahead) {
            writer.write(&block, tree).await?;
        }
        if behind.is_none() {
            break;
        }
    }
    drop(blocks);

    let hashes: Vec<_> = writer.recipe.files.iter().map(|file| merge_spans(&file.spans)).collect();
    let manifest = Arc::new(tree.manifest(&hashes, options.profile.clone())?);
    let digest = manifest.digest();
    let existing = if options.repair {
        repair::flag_damage(store, digest, writer.dedup.checked_packs()).await?;
        None
    } else {
        reusable_record(store, digest, writer.dedup.marks()).await?
    };
    let (record, stored) = match existing {
        Some(existing) => (existing.record, Some(existing.key)),
        None => (Arc::new(Record { manifest, recipe: writer.finish().await? }), None),
    };
    let (outcome, ()) = futures::join!(store.commit(record, stored, &options.refs), batch.flush());
    Ok((digest, outcome?))
}

async fn reusable_record(
    store: &Arc<Store>,
    digest: Digest,
    marks: &Marks,
) -> Result<Option<StoredRecord>> {
    match store.whole_record(digest, marks).await {
        Ok(whole) => Ok(Some(whole).filter(|whole| !whole.is_touched_by(marks))),
        Err(error) if error.is_damage() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Turns chunks into a recipe, in file order, handing the new ones to the packer.
struct RecipeBuilder {
    dedup: DedupIndex,
    packer: Packer,
    recipe: Recipe,
    places: BTreeMap<StreamId, usize>,
    last_place: usize,
}

impl RecipeBuilder {
    async fn write(&mut self, block: &Block, tree: &SourceTree) -> Result<()> {
        for part in &block.parts {
            if part.span == 0 {
                self.packer.begin_file(tree.files[part.file].size);
            }
            for (file_offset, content, bytes) in block.chunks(part) {
                let extent = match content {
                    Content::Zeros => Extent::zeros(bytes.len() as u32),
                    Content::Data(fingerprint) => {
                        let len = bytes.len() as u16;
                        let location = match self.dedup.tables.find(fingerprint, len) {
                            Some(location) => location,
                            None => {
                                let starts_file = file_offset == 0;
                                let chunk = Chunk { fingerprint, offset: 0, len, starts_file };
                                self.store(chunk, block, bytes, file_offset).await?
                            }
                        };
                        let stream = self.place(location.stream, location.pack);
                        Extent::stored(stream, location.offset, len.into())
                    }
                };
                self.recipe.files[part.file].push(extent);
            }
            self.recipe.files[part.file].spans.push(part.hash);
        }
        Ok(())
    }

    async fn store(
        &mut self,
        mut chunk: Chunk,
        block: &Block,
        bytes: &[u8],
        file_offset: u64,
    ) -> Result<ChunkLocation> {
        if self.packer.is_full() {
            self.packer.send();
            while let Some((pack, entry)) = self.packer.make_room().await? {
                self.place(pack.id.stream, Some(pack));
                self.dedup.landed(entry);
            }
        }
        let stream = self.packer.append(&mut chunk, &block.buffer, bytes, file_offset);
        self.dedup.add_new(stream, chunk);
        Ok(ChunkLocation { stream, offset: chunk.offset, pack: None })
    }

    /// The stream's place in the recipe, which from now on lists `pack`.
    fn place(&mut self, id: StreamId, pack: Option<PackRef>) -> usize {
        let streams = &mut self.recipe.streams;
        // Most chunks are in the stream of the one before.
        if streams.get(self.last_place).is_none_or(|last| last.id != id) {
            self.last_place = *self.places.entry(id).or_insert_with(|| {
                streams.push(Stream { id, packs: Vec::new() });
                streams.len() - 1
            });
        }
        let packs = &mut streams[self.last_place].packs;
        packs.extend(pack.filter(|pack| !packs.contains(pack)));
        self.last_place
    }

    async fn finish(mut self) -> Result<Recipe> {
        self.packer.send();
        while let Some((pack, _)) = self.packer.next_landed().await? {
            self.place(pack.id.stream, Some(pack));
        }
        Ok(self.recipe)
    }
}
