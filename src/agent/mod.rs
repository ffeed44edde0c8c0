//! The node agent: a CSI driver that mounts shared, verified trees.
