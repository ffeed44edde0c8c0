//! Subsets, single files, mount points and KServe.

mod cat;
mod into;
mod kserve;
mod subsets;
mod verifying;

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::support::{Node, Sandbox, snapshot};

const MIB: usize = 1 << 20;

/// What a folder that was filled in place holds of its tree.
fn filled(sandbox: &Sandbox, dest: &str) -> BTreeMap<PathBuf, Node> {
    let mut tree = snapshot(&sandbox.path(dest));
    let own = [".onggi-into-lock", ".onggi-into-receipt", "lost+found"];
    tree.retain(|path, _| !own.iter().any(|name| path.starts_with(name)));
    tree
}

#[track_caller]
fn assert_filled(sandbox: &Sandbox, source: &str, dest: &str) {
    assert_eq!(filled(sandbox, dest), snapshot(&sandbox.path(source)));
}

/// Sends standard output to a file or a pipe, since an `Outcome` holds only text.
fn redirected(sandbox: &Sandbox, line: &str, redirection: &str) -> crate::support::Command {
    sandbox.command(line).under(&[
        "bash",
        "-o",
        "pipefail",
        "-c",
        &format!("\"$@\" {redirection}"),
        "bash",
    ])
}
