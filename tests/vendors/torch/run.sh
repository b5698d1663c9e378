#!/usr/bin/env bash
# The main suite under the oldest and the newest PyTorch, as PyPI builds them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../../.."

check() {
  scripts/side-env "$1" --no-compile -r "tests/vendors/torch/$2"
  # The extension does not link against PyTorch, so one instruction set is enough.
  OMP_NUM_THREADS=1 ".venvs/$1/bin/python" -m pytest -q -k "not (baseline or avx512 or avx_vnni or amx)" "${@:3}"
}

check torch-oldest requirements-oldest.txt "$@"
check torch-newest requirements.txt "$@"
