name: prerelease

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  make:
    name: make test-prerelease
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make test-prerelease PYTHON=python
        env:
          PIP_NO_CACHE_DIR: "1"
