#!/usr/bin/env bash
# Projects under --sdpa and --with. They have an environment of their own, because others act on finding xformers.
set -euo pipefail
cd "$(dirname "$0")/../../../.."
here=tests/vendors/projects/pytorch_attention
python=.venvs/pytorch-attention/bin/python
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HF_HUB_OFFLINE=1

scripts/side-env pytorch-attention --no-deps --no-compile -r $here/requirements.txt
$python -m flash_attn_compat run --sdpa --with xformers -m pytest -q $here "$@"

real=.venvs/pytorch-attention/real-xformers
[ -d $real ] || $python -m pip install -q --no-deps --no-compile --target $real xformers==0.0.35
PYTHONPATH=$real $python -m flash_attn_compat run --with xformers -m pytest -q $here/test_xformers.py "$@"
