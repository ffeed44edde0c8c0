# Its own names, labels and service account.
namespace: serving
namePrefix: llama-
labels:
  - pairs: {team: a}
    includeSelectors: true
resources:
  - ../../../base
  - service-account.yaml
configMapGenerator:
  - name: onggi
    behavior: merge
    literals: ["ONGGI_PEERS=http://llama-onggi-peers:7420"]
patches:
  - target: {kind: Deployment|DaemonSet}
    patch: |
      - {op: add, path: /spec/template/spec/serviceAccountName, value: onggi-reader}
      - {op: add, path: /spec/template/spec/nodeSelector, value: {npu: rngd}}
  - target: {kind: CronJob, name: onggi-gc}
    patch: |
      - {op: replace, path: /spec/jobTemplate/spec/template/spec/containers/0/args/1, value: --grace=30d}
