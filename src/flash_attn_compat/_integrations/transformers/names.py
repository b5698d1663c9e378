"""The values of `attn_implementation` that we serve."""

from typing import Any

OUR_NAME = "flash_attn_compat"
SERVED: set[str] = set()


def is_served(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in SERVED
