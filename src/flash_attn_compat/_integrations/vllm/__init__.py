"""Our attention inside vLLM's CPU backend. vLLM enters through the module `_flash_attn_compat_vllm`."""
