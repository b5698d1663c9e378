"""The part of flash_attn.ops that we implement."""
