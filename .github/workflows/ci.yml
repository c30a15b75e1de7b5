name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y valgrind
      - run: .ci/run

  packages:
    # A wheel can need the glibc that it was built with, and this one has 2.35, as MLX's wheels do.
    runs-on: ubuntu-22.04
    strategy:
      fail-fast: false
      matrix:
        variant: [cpu, cuda13, macos14, macos26]
    env:
      ORT_MLX_VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel archive
      - if: ${{ !startsWith(matrix.variant, 'macos') }}
        run: ls dist/${{ matrix.variant }}/*-manylinux_2_35_x86_64.whl
      - if: matrix.variant == 'cuda13'
        run: make test-cuda-wheel
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.variant }}
          path: dist/${{ matrix.variant }}
          if-no-files-found: error

  macos:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make demo
      - run: make test
      - run: make test-package

  cross-built-wheels-on-macos:
    needs: packages
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { variant: macos14, runner: macos-15 }
          - { variant: macos26, runner: macos-26 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.variant }}
          path: dist
      - run: python -m pip install -r requirements-demo.txt dist/*.whl
      - run: python examples/embed.py
