//! The controller: resolves ArtifactSets, warms nodes and labels them.
