#!/usr/bin/env bash
# Cross-compiles the Windows wheel, installs it beside Windows Python and torch, and tests it under Wine.
# Arguments go to the pytest that runs under Wine.
set -euo pipefail
cd "$(dirname "$0")/../../.."
source tests/vendors/windows/setup.sh

rm -rf build/windows/dist
_PYTHON_HOST_PLATFORM=win-amd64 "$linux/bin/python" -m pip wheel -q --no-deps --no-build-isolation . \
  --wheel-dir build/windows/dist -Cbuild-dir=build/windows -Ccmake.toolchain-file=cmake/zig.cmake \
  -Ccmake.define.SKBUILD_SOSABI= -Ccmake.define.Python_INCLUDE_DIR="$windows/include" \
  -Ccmake.define.Python_LIBRARY="$windows/libs/python312.lib" \
  -Ccmake.define.Python_SABI_LIBRARY="$windows/libs/python3.lib"
windows_install --no-deps build/windows/dist/*-win_amd64.whl
.venv/bin/python -m pytest -q tests/vendors/windows/test_binary.py

HOST_INSTRUCTION_SETS=$(.venv/bin/python -c 'from flash_attn_compat._backends import cpu; print(*cpu.instruction_sets())')
export HOST_INSTRUCTION_SETS
export OMP_NUM_THREADS=1  # Wine is slow to wake a thread. The tests of threads ask for more
# Each process takes over 20 seconds to import torch under Wine, so few of these tests start one.
# Under Wine 8, an error raised in PyTorch's autograd engine corrupts the heap, so the test that causes one is left out.
windows_python -m pytest -q -p no:cacheprovider \
  tests/vendors/windows/test_windows.py tests/integrations/test_paths_and_consoles.py \
  tests/integrations/test_provide.py::test_a_new_python_has_the_alias_and_knows_that_it_is_not_real \
  tests/backends/test_conformance.py::test_cpu tests/backends/test_delta_rule_conformance.py \
  tests/backends/cpu/test_{append,threads}.py -k "not vanilla and not autograd_learns" "$@"
