#!/usr/bin/env bash
# Our signatures against those in flash-attn's source release, which is parsed and never imported.
set -euo pipefail
cd "$(dirname "$0")/../../.."
FLASH_ATTN_SOURCE=$(scripts/flash-attn-source 2.8.3) .venv/bin/python -m pytest -q tests/vendors/signatures
