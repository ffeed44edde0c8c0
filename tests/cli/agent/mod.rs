//! The node agent, without a cluster.
