name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('tests/prepare.py') }}
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the Arm cross-compiler and emulator, which takes root
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends qemu-user g++-aarch64-linux-gnu
      - name: Install nvcc, for the compile gates
        run: |
          pip install -q --target "$RUNNER_TEMP/cuda" 'cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]==13.0.*'
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >> "$GITHUB_PATH"
      - name: Narrow address randomisation to what ThreadSanitizer can map
        run: sudo sysctl vm.mmap_rnd_bits=28
      - run: .ci/run
