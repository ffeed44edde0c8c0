# Checked with actionlint, but never run: neither an arm64 binary nor the image has been built.
#
# The image is pushed only if the repository has the variable IMAGE (a full name, registry included,
# without a tag) and the secrets REGISTRY_USER and REGISTRY_TOKEN.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  binary:
    strategy:
      matrix:
        # An older Ubuntu, so that the binaries need only glibc 2.35.
        include:
          - {arch: amd64, runner: ubuntu-22.04}
          - {arch: arm64, runner: ubuntu-22.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked
      - run: cargo build --locked --release
      - name: Check the version against the tag
        run: test "$(target/release/onggi --version)" = "onggi ${GITHUB_REF_NAME#v}"
      - run: ONGGI=target/release/onggi sh examples/quick-start/run
      - run: tar -czf "onggi-${GITHUB_REF_NAME#v}-linux-$ARCH.tar.gz" README.md README.ko.md -C target/release onggi
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.arch }}
          path: onggi-*.tar.gz

  publish:
    needs: [ci, binary]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: binary-*
          merge-multiple: true
      - run: sha256sum onggi-*.tar.gz >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes onggi-*.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  image:
    needs: [ci, binary]
    if: vars.IMAGE != ''
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      IMAGE: ${{ vars.IMAGE }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
      - run: docker build -f deploy/Dockerfile -t "$IMAGE:${GITHUB_REF_NAME#v}-$ARCH" .
      - run: docker run --rm --read-only "$IMAGE:${GITHUB_REF_NAME#v}-$ARCH" --version
      - run: |
          docker login -u "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_TOKEN"
          docker push "$IMAGE:${GITHUB_REF_NAME#v}-$ARCH"
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}

  image-list:
    needs: image
    runs-on: ubuntu-24.04
    steps:
      - run: |
          docker login -u "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_TOKEN"
          name=$IMAGE:${GITHUB_REF_NAME#v}
          docker buildx imagetools create -t "$name" "$name-amd64" "$name-arm64"
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
