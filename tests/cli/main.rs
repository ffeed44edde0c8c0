//! Tests that drive the real binary, as one target so that it links once.

mod reuse;
mod s3;
mod support;
