# Lets an overlay's `images` reach the storage container.
images:
  - kind: ClusterStorageContainer
    path: spec/container/image
