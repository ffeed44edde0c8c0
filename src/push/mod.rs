//! `push`: chunk a tree, store the chunks that the store lacks, and commit.

mod buffers;
mod chunker;
mod fingerprint;
mod index;
mod known;
mod packer;
mod repair;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::chunker::{Block, Blocks, Content};
use self::known::{Known, Scrutiny};
use self::packer::Packer;
use self::tables::Location;
use crate::digest::{Digest, StreamId};
use crate::error::Result;
use crate::format::pack::{Chunk, PackRef};
use crate::format::recipe::{Extent, FileRecipe, Recipe, Stream};
use crate::format::record::Record;
use crate::format::span::merge_spans;
use crate::names::RefName;
use crate::profile::Profile;
use crate::store::{Marks, Outcome, Store, StoredRecord};
use crate::tree::SourceTree;

/// Each further attempt needs a collector to have deleted something that the one before reused.
const MOST_ATTEMPTS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub refs: Vec<RefName>,
    pub profile: Option<Profile>,
    /// Read back whatever is reused, and flag what is damaged.
    pub repair: bool,
}

pub async fn push(store: &Arc<Store>, tree: Arc<SourceTree>, options: &Options) -> Result<Digest> {
    let _lease = store.lease_to_upload(Vec::new(), tree.size()).await?;
    let mut scrutiny = if options.repair { Scrutiny::Frames } else { Scrutiny::Tables };
    let mut attempts = 1;
    loop {
        match attempt(store, &tree, options, scrutiny).await? {
            (digest, Outcome::Committed) => return Ok(digest),
            (_, Outcome::Lost(error)) if attempts == MOST_ATTEMPTS => {
                return Err(error.hint("push again; if gc is running, give it a longer --grace"));
            }
            (_, Outcome::Lost(error)) => tracing::info!("{}; sending its bytes again", error.cause),
        }
        scrutiny = scrutiny.max(Scrutiny::Size);
        attempts += 1;
    }
}

async fn attempt(
    store: &Arc<Store>,
    tree: &Arc<SourceTree>,
    options: &Options,
    scrutiny: Scrutiny,
) -> Result<(Digest, Outcome)> {
    let ctx = store.ctx();
    ctx.progress.begin("pushing", tree.size());
    let mut blocks = Blocks::start(ctx, tree.clone());
    let batch = Arc::new(store.batch());
    let mut known = Known::new(store.clone(), scrutiny);
    batch.absorb(known.refresh().await?).await;
    let mut writer = Writer {
        known,
        packer: Packer::new(ctx, batch.clone()),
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
            writer.known.load_tables_for(block).await?;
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
        repair::flag_damage(store, digest, writer.known.checked_packs()).await?;
        None
    } else {
        reusable_record(store, digest, writer.known.marks()).await?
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
struct Writer {
    known: Known,
    packer: Packer,
    recipe: Recipe,
    places: BTreeMap<StreamId, usize>,
    last_place: usize,
}

impl Writer {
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
                        let location = match self.known.tables.find(fingerprint, len) {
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
    ) -> Result<Location> {
        if self.packer.is_full() {
            self.packer.send();
            while let Some((pack, entry)) = self.packer.make_room().await? {
                self.place(pack.id.stream, Some(pack));
                self.known.landed(entry);
            }
        }
        let stream = self.packer.append(&mut chunk, &block.buffer, bytes, file_offset);
        self.known.add_new(stream, chunk);
        Ok(Location { stream, offset: chunk.offset, pack: None })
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
