#!/usr/bin/env bash
# Our signatures and modules against those in the releases of flash-attn and FA4. Nothing of theirs is compiled.
set -euo pipefail
cd "$(dirname "$0")/../../.."
scripts/side-env flash-4-source --no-deps --no-compile flash-attn-4==4.0.0b43
FLASH_ATTN_4_SOURCE=$(echo .venvs/flash-4-source/lib/*/site-packages) \
  FLASH_ATTN_SOURCE=$(scripts/flash-attn-source 2.8.3) .venv/bin/python -m pytest -q tests/vendors/signatures "$@"
