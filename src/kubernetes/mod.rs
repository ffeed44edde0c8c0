//! The Kubernetes objects that the agent and the controller share.
