name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.11", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      LOOPL_CACHE: ${{ github.workspace }}/.cache/loopl
      # A cached wheel must run on whichever processor the next runner has.
      CMAKE_ARGS: -DGGML_NATIVE=OFF
      # The hosted Macs have no GPU that llama.cpp can use, and llama-cpp-python builds Metal
      # whatever CMAKE_ARGS says.
      GGML_METAL_DEVICES: "0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: setup.cfg
      - uses: actions/cache@v4
        with:
          path: .cache
          key: models-${{ runner.os }}-${{ hashFiles('setup.cfg', 'model_worker/weights/*.py') }}
      # It installs PostgreSQL where the runner has none.
      - run: .ci/run
