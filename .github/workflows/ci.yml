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
