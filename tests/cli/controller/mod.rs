//! The controller, without nodes.
