# A tag such as v0.1.0 drafts a release. Run by hand, this only keeps the archives and wheels as artifacts.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # A Linux binary needs the C library that it was built with, or a later one. The container
        # holds that at glibc 2.35, whatever the runner has.
        include:
          - {os: ubuntu-24.04, container: "ubuntu:22.04"}
          - {os: ubuntu-24.04-arm, container: "ubuntu:22.04"}
          - {os: macos-15}
          - {os: windows-2025}
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 180
    steps:
      - name: Install the container's tools
        if: matrix.container
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends \
            build-essential ca-certificates curl git python-is-python3 python3-pip python3-venv
          curl --proto '=https' --silent --show-error --fail https://sh.rustup.rs |
            sh -s -- -y --profile minimal --default-toolchain none
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        if: ${{ !matrix.container }}
        with:
          python-version: "3.11"
      - run: rustup update stable --no-self-update && rustup default stable
      - run: python -m pip install "$(grep maturin .ci/requirements.txt | tr -d '\r')"
      - run: python tools/project/release.py
      - name: Test the wheel
        if: runner.os == 'Linux'
        run: .ci/wheel target/dist/*.whl
      - name: Hold this processor's kernels to the reference
        run: target/release/quantmill check --device cpu
      - name: Hold the Metal or DX12 kernels to the reference
        if: runner.os != 'Linux'
        run: target/release/quantmill check --device wgpu
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/dist/*
          if-no-files-found: error

  packaging:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: .ci/packaging

  draft:
    if: github.ref_type == 'tag'
    needs: [build, packaging]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --verify-tag
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
