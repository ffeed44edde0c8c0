//! Tests that drive the real binary, as one target so that it links once.

mod destination;
mod folder_store;
mod pods;
mod profiles;
mod readme;
mod reuse;
mod s3;
mod selection;
mod support;
mod trees;
