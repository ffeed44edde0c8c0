# As the manual of 0.1 has it, with a patch of the engine.
resources:
  - ../../../base
configMapGenerator:
  - name: onggi
    behavior: merge
    literals:
      - ONGGI_STORE=s3://models/onggi?endpoint=s3.example.org
      - CACHE_MAX=200GiB
  - name: onggi-request
    behavior: merge
    literals: [candidates=prod/llama/*]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: engine}
      spec:
        template:
          spec:
            containers:
              - name: engine
                resources: {requests: {memory: 32Mi}}
  - target: {kind: Deployment, name: engine}
    patch: |
      - {op: add, path: /spec/template/spec/initContainers/0/args/6, value: --allow-padding}
