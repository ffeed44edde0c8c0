//! Immutable, verified trees that the pods of a node share.
