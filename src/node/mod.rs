//! What lives on a node: the cache, destinations, the writer of a tree's files, and peers.

pub mod cache;
pub mod destination;
pub mod extents;
pub mod peer;
mod sink;
pub mod writer;

pub use sink::Sink;
