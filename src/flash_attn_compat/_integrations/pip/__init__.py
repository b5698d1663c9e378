"""Python's installers and its start-up: the placeholder named flash-attn, and how a new Python finds us."""
