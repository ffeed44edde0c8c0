//! The `onggi` command. Its interface is the command line, so the crate exports only [`run`].

mod backend;
mod cache;
mod cli;
mod context;
mod copy;
mod destination;
mod diff;
mod digest;
mod disk;
mod error;
mod fetch;
mod format;
mod gc;
mod names;
mod peer;
mod prepare;
mod profile;
#[cfg(test)]
mod properties;
mod push;
#[cfg(test)]
mod simulation;
mod store;
mod text;
mod tree;
mod verify;

pub use cli::run;
