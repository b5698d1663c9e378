#!/usr/bin/env bash
# Runs the triton backend's kernels in Triton's interpreter, and compiles them for NVIDIA and AMD GPUs with the newest
# and the oldest Triton. It takes a sample of both; EVERYTHING=1 takes all, in an hour or more. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../../.."
scripts/side-env triton --no-deps --no-compile triton==3.9.0
scripts/side-env triton-oldest --no-deps --no-compile triton==3.6.0
export OMP_NUM_THREADS=1
TRITON_INTERPRET=1 .venvs/triton/bin/python -m pytest -q tests/vendors/triton/interpreted "$@"
.venvs/triton/bin/python -m pytest -q tests/vendors/triton/compiled "$@"
.venvs/triton-oldest/bin/python -m pytest -q tests/vendors/triton/compiled "$@"
# A rehearsal of `make test-gpu`.
TRITON_INTERPRET=1 PYTHON=.venvs/triton/bin/python tests/vendors/gpu/run.sh --report .venvs/triton/gpu-report.md
