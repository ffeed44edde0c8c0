# Once in a cluster: each node's cache, and the peer that shares it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../client
  - peers.yaml
