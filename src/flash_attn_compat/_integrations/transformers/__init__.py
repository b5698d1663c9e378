"""transformers: one attention, under our own `attn_implementation` and, with the alias, under flash attention's."""

from .names import OUR_NAME
from .versions import OLDEST_FOR_OUR_NAME, check_version


def register_transformers() -> None:
    """Add `attn_implementation="flash_attn_compat"` to transformers."""
    check_version(OLDEST_FOR_OUR_NAME, ' Call flash_attn_compat.install() and use "flash_attention_2" instead.')
    from .registration import serve

    serve(OUR_NAME)
