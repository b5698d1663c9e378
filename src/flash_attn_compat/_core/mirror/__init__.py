"""What the public modules use to mirror flash-attn: its other releases' arguments, and the names that we leave out."""
