"""The attention shapes of published models.

Heads are independent, so the large models keep only as many as make a call take some tens of milliseconds.
"""

from functools import partial

from .shapes import Shape

_two_way = partial(Shape, causal=False)

# Keys, query heads, key heads, head size.
SHAPES = {
    # Language models: a prompt, or a chunk of one
    "gpt2-prefill": Shape(1024, 12, 12, 64),
    "smollm2-prefill": Shape(1500, 9, 3, 64),
    "llama3-prefill": Shape(2048, 4, 1, 128),
    "llama3-short-prompt": Shape(37, 32, 8, 128),
    "llama3-chunk": Shape(4096, 4, 1, 128, queries=256),
    "qwen2.5-prefill": Shape(1000, 7, 1, 128),
    "phi2-prefill": Shape(700, 16, 16, 80),
    "phi3-prefill": Shape(1024, 8, 8, 96),
    "gemma3-prefill": Shape(1024, 4, 1, 256),
    "falcon-prefill": Shape(300, 71, 1, 64),
    # Language models: decoding
    "gpt2-decode": Shape(512, 12, 12, 64, queries=1),
    "smollm2-decode": Shape(2000, 9, 3, 64, queries=1),
    "llama2-decode": Shape(1024, 32, 32, 128, queries=1),
    "llama3-decode": Shape(4096, 32, 8, 128, queries=1),
    "llama3-batch-decode": Shape(200, 32, 8, 64, batch=32, queries=1),
    "llama3-speculative": Shape(2048, 32, 8, 128, queries=5),
    "qwen2.5-decode": Shape(16384, 14, 2, 64, queries=1),
    "gemma3-decode": Shape(8192, 4, 1, 256, queries=1),
    # Text, speech and protein encoders
    "bert": _two_way(512, 12, 12, 64, batch=2),
    "bert-query": _two_way(12, 12, 12, 64),
    "minilm": _two_way(32, 12, 12, 32, batch=64),
    "clip-text": Shape(77, 12, 12, 64, batch=8),
    "whisper-encoder": _two_way(1500, 6, 6, 64),
    "esm2": _two_way(400, 20, 20, 24, batch=2),
    # Vision
    "vit-b": _two_way(197, 12, 12, 64, batch=8),
    "vit-h": _two_way(257, 16, 16, 80, batch=2),
    "eva-g": _two_way(257, 16, 16, 88, batch=2),
    "siglip": _two_way(729, 16, 16, 72),
    "dinov2": _two_way(1370, 6, 6, 64),
    "swin-windows": _two_way(49, 3, 3, 32, batch=256),
    "qwen2.5-vl-windows": _two_way(64, 16, 16, 80, batch=16),
    "segformer": _two_way(256, 1, 1, 32, queries=16384),
    # Diffusion and video
    "dit-xl": _two_way(256, 16, 16, 72, batch=4),
    "sd1.5": _two_way(4096, 2, 2, 40),
    "sd1.5-deep": _two_way(256, 8, 8, 160, batch=2),
    "flux": _two_way(4608, 1, 1, 128),
    "vae": _two_way(1024, 1, 1, 512),
    "cogvideox": _two_way(5626, 1, 1, 64),
    "opensora-temporal": _two_way(16, 16, 16, 72, batch=512),
    "animatediff-temporal": _two_way(16, 8, 8, 40, batch=1024),
    # Cross-attention
    "sdxl-cross": _two_way(77, 10, 10, 64, queries=4096),
    "ip-adapter-cross": _two_way(4, 8, 8, 40, batch=2, queries=4096),
    "wan-cross": _two_way(512, 2, 2, 128, queries=4680),
    "whisper-cross": _two_way(1500, 20, 20, 64, queries=1),
    "detr-cross": _two_way(850, 8, 8, 32, batch=2, queries=100),
}

# One step of a small server, from a paged cache.
SERVING_SHAPES = {
    "smollm2-1": Shape(128, 9, 3, 64, queries=1),
    "smollm2-1-long": Shape(2048, 9, 3, 64, queries=1),
    "smollm2-8": Shape(900, 9, 3, 64, batch=8, queries=1),
    "smollm2-32": Shape(100, 9, 3, 64, batch=32, queries=1),
    "smollm2-prefix": Shape(1200, 9, 3, 64, batch=8, queries=1, shared=1024),
    "smollm2-chunk": Shape(1000, 9, 3, 64, queries=48),
    "gpt2-8": Shape(500, 12, 12, 64, batch=8, queries=1),
    "gpt2-speculative": Shape(700, 12, 12, 64, batch=2, queries=4),
    "qwen2.5-4": Shape(1500, 14, 2, 64, batch=4, queries=1),
    "qwen2.5-speculative": Shape(1000, 14, 2, 64, batch=4, queries=5),
    "qwen3-1": Shape(300, 16, 8, 128, queries=1),
    "qwen3-16": Shape(600, 16, 8, 128, batch=16, queries=1),
    "llama3.2-2": Shape(3000, 24, 8, 128, batch=2, queries=1),
    "llama3-prefix": Shape(2400, 32, 8, 128, batch=16, queries=1, shared=2048),
    "llama3-speculative": Shape(2000, 32, 8, 128, queries=8),
    "phi3-4": Shape(400, 32, 32, 96, batch=4, queries=1),
    "gemma3-4": Shape(1000, 4, 1, 256, batch=4, queries=1),
    "gemma2-1": Shape(2000, 8, 4, 256, queries=1),
}
