#!/usr/bin/env bash
# The flash_attn backend against the real packages, each in an environment of its own. No GPU or nvcc is needed.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/flash
export OMP_NUM_THREADS=1

fa2() {
  local source
  source=$(scripts/flash-attn-source "$1")
  if ! compgen -G ".venvs/flash-$1/lib/*/site-packages/flash_attn-*.dist-info" >/dev/null; then
    scripts/side-env "flash-$1" setuptools wheel
    # Python only. Without FORCE_BUILD, its setup.py would download a wheel.
    FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
      scripts/side-env "flash-$1" --no-build-isolation --no-deps "$source"
  fi
  ".venvs/flash-$1/bin/python" -m pytest -q "$here/test_fa2.py"
}

# FA3 has no release of its own. Its wrapper is in flash-attn's hopper folder.
fa3() {
  FA3_SOURCE=$(scripts/flash-attn-source "$1")/hopper .venv/bin/python -m pytest -q "$here/test_fa3.py"
}

fa4() {
  scripts/side-env flash-4 flash-attn-4==4.0.0b43 nvidia-cutlass-dsl==4.9.0 quack-kernels==0.6.5 triton
  .venvs/flash-4/bin/python -m pytest -q "$here/test_fa4.py" "$here/test_fa4_kernels.py"
}

# FA4 spends its time compiling, so it runs beside the others.
log=$(mktemp)
fa4 >"$log" 2>&1 &
compiling=$!
trap 'wait; cat "$log"; rm "$log"' EXIT
fa2 2.6.3
fa2 2.8.3
fa3 2.7.4.post1
fa3 2.8.3
wait $compiling
