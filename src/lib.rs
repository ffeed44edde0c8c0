//! The `onggi` command. Its interface is the command line, so the crate exports only [`run`].
#![allow(dead_code, unused_imports)]

mod backend;
mod cache;
mod cli;
mod context;
mod copy;
mod destination;
mod digest;
mod disk;
mod error;
mod format;
mod gc;
mod names;
mod peer;
mod profile;
#[cfg(test)]
mod properties;
mod store;
mod text;
mod tree;

pub use cli::run;
