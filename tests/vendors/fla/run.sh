#!/usr/bin/env bash
# The delta rule's fla backend against the real package, whose kernels run on the CPU in Triton's interpreter.
set -euo pipefail
cd "$(dirname "$0")/../../.."
scripts/side-env fla --no-deps --no-compile fla-core==0.6.2 triton==3.9.0
OMP_NUM_THREADS=1 TRITON_INTERPRET=1 .venvs/fla/bin/python -m pytest -q tests/vendors/fla "$@"
