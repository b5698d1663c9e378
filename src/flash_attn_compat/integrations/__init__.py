"""Opt-in ways into other people's code: the import alias, and transformers."""
