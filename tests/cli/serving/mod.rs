//! Subsets, mount points, `cat` and KServe.
