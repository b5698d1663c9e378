#!/usr/bin/env bash
# The unedited ring-flash-attn on two gloo processes. Its package imports a name that transformers 5 has dropped.
set -euo pipefail
cd "$(dirname "$0")/../../.."
# The pytest plugin of .venv's huggingface_hub is missing from the older one that transformers 4 needs.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

scripts/side-env ring ring-flash-attn==0.1.8 transformers==4.57.6
.venvs/ring/bin/python -m pytest -q tests/vendors/ring
