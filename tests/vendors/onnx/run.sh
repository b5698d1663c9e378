#!/usr/bin/env bash
# Exports to ONNX, and runs the graphs in ONNX Runtime.
set -euo pipefail
cd "$(dirname "$0")/../../.."
scripts/side-env onnx --no-compile onnx==1.24.0 onnxruntime==1.32.0 onnxscript==0.7.2
.venvs/onnx/bin/python -m pytest -q tests/vendors/onnx "$@"
