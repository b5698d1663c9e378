#!/usr/bin/env bash
# Tests every backend on this machine's GPU in at most 15 minutes, and writes gpu-report.md. It uses your own Python
# (or PYTHON), so that it finds your torch, Triton and flash-attn, and installs nothing there. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=${PYTHON:-python3}
export PYTHONPATH=src:.venvs/gpu${PYTHONPATH:+:$PYTHONPATH}
for package in einops numpy packaging psutil pytest safetensors tqdm; do
  "$python" -c "import $package" 2>/dev/null || "$python" -m pip install -q --target .venvs/gpu "$package"
done
exec "$python" -m tests.vendors.gpu.session "$@"
