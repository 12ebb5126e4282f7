name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [hf_fastgen/runtime/kernels/csrc/**, setup.py, setup.cfg, pyproject.toml, MANIFEST.in, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15] # x86_64, aarch64, arm64
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "cibuildwheel>=3,<4"
      - run: cibuildwheel --output-dir dist
      - name: Check that the optional extension was built
        run: unzip -l dist/*.whl 'hf_fastgen/runtime/kernels/_kernels*.so'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build # builds a wheel from the sdist too
      - name: Check that the sdist has all that the extension needs
        run: unzip -l dist/*.whl 'hf_fastgen/runtime/kernels/_kernels*.so'
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
