name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint docs compile-cuda install-check, test, test-devices test-sanitizers]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The default build for Linux brings gigabytes of CUDA libraries. make keeps the torch that it finds in .venv.
      - name: Install torch's CPU build
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv/bin/python --torch-backend cpu --constraint constraints.txt torch
      - run: make ${{ matrix.targets }}
