"""The entry point that every vLLM process calls. It lies outside the package, so that it loads nothing unless asked."""

import os


def register() -> None:
    value = os.environ.get("FLASH_ATTN_COMPAT_VLLM", "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        from flash_attn_compat._integrations.vllm.selection import offer_backend

        offer_backend()
    elif value not in ("", "0", "false", "no", "off"):
        raise ValueError(f"FLASH_ATTN_COMPAT_VLLM is {value!r}; it must be 1 or 0")
