# What the manual of 0.1 says to remove under Pod Security, removed by position, on a pinned image.
resources:
  - ../../../base
images:
  - {name: onggi, newName: registry.example/onggi, newTag: 0.1.0}
configMapGenerator:
  - name: onggi
    behavior: replace
    literals: [ONGGI_STORE=s3://models/onggi]
patches:
  - patch: '{$patch: delete, apiVersion: apps/v1, kind: DaemonSet, metadata: {name: onggi-peer}}'
  - patch: '{$patch: delete, apiVersion: v1, kind: Service, metadata: {name: onggi-peers}}'
  - patch: '{$patch: delete, apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: onggi-peer}}'
  - target: {kind: Deployment, name: engine}
    patch: |
      - {op: remove, path: /spec/template/spec/initContainers/0/args/4}
      - {op: remove, path: /spec/template/spec/initContainers/0/args/3}
      - {op: remove, path: /spec/template/spec/initContainers/0/envFrom/2}
      - {op: remove, path: /spec/template/spec/initContainers/0/volumeMounts/2}
      - {op: remove, path: /spec/template/spec/volumes/2}
