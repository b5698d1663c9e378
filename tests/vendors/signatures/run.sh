#!/usr/bin/env bash
# Our signatures and modules against those in flash-attn's source release. Nothing of it is compiled.
set -euo pipefail
cd "$(dirname "$0")/../../.."
FLASH_ATTN_SOURCE=$(scripts/flash-attn-source 2.8.3) .venv/bin/python -m pytest -q tests/vendors/signatures "$@"
