#!/usr/bin/env bash
# Builds the C extension in place, then runs ruff, mypy, and pytest on each supported transformers version.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv-tox
.venv-tox/bin/pip install --quiet tox
.venv-tox/bin/tox run-parallel --parallel all --parallel-no-spinner -- "$@"
