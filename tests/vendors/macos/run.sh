#!/usr/bin/env bash
# Compiles and links the extension for Arm Macs, and inspects the result. Nothing here can run it.
# Needs Debian or Ubuntu, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../../.."

scripts/debian-packages cmake llvm ninja-build
scripts/side-env macos --no-compile nanobind ziglang==0.16.0
env=$PWD/.venvs/macos
version=$("$env/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
[ -d "$env/mac" ] || micromamba create -qy -p "$env/mac" -c conda-forge --platform osx-arm64 --no-deps "python=$version"

cmake -S . -B build/macos -G Ninja --log-level=WARNING --toolchain cmake/zig.cmake -DZIG_TARGET=aarch64-macos \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_PROJECT_INCLUDE="$PWD/tests/vendors/macos/link.cmake" \
  -DCMAKE_PREFIX_PATH="$env/lib/python$version/site-packages" \
  -DPython_EXECUTABLE="$env/bin/python" -DPython_INCLUDE_DIR="$env/mac/include/python$version" \
  -DSKBUILD_SOABI="cpython-${version/./}-darwin"
# Zig prints thousands of warnings as it compiles its own C++ library.
cmake --build build/macos >build/macos/log 2>&1 || { cat build/macos/log; exit 1; }
"$env/bin/python" -m pytest -q tests/vendors/macos "$@"
