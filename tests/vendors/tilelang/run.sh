#!/usr/bin/env bash
# Runs the kernels' source on TileLang's C target, and compiles a sample of them for CUDA, which needs nvcc.
# ALL_CUBINS=1 compiles every tile for both architectures.
set -euo pipefail
cd "$(dirname "$0")/../../.."
scripts/side-env tilelang tilelang==0.1.16
.venvs/tilelang/bin/python -m pytest -q tests/vendors/tilelang "$@"
