name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    container: ${{ matrix.image }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Without a CUDA toolkit
            image: debian:12
            tidy: clang-tidy-22
          - name: With the CUDA back end, under the emulator
            image: nvidia/cuda:13.0.0-devel-ubuntu24.04
            tidy: clang-tidy-19
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
        env:
          AMAXIS_CLANG_TIDY: ${{ matrix.tidy }}
          AMAXIS_CI_ARCHITECTURES: 80-real;90a-real
