//! Tests that drive the real binary, as one target so that it links once.

mod copy;
mod destination;
mod folder_store;
mod gc;
mod gc_races;
mod pods;
mod profiles;
mod readme;
mod reuse;
mod s3;
mod selection;
mod support;
mod trees;
mod upkeep;
