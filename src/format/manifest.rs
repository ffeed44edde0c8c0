//! The manifest: what an artifact holds. Its SHA-256 is the artifact's digest.

use serde::{Deserialize, Serialize};

use crate::digest::{Digest, FileHash};
use crate::error::{Error, Result, Setting};
use crate::profile::Profile;
use crate::text::escaped;

pub const MAX_ENTRIES: usize = 500_000;
pub const MAX_PATH_BYTES: usize = 2048;
pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_TOTAL_BYTES: u64 = 4 << 40;
pub const MAX_MANIFEST_BYTES: usize = 256 << 20;
/// As many as Linux follows for one path.
const MAX_LINK_HOPS: usize = 40;

/// The limit for all links together, since long chains that many links share would take minutes to check.
const MAX_LINK_STEPS: usize = 10_000_000;

const SCHEMA: &str = "onggi.manifest.v1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Relative, with `/` between names.
    pub path: String,
    #[serde(flatten)]
    pub node: Node,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum Node {
    File { mode: u32, size: u64, hash: FileHash },
    Folder { mode: u32 },
    Link { target: String },
}

/// A file entry. Recipes and plans number files by their index in [`Manifest::files`].
#[derive(Clone, Copy, Debug)]
pub struct FileEntry<'a> {
    pub path: &'a str,
    pub size: u64,
    pub hash: FileHash,
}

/// A manifest that has been checked: writing it out cannot leave the destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    digest: Digest,
    json: Vec<u8>,
    entries: Vec<Entry>,
    file_entries: Vec<u32>,
    profile: Option<Profile>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    schema: String,
    entries: Vec<Entry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

impl Manifest {
    pub fn new(mut entries: Vec<Entry>, profile: Option<Profile>) -> Result<Self> {
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        check_entries(&entries).map_err(Error::invalid)?;
        let document = Document { schema: SCHEMA.into(), entries, profile };
        let json = serde_json_canonicalizer::to_vec(&document).expect("a manifest is plain data");
        if json.len() > MAX_MANIFEST_BYTES {
            return Err(Error::invalid("the list of files is larger than 256 MiB").adjust(
                Setting::SourceTree,
                "leave some out with --exclude, or put them in an archive",
            ));
        }
        Ok(Self::of(Digest::of(&json), json, document))
    }

    /// Reads the manifest of `digest` from untrusted bytes.
    pub fn decode(json: Vec<u8>, digest: Digest) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            schema: String,
        }
        if Digest::of(&json) != digest {
            return Err(Error::corrupt("the manifest does not match its digest"));
        }
        let refused = |why: String| Error::corrupt(format!("the manifest is refused: {why}"));
        let document = match serde_json::from_slice::<Document>(&json) {
            Ok(document) if document.schema == SCHEMA => document,
            // The digest matches, so this is not damage: a later release wrote it.
            other => {
                let Versioned { schema } =
                    serde_json::from_slice(&json).map_err(|error| refused(escaped(error)))?;
                let novelty = other
                    .err()
                    .filter(|_| schema == SCHEMA)
                    .map_or(schema, |error| error.to_string());
                return Err(Error::too_new(format!(
                    "the manifest of {digest} ({})",
                    escaped(novelty)
                )));
            }
        };
        check_entries(&document.entries).map_err(refused)?;
        Ok(Self::of(digest, json, document))
    }

    fn of(digest: Digest, json: Vec<u8>, Document { entries, profile, .. }: Document) -> Self {
        let is_file = |&at: &u32| matches!(entries[at as usize].node, Node::File { .. });
        let file_entries = (0..entries.len() as u32).filter(is_file).collect();
        Self { digest, json, entries, file_entries, profile }
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn json(&self) -> &[u8] {
        &self.json
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.profile.as_ref()
    }

    /// Sorted by path bytes, so a folder comes before what it holds.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn entry(&self, path: &str) -> Option<&Entry> {
        find(&self.entries, path)
    }

    pub fn files(&self) -> impl ExactSizeIterator<Item = FileEntry<'_>> {
        (0..self.file_entries.len()).map(|number| self.file(number))
    }

    pub fn file(&self, number: usize) -> FileEntry<'_> {
        match &self.entries[self.file_entries[number] as usize] {
            &Entry { ref path, node: Node::File { size, hash, .. } } => {
                FileEntry { path, size, hash }
            }
            _ => unreachable!("file_entries lists files only"),
        }
    }

    /// The size of all files.
    pub fn logical_bytes(&self) -> u64 {
        self.files().map(|file| file.size).sum()
    }
}

fn find<'a>(sorted: &'a [Entry], path: &str) -> Option<&'a Entry> {
    sorted.binary_search_by(|entry| entry.path.as_str().cmp(path)).ok().map(|at| &sorted[at])
}

/// Says what is wrong with a sorted list of entries, if anything. Hashes are not looked at, so a
/// tree can be checked before it is read.
pub fn check_entries(entries: &[Entry]) -> Result<(), String> {
    if entries.is_empty() || entries.len() > MAX_ENTRIES {
        return Err(format!("it has {} entries, not 1 to {MAX_ENTRIES}", entries.len()));
    }
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].path >= pair[1].path) {
        return Err(format!("{} is repeated or out of order", escaped(&pair[1].path)));
    }
    let (mut total, mut steps_left) = (0u64, MAX_LINK_STEPS);
    for entry in entries {
        check_entry(entries, entry, &mut steps_left)
            .map_err(|fault| format!("{} {fault}", escaped(&entry.path)))?;
        if let Node::File { size, .. } = entry.node {
            total = total.saturating_add(size);
        }
    }
    if total > MAX_TOTAL_BYTES {
        return Err("its files are larger than 4 TiB in all".into());
    }
    Ok(())
}

fn check_entry(
    entries: &[Entry],
    entry: &Entry,
    steps_left: &mut usize,
) -> Result<(), &'static str> {
    let path = &entry.path;
    if path.contains('\0') || path.split('/').any(|name| matches!(name, "" | "." | "..")) {
        return Err("is not a plain path inside the tree");
    }
    if path.len() > MAX_PATH_BYTES || path.split('/').any(|name| name.len() > MAX_NAME_BYTES) {
        return Err("is longer than 2048 bytes, or has a name longer than 255");
    }
    if let Some((parent, _)) = path.rsplit_once('/')
        && !matches!(find(entries, parent), Some(Entry { node: Node::Folder { .. }, .. }))
    {
        return Err("is not inside a folder of the tree");
    }
    match entry.node {
        Node::File { mode, .. } | Node::Folder { mode } if mode > 0o777 => {
            Err("has more than permission bits in its mode")
        }
        Node::Link { .. } => follow(entries, path, steps_left).map_err(LinkFault::describe),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LinkFault {
    Leaves,
    Dangles,
    Loops,
    TooLong,
}

impl LinkFault {
    fn describe(self) -> &'static str {
        match self {
            Self::Leaves => "is a link that leaves the tree",
            Self::Dangles => "is a link to nothing in the tree",
            Self::Loops => "is a link that loops",
            Self::TooLong => {
                "is one link too many: together they lead through over ten million names"
            }
        }
    }
}

/// The first link among sorted entries whose target is not among them.
pub fn dangling_link(entries: &[Entry]) -> Option<(&str, &str)> {
    let mut steps_left = MAX_LINK_STEPS;
    entries.iter().find_map(|Entry { path, node }| match node {
        Node::Link { target }
            if follow(entries, path, &mut steps_left) == Err(LinkFault::Dangles) =>
        {
            Some((path.as_str(), target.as_str()))
        }
        _ => None,
    })
}

/// Resolves `path` among sorted entries as the kernel would. Reading a target as text is not
/// enough: with `a -> .`, the target `a/..` leaves the tree.
fn follow(entries: &[Entry], path: &str, steps_left: &mut usize) -> Result<(), LinkFault> {
    let go_up = |here: &mut String| here.truncate(here.rfind('/').unwrap_or(0));
    let mut ahead: Vec<&str> = path.rsplit('/').collect();
    // Empty at the root, and otherwise a path with a slash before it.
    let mut here = String::new();
    let mut hops = 0;
    while let Some(name) = ahead.pop() {
        *steps_left = steps_left.checked_sub(1).ok_or(LinkFault::TooLong)?;
        match name {
            "" | "." => continue,
            ".." if here.is_empty() => return Err(LinkFault::Leaves),
            ".." => {
                go_up(&mut here);
                continue;
            }
            _ => here.extend(["/", name]),
        }
        match &find(entries, &here[1..]).ok_or(LinkFault::Dangles)?.node {
            Node::File { .. } if !ahead.is_empty() => return Err(LinkFault::Dangles),
            Node::File { .. } | Node::Folder { .. } => {}
            Node::Link { target } => {
                hops += 1;
                if hops > MAX_LINK_HOPS {
                    return Err(LinkFault::Loops);
                } else if target.starts_with('/') {
                    return Err(LinkFault::Leaves);
                } else if target.is_empty() || target.len() > MAX_PATH_BYTES {
                    return Err(LinkFault::Dangles);
                }
                go_up(&mut here);
                ahead.extend(target.rsplit('/'));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn file(path: &str) -> Entry {
        let node = Node::File { mode: 0o644, size: 0, hash: FileHash::of(b"") };
        Entry { path: path.into(), node }
    }

    fn folder(path: &str) -> Entry {
        Entry { path: path.into(), node: Node::Folder { mode: 0o755 } }
    }

    fn link(path: &str, target: &str) -> Entry {
        Entry { path: path.into(), node: Node::Link { target: target.into() } }
    }

    /// Reads entries back as a stranger could have stored them, under their true digest.
    fn stored(entries: Vec<Entry>) -> Result<Manifest> {
        let document = Document { schema: SCHEMA.into(), entries, profile: None };
        let json = serde_json::to_vec(&document).unwrap();
        Manifest::decode(json.clone(), Digest::of(&json))
    }

    #[test]
    fn the_json_is_canonical_whatever_the_order_given() {
        let manifest =
            Manifest::new(vec![link("l", "d/é"), file("d/é"), folder("d")], None).unwrap();
        let expected = concat!(
            r#"{"entries":[{"mode":493,"path":"d","type":"folder"},"#,
            r#"{"hash":"blake3:af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262","#,
            r#""mode":420,"path":"d/é","size":0,"type":"file"},"#,
            r#"{"path":"l","target":"d/é","type":"link"}],"schema":"onggi.manifest.v1"}"#
        );
        assert_eq!(manifest.json(), expected.as_bytes());
        assert_eq!(Manifest::decode(expected.into(), manifest.digest()).unwrap(), manifest);
    }

    #[test]
    fn paths_and_links_that_leave_the_destination_are_refused() {
        for entries in [
            vec![file("../x")],
            vec![file("/etc/passwd")],
            vec![folder("a"), file("a/../../x")],
            vec![file("a\0b")],
            vec![file("a"), file("a")],
            vec![file("a/b")],
            vec![link("a", ".."), file("a/x")],
            vec![folder("d"), link("l", "d"), file("l/x")],
            vec![link("a", "/etc")],
            vec![link("a", "../b"), file("b")],
            vec![link("a", "."), link("b", "a/..")],
            vec![link("a", "b"), link("b", "a")],
            vec![link("a", "missing")],
            vec![Entry { path: "a".into(), node: Node::Folder { mode: 0o4755 } }],
        ] {
            let error = stored(entries.clone()).expect_err(&format!("{entries:?}"));
            assert_eq!(error.kind, Kind::Corrupt);
        }
    }

    #[test]
    fn links_that_stay_inside_are_kept() {
        let entries = vec![folder("d"), link("d/up", "../f"), file("f"), link("l", "./d/up")];
        assert_eq!(stored(entries.clone()).unwrap().entries(), entries);
    }

    #[test]
    fn following_links_draws_on_one_budget() {
        let entries = [folder("a"), link("l", "a/../a/../a")];
        let mut steps_left = 11;
        assert_eq!(follow(&entries, "l", &mut steps_left), Ok(()));
        assert_eq!(follow(&entries, "l", &mut steps_left), Err(LinkFault::TooLong));
    }

    #[test]
    fn whatever_is_unknown_asks_for_an_upgrade() {
        let with = |entry: &str, more: &str| {
            format!(r#"{{"entries":[{{"mode":0,"path":"a",{entry}}}],{more}"schema":"{SCHEMA}"}}"#)
        };
        let decode =
            |json: String| Manifest::decode(json.clone().into(), Digest::of(json.as_bytes()));
        let known = r#""type":"folder""#;
        assert!(decode(with(known, "")).is_ok());
        for json in [
            with(known, "").replace("v1", "v2"),
            with(known, r#""signatures":[],"#),
            with(known, r#""profile":{"schema":"onggi.profile.v2"},"#),
            with(r#""type":"device""#, ""),
            with(r#""type":"folder","xattrs":{}"#, ""),
        ] {
            assert_eq!(decode(json.clone()).unwrap_err().kind, Kind::TooNew, "{json}");
        }
    }
}
