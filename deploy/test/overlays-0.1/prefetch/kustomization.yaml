# Names the build by position.
resources:
  - ../../../prefetch
patches:
  - target: {kind: Job, name: onggi-prefetch}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/4, value: prod/llama/next}
      - {op: replace, path: /spec/completions, value: 3}
      - {op: replace, path: /spec/parallelism, value: 3}
