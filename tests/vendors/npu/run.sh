#!/usr/bin/env bash
# The npu backends on a simulated device, then through the real torch_npu 2.13 and 2.9 on stub CANN libraries.
# Needs gcc, nm and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/npu env=.venvs/npu old=.venvs/npu-2.9
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 # without CANN, torch_npu would break `import torch`
export OMP_NUM_THREADS=1               # the tensors are small

scripts/side-env npu --no-deps --no-compile torch-npu==2.13.0 pyyaml
# The simulation reads only the schemas from these.
for release in 2.6.0 2.7.1 2.9.0 2.10.0 2.14.0; do
  compgen -G "$env/wheels/torch_npu-$release-*" >/dev/null ||
    "$env/bin/python" -m pip download -q --no-deps --python-version 3.11 -d "$env/wheels" "torch-npu==$release"
done
"$env/bin/python" -m pytest -q "$here/simulated" "$@"

# torch_npu needs the torch of its own version, and PyPI has that only as a CUDA build.
if [ ! -e "$old/ready" ]; then
  python=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
  micromamba create -q -y --no-pyc -p "$PWD/$old" -c conda-forge "python=$python" 'pytorch=2.9.1=cpu_generic*' pip
  "$old/bin/python" -m pip install -q --no-deps --no-compile torch-npu==2.9.0
  cp "$env/lib/python$python/site-packages/main.pth" "$old/lib/python$python/site-packages"
  touch "$old/ready"
fi

on_stubs() { # environment, SoC, CANN release, test file, pytest's arguments
  env -u ASCEND_HOME_PATH STUB_SOC="$2" STUB_CANN="$3" TASK_QUEUE_ENABLE=0 LD_LIBRARY_PATH="$PWD/$1/cann" \
    "$1/bin/python" -m pytest -q -W ignore::DeprecationWarning "$here/real/$4" "${@:5}"
}
for each in "$env" "$old"; do "$each/bin/python" "$here/real/stubs.py" "$each/cann"; done
on_stubs "$env" Ascend910B3 9.0.0 test_host_code.py "$@"
on_stubs "$env" Ascend950PR_9599 9.0.0 test_host_code.py "$@"
on_stubs "$old" Ascend910B3 8.5.0 test_host_code.py "$@"
on_stubs "$old" Ascend310P3 8.5.0 test_310p.py "$@"
