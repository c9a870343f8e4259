name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: demo, python: "3.11" }
          - { target: test, python: "3.11" }
          - { target: test-slow, python: "3.11" }
          - { target: test-oldest, python: "3.10" }
          - { target: test-newest, python: "3.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.target == 'test-oldest'
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make ${{ matrix.target }} PYTHON=python
        env:
          PIP_NO_CACHE_DIR: "1"
