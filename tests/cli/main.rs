//! Tests that drive the real binary, as one target so that it links once.

mod s3;
mod reuse;
mod support;
