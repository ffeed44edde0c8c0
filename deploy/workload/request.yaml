# What the engine needs. These values are examples: use those of your build's profile.
schema: onggi.profile.v1
model_source: sha256:1111111111111111111111111111111111111111111111111111111111111111
options: sha256:2222222222222222222222222222222222222222222222222222222222222222
device: rngd
runtime: rngd-pd@fafd820
sdk: 2026.4.0
compiler: 2026.4.0+a1b2
firmware: 2026.4.0
format: runnable
layout: bf16-rows
topology: fusion8-mesh2
tp: 1
batch: 4
sequence: 256
