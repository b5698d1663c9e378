#!/usr/bin/env bash
# Real projects from PyPI, unedited, with tiny configurations. docs/projects.md lists them.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/projects
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HF_HUB_OFFLINE=1

scripts/side-env projects --no-deps --no-compile -r $here/requirements.txt
.venvs/projects/bin/python -m flash_attn_compat run --fa3 -m pytest -q $here/test_*.py
