# Builds what a release ships, as artifacts of the run. It publishes nothing.
name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/wheel
      - name: Check the wheel's kernel against the reference, with no compiler
        working-directory: ${{ runner.temp }}
        env:
          CXX: no-compiler
        run: |
          pip install -q "$GITHUB_WORKSPACE"/dist/*manylinux*.whl
          semkernel doctor --require cpu
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist/

  site:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: EXTRAS=docs scripts/run mkdocs build
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site/
