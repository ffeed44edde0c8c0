//! Checkpoints that are split over several files, not all of which are in the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::{file_name, is_folder, listed, open, warning};
use crate::error::Error;
use crate::format::manifest::{Entry, Node};

/// A larger index is not checked. At about 100 bytes a tensor, this is over 600,000 of them.
const MAX_INDEX_BYTES: u64 = 64 << 20;

/// As Transformers and Diffusers write it.
#[derive(Deserialize)]
struct ShardIndex {
    /// From each tensor to the file that holds it.
    weight_map: BTreeMap<String, String>,
}

/// `entries` are all of the tree's, sorted, and `content` those that are worth checking.
pub fn missing(root: &Path, entries: &[Entry], content: &[&Entry]) -> Option<Error> {
    let files = || content.iter().copied().filter(|entry| !is_folder(entry));
    let mut gaps = Vec::new();
    let mut indexed = BTreeSet::new();
    for index in files().filter(|entry| is_index(file_name(&entry.path))) {
        let shards = shards_named_by(root, index);
        let absent = shards.iter().filter(|shard| !is_present(root, entries, shard));
        let absent = listed(absent.map(|shard| shard.to_string_lossy()));
        gaps.extend(absent.map(|absent| format!("{absent} (named by {})", index.path)));
        indexed.extend(shards);
    }
    let unindexed = files().filter(|entry| !indexed.contains(Path::new(&entry.path)));
    gaps.extend(gaps_in_numbering(unindexed));
    Some(warning(
        format!("a checkpoint's shards are missing: {}", listed(gaps)?),
        "finish the download, or leave the rest of that checkpoint out with --exclude",
    ))
}

/// `model.safetensors.index.json`, or a variant's `model.safetensors.index.fp16.json`.
fn is_index(name: &str) -> bool {
    name.ends_with(".json") && name.contains(".index.")
}

/// Paths within the tree. Other tools' files may have such a name too, and then name no shards.
fn shards_named_by(root: &Path, index: &Entry) -> BTreeSet<PathBuf> {
    let parsed = open(root, index).and_then(|file| {
        serde_json::from_reader::<_, ShardIndex>(BufReader::new(file.take(MAX_INDEX_BYTES))).ok()
    });
    let names: BTreeSet<_> =
        parsed.into_iter().flat_map(|it| it.weight_map.into_values()).collect();
    names.iter().map(|name| normalized(&Path::new(&index.path).with_file_name(name))).collect()
}

fn normalized(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for step in path.components().filter(|step| *step != Component::CurDir) {
        if step == Component::ParentDir && plain.file_name().is_some() {
            plain.pop();
        } else {
            plain.push(step);
        }
    }
    plain
}

/// Looks among the entries, so that an excluded shard counts as missing.
fn is_present(root: &Path, entries: &[Entry], shard: &Path) -> bool {
    let node = |path: &Path| {
        let path = path.to_str()?;
        let at = entries.binary_search_by(|entry| entry.path.as_str().cmp(path)).ok()?;
        Some(&entries[at].node)
    };
    let is_behind_link = || shard.ancestors().any(|it| matches!(node(it), Some(Node::Link { .. })));
    node(shard).is_some() || is_behind_link() && root.join(shard).exists()
}

/// Sets such as `model-00001-of-00003.gguf`, which have no index. They are only counted, because
/// some start at 0 and some at 1.
fn gaps_in_numbering<'a>(files: impl Iterator<Item = &'a Entry>) -> Vec<String> {
    let mut sets = BTreeMap::new();
    for entry in files {
        if let Some(set) = numbered_set(&entry.path) {
            sets.entry(set).or_insert((&entry.path, 0)).1 += 1;
        }
    }
    let short = sets.into_iter().filter(|((_, total, _), (_, found))| found < total);
    short
        .map(|((_, total, _), (first, found))| {
            format!("{} of the {total} that include {first}", total - found)
        })
        .collect()
}

/// What the shards of one set share: the text before the number, their total, and the extension.
fn numbered_set(path: &str) -> Option<(&str, usize, &str)> {
    let (before, after) = path.rsplit_once("-of-")?;
    let (stem, number) = before.rsplit_once('-')?;
    let (total, extension) = after.split_once('.')?;
    let is_padded = |text: &str| text.len() >= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_weights = ["safetensors", "gguf", "bin"].contains(&extension);
    (is_padded(number) && is_padded(total) && is_weights).then_some((
        stem,
        total.parse().ok()?,
        extension,
    ))
}
