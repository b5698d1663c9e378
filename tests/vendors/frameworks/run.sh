#!/usr/bin/env bash
# Five releases of transformers, diffusers and xformers under the alias; every type of model; and trained ones.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/frameworks
# The pytest plugin of .venv's huggingface_hub is missing from the older one that transformers 4 needs.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HF_HUB_OFFLINE=1
run() { "$1/bin/python" -m flash_attn_compat run --fa3 -m pytest -q "${@:2}"; }

for pins in 4.37.2:0.15.2 4.44.2:0.19.1 4.51.3:0.21.4 4.57.6:0.22.1; do
  version=${pins%:*}
  scripts/side-env "transformers-$version" --no-deps --no-compile -r $here/hub-0.txt \
    "transformers==$version" "tokenizers==${pins#*:}"
done
scripts/side-env newest --no-deps --no-compile -r $here/newest.txt

for version in 4.37.2 4.44.2 4.51.3; do
  run .venvs/transformers-$version $here/test_every_transformers.py
done
run .venvs/transformers-4.57.6 $here/test_{every_transformers,transformers}.py tests/integrations/transformers
run .venvs/newest $here/test_{every_transformers,transformers,diffusers,hub_kernels}.py tests/integrations/transformers

scripts/side-env poetry --no-compile poetry==2.5.4
.venvs/newest/bin/python -m pytest -q $here/test_{launchers,placeholder}.py

for env in .venvs/transformers-4.57.6 .venv; do
  OMP_NUM_THREADS=1 $env/bin/python -m tests.vendors.frameworks.every_model
done
scripts/side-env libraries --no-deps --no-compile -r $here/libraries.txt
HF_HUB_OFFLINE=0 .venvs/libraries/bin/python -m pytest -q $here/test_real_weights.py
