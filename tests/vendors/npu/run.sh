#!/usr/bin/env bash
# The npu backends on a simulated device, then through the real torch_npu on stub CANN libraries. Needs gcc and nm.
set -euo pipefail
cd "$(dirname "$0")/../../.."
here=tests/vendors/npu env=.venvs/npu
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 # without CANN, torch_npu would break `import torch`

scripts/side-env npu --no-deps torch-npu==2.13.0 pyyaml
# Only the schemas are read from these.
for release in 2.5.1 2.7.1 2.10.0 2.14.0; do
  compgen -G "$env/wheels/torch_npu-$release-*" >/dev/null ||
    "$env/bin/python" -m pip download -q --no-deps --python-version 3.11 -d "$env/wheels" "torch-npu==$release"
done
"$env/bin/python" -m pytest -q "$here/simulated" "$@"

"$env/bin/python" "$here/real/stubs.py" "$env/cann"
for soc in Ascend910B3 Ascend950PR_9599; do
  env -u ASCEND_HOME_PATH STUB_SOC=$soc TASK_QUEUE_ENABLE=0 LD_LIBRARY_PATH="$PWD/$env/cann" \
    "$env/bin/python" -m pytest -q "$here/real" "$@"
done
