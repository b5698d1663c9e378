#!/usr/bin/env bash
# Builds one wheel, and runs the main suite on it under the oldest and the newest PyTorch. Arguments go to pytest.
# PYTHON builds it and runs the oldest. From 3.12 on, NEWER_PYTHON may run the newest, which tests the stable ABI too.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=${PYTHON:-python3}

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
"$python" -m pip wheel -q --no-deps --wheel-dir "$folder" .
wheel=$(echo "$folder"/*.whl)

check() {
  local env
  env=.venvs/torch-$2-$("$1" -c 'import sys; print(sys.implementation.cache_tag)')
  [ -d "$env" ] || "$1" -m venv "$env"
  "$env/bin/pip" install -q --force-reinstall --no-deps "$wheel"
  "$env/bin/pip" install -q "torch==$2" "${wheel}[dev]"
  echo "${wheel##*/} with torch $2 on $("$1" --version)"
  "$env/bin/python" -m pytest -q "${@:3}"
}

check "$python" 2.6.0 "$@"
check "${NEWER_PYTHON:-$python}" 2.14.1 "$@"
