name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        part: [lint, tests]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.part }}
      # With it, scripts/test takes conda-forge's software Vulkan driver, which has more of a GPU's features.
      - uses: mamba-org/setup-micromamba@v3
      - run: .ci/run ${{ matrix.part }}

  # These runners have no Vulkan device and no Chromium, so they test the CPU backend without the page.
  other:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install -r scripts/requirements.txt
      - run: scripts/test-portable
        env:
          REDRAFT_TEST_PYTHON: python
      - run: cargo run --locked -- doctor
