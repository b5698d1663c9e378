#!/usr/bin/env bash
# transformers 5 (from .venv), transformers 4.57 and diffusers, each in a process with the alias installed.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/frameworks
# The pytest plugin of .venv's huggingface_hub is missing from the older one that transformers 4 needs.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

scripts/side-env transformers4 transformers==4.57.6
scripts/side-env diffusers diffusers==0.43.0

.venv/bin/python -m flash_attn_compat run -m pytest -q $here/test_transformers.py
.venvs/transformers4/bin/python -m flash_attn_compat run -m pytest -q $here/test_transformers.py
.venvs/diffusers/bin/python -m flash_attn_compat run -m pytest -q $here/test_diffusers.py

FLASH_ATTN_SOURCE=$(scripts/flash-attn-source 2.8.3)
export FLASH_ATTN_SOURCE
.venv/bin/python -m pytest -q $here/test_upstream.py $here/test_launchers.py
