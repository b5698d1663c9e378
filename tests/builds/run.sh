#!/usr/bin/env bash
# The kernels under sanitizers and emulators, and each way to install. Needs Debian or Ubuntu on x86-64 with AVX2.
# Arguments go to pytest: for a longer run, `-k drivers --seeds 1000`.
set -euo pipefail
cd "$(dirname "$0")/../.."

scripts/debian-packages clang cmake g++ g++-aarch64-linux-gnu git libsimde-dev ninja-build qemu-user
scripts/side-env builds build

# One file for each of two workers, so that one compiles while the other tests.
OMP_NUM_THREADS=1 .venvs/builds/bin/python -m pytest -q -n 2 --dist loadfile tests/builds "$@"
