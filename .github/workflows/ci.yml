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
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The library is also installed from this checkout's git URL.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - run: .ci/run
        env:
          # PyPI's torch brings several GB of CUDA libraries.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
