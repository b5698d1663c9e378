"""Records what users can store: `python -m tests.released.record FOLDER`, with that release installed."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import flash_attn_compat as fa
from flash_attn_compat.linear import chunk_gated_delta_rule


class Program(torch.nn.Module):
    """Reaches every operator that an exported program can hold."""

    def forward(self, q, k, v, k_cache, v_cache, lengths, g):
        offsets = torch.tensor([0, 3, 10], dtype=torch.int32)
        packed = [x.flatten(0, 1) for x in (q, k, v)]
        return (
            fa.flash_attn_func(q, k, v, causal=True, window_size=(2, 0), softcap=3.0),
            fa.flash_attn_varlen_func(*packed, offsets, offsets, 7, 7, return_attn_probs=True)[1],
            fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True),
            chunk_gated_delta_rule(k, k, v, -g, g, use_qk_l2norm_in_kernel=True)[0],
        )


def record_program(folder):
    shapes = [(2, 5, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8), (2, 9, 2, 8), (2, 9, 2, 8)]
    inputs = [*map(torch.randn, shapes), torch.tensor([1, 4], dtype=torch.int32), torch.rand(2, 5, 2)]
    tensors = {f"input {i}": x.clone() for i, x in enumerate(inputs)}
    program = torch.export.export(Program(), tuple(inputs))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "program.pt2")
    tensors |= {f"output {i}": x for i, x in enumerate(Program()(*inputs))}
    save_file(tensors, folder / "program.safetensors", {"torch": torch.__version__})


def record_caches(folder):
    tensors = {"q": torch.randn(1, 1, 4, 16), "kv": torch.randn(1, 6, 2, 16)}
    for dtype in "int8", "int4", "fp8":
        for scale in "token", "channel", "tensor":
            stored, scales = fa.quantize_kv(tensors["kv"], dtype, scale)
            out = fa.flash_attn_with_kvcache(tensors["q"], stored, stored, k_scale=scales, v_scale=scales)
            parts = {"stored": stored, "scale": scales, "values": fa.dequantize_kv(stored, scales), "out": out}
            tensors |= {f"{dtype} {scale} {part}": x.contiguous() for part, x in parts.items()}
    save_file(tensors, folder / "caches.safetensors")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    torch.manual_seed(0)
    record_program(target)
    record_caches(target)
