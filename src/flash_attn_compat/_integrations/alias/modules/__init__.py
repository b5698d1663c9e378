"""The modules and names of flash-attn that only the alias serves. `names.py` says under which names."""
