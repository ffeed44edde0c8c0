# Checked with actionlint, but not yet run.
name: Audit

on:
  schedule:
    - cron: "23 4 * * 1"
  push:
    branches: [main]
    paths: [Cargo.lock]
  pull_request:
    paths: [Cargo.lock]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - run: cargo install --locked cargo-audit
      # Unmaintained crates only warn: serde_yaml and fs2 are known to be.
      - run: cargo audit --deny unsound --deny yanked
