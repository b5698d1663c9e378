#!/usr/bin/env bash
# Real projects from PyPI, unedited, with tiny configurations. docs/migrating.md lists them.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/projects
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HF_HUB_OFFLINE=1

scripts/side-env projects --no-deps --no-compile -r $here/requirements.txt
.venvs/projects/bin/python -m flash_attn_compat run --fa3 -m pytest -q $here/test_*.py

# Programs written for CUDA alone. They have an environment of their own, because others act on finding Triton.
scripts/side-env cuda-only --no-deps --no-compile -r $here/cuda_only/requirements.txt
.venvs/cuda-only/bin/python -m flash_attn_compat run --redirect-cuda -m pytest -q $here/cuda_only

$here/pytorch_attention/run.sh
