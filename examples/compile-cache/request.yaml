# What the cache is valid for. `device` and `sdk` are set in kustomization.yaml, since they also
# name the ref. If you change a field here, change MODEL there.
schema: onggi.profile.v1
model_source: sha256:1111111111111111111111111111111111111111111111111111111111111111
options: sha256:2222222222222222222222222222222222222222222222222222222222222222
runtime: openvino
compiler: openvino-cpu-plugin
firmware: none
format: openvino-cache-dir
layout: default
topology: single
tp: 1
batch: 1
sequence: 256
