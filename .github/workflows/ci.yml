name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  CPU_TORCH: https://download.pytorch.org/whl/cpu

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU-only torch
        run: |
          python -m venv .venv
          .venv/bin/pip install torch torchvision --index-url "$CPU_TORCH"
      - run: .ci/run

  lowest-versions:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install the lowest CPU-only torch
        run: |
          python -m venv .venv-lowest
          python scripts/lowest_versions.py | grep '^torch' | xargs .venv-lowest/bin/pip install --index-url "$CPU_TORCH"
      - run: make test-lowest

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install --editable ".[dev]"
      - run: pytest --numprocesses auto --dist loadgroup
