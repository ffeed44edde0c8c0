//! Folders on disk: reading one to push it, and checking one against a manifest.

mod compare;
mod hashing;
mod links;
mod scan;
mod source;
#[cfg(test)]
mod tests;

pub use compare::{Differences, compare};
pub use scan::{ScanOptions, private_mode, scan};
pub use source::{SourceTree, digest_file, digest_tree};
