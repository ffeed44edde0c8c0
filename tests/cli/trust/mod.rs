//! Requiring signatures.
