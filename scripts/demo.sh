#!/usr/bin/env bash
# Makes a virtual environment, downloads two small models, and shows stock transformers beside hf_fastgen.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/pip install --quiet --constraint constraints.txt torch
.venv/bin/pip install --quiet --constraint constraints.txt .
.venv/bin/python scripts/demo.py
