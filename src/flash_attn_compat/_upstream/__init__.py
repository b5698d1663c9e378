"""What libraries reach for behind flash-attn's public functions: private names, and those of earlier releases."""
