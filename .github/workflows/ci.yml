name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/quantmill-ci
            ~/.cache/mesa_shader_cache
            ~/.cargo/registry
          key: ci-${{ hashFiles('.ci/*', 'Cargo.lock', 'crates/wgpu/src/kernels/*') }}
          restore-keys: ci-
      - run: .ci/run

  # Apple's and Microsoft's shader compilers exist nowhere else. The Mac has a virtual GPU, and
  # Windows a software one. `tools/project/record_check.py` takes the artifacts.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - run: rustup update stable --no-self-update && rustup default stable
      - run: cargo build --locked --package quantmill-cli --features static-dxc
      - run: target/debug/quantmill devices
      - run: target/debug/quantmill check --device cpu --json | tee check-cpu.jsonl
      - run: target/debug/quantmill check --device wgpu --json | tee check-wgpu.jsonl
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: check-${{ matrix.os }}
          path: check-*.jsonl
