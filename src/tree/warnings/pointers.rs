//! Small files that version control leaves in place of content that was never fetched.

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use super::{is_folder, listed, open, warning};
use crate::error::Error;
use crate::format::manifest::{Entry, Node};

/// Only files of these sizes are opened. A Git LFS pointer has about 130 bytes.
const POINTER_BYTES: RangeInclusive<u64> = 40..=512;

struct PointerFormat {
    start: &'static str,
    tool: &'static str,
    fetch_command: &'static str,
}

const FORMATS: [PointerFormat; 2] = [
    PointerFormat {
        start: "version https://git-lfs.",
        tool: "Git LFS",
        fetch_command: "git lfs pull",
    },
    PointerFormat { start: "/annex/objects/", tool: "git-annex", fetch_command: "git annex get" },
];

/// One warning for each tool.
pub fn find(root: &Path, content: &[&Entry]) -> Vec<Error> {
    let pointers: Vec<_> =
        content.iter().filter_map(|entry| Some((&entry.path, format_of(root, entry)?))).collect();
    let by_content = FORMATS.iter().filter_map(|format| {
        let paths = pointers.iter().filter(|(_, it)| it.tool == format.tool).map(|(path, _)| path);
        Some(unfetched(&listed(paths)?, format.tool, format.fetch_command))
    });
    by_content.chain(dvc_pointers(content)).collect()
}

fn format_of(root: &Path, entry: &Entry) -> Option<&'static PointerFormat> {
    if !matches!(entry.node, Node::File { size, .. } if POINTER_BYTES.contains(&size)) {
        return None;
    }
    let mut start = [0; *POINTER_BYTES.start() as usize];
    open(root, entry)?.read_exact(&mut start).ok()?;
    FORMATS.iter().find(|format| start.starts_with(format.start.as_bytes()))
}

/// DVC keeps `NAME.dvc` beside the place where `NAME` belongs.
fn dvc_pointers(content: &[&Entry]) -> Option<Error> {
    let files = content.iter().filter(|entry| !is_folder(entry));
    let mut absent: BTreeSet<_> = files.filter_map(|it| it.path.strip_suffix(".dvc")).collect();
    for entry in content {
        absent.remove(entry.path.as_str());
    }
    Some(unfetched(&listed(absent.iter().map(|path| format!("{path}.dvc")))?, "DVC", "dvc pull"))
}

fn unfetched(paths: &str, tool: &str, fetch_command: &str) -> Error {
    warning(
        format!("a {tool} pointer stands in place of the real file: {paths}"),
        format!("run `{fetch_command}` first"),
    )
}
