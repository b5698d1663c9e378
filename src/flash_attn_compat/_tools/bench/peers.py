"""Other people's attention. Each gets its inputs in its own layout, outside the timed call."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .shapes import Shape
from .timing import Call


class Peer(NamedTuple):
    call: Call
    to_ours: Callable[[Any], Any] | None = lambda result: result  # None if it computes something else


def sdpa_kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def zentorch_kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return torch.ops.zentorch.zentorch_sdpa(q, k, v, 0.0, causal)[0]


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Peer:
    q, k, v = _heads_first(q, k, v)
    return Peer(_sdpa_call(q, k, v, causal), _tokens_first)


def _sdpa_call(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    queries, keys = q.shape[2], k.shape[2]
    masking: dict[str, Any] = {"is_causal": causal and queries == keys}
    if causal and 1 < queries < keys:  # SDPA's own causal mask starts from the first key
        masking["attn_mask"] = q.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)
    return partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True, **masking)


def zentorch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Peer:
    import_module("zentorch")
    q, k, v = _heads_first(q, k, v)
    return Peer(partial(zentorch_kernel, q, k, v, causal), _tokens_first)


def vllm(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], causal: bool, left: int = -1, shared: int = 0) -> Peer:
    """vLLM's vector kernel, on sequences that lie end to end in q, k and v. Its cache and plan are made beforehand.

    The first `shared` tokens are the same in every sequence, and share their pages.
    """
    _load_library("vllm", f"_C_{torch.backends.cpu.get_cpu_capability()}.abi3.so")
    ops, page_size, shape = torch.ops._C, 128, q.shape
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    heads, heads_k, head_dim = q.shape[1], *k.shape[1:]
    layout, window = "vec" if head_dim % 32 == 0 else "vec16", left + 1 if left >= 0 else -1
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.arange(sum(counts), dtype=torch.int32).split(counts)
    slots = torch.cat([torch.arange(n) + row[0] * page_size for row, n in zip(pages, lengths, strict=True)])
    k_cache, v_cache = k.new_zeros(2, sum(counts), heads_k, page_size, head_dim)
    ops.cpu_attn_reshape_and_cache(k, v, k_cache, v_cache, slots, layout)
    queries = lengths if len(q) == len(k) else [len(q) // len(lengths)] * len(lengths)
    offsets, used = (torch.tensor(x, dtype=torch.int32) for x in ([0, *accumulate(queries)], lengths))
    plan = ops.get_scheduler_metadata(
        len(lengths), heads, heads_k, head_dim, used, q.dtype, offsets, causal, window, layout, True, None
    )
    table = pad_sequence(list(pages), batch_first=True)
    table[1:, : shared // page_size] = table[0, : shared // page_size]

    def call() -> Tensor:
        out = torch.empty_like(q)
        ops.cpu_attention_with_kv_cache(
            q, k_cache, v_cache, out, offsets, used, head_dim**-0.5, causal, None, window, table, 0.0, plan, None, None
        )
        return out

    return Peer(call, lambda out: out.view(shape))


def pace(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Peer:
    """AMD's causal bf16 kernel, on sequences that lie end to end in k and v. Its cache is made beforehand."""
    _load_library("pace", "lib/libpace_cpp.so")
    page_size, ids, no_sinks = 64, list(range(len(lengths))), torch.tensor([])
    k, v = (x.flatten(0, -3) for x in (k, v))
    pool = torch.classes.pace.SlabPool(sum(length // page_size + 1 for length in lengths), *k.shape[1:], page_size)
    for i, keys, values in zip(ids, k.split(lengths), v.split(lengths), strict=True):
        pool.create_sequence(i, len(keys))
        pool.cache_update([i], keys[None], values[None], [])
    queries = lengths if q.dim() == 3 else []
    return Peer(partial(pool.attention, ids, q, queries, [], q.shape[-1] ** -0.5, 0, no_sinks, 0))


def _load_library(package: str, path: str) -> None:
    """Without importing the package, so that its dependencies need not be installed."""
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    torch.ops.load_library(Path(spec.origin).parent / path)


def sdpa_training(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, causal: bool) -> Peer:
    *inputs, dout = _heads_first(q, k, v, dout)
    call = with_gradients(partial(sdpa_kernel, causal=causal), inputs, dout)
    return Peer(call, lambda results: [_tokens_first(x) for x in results])


def loop(package: str, q: Tensor, k: Tensor, v: Tensor, offsets: list[int], causal: bool) -> Peer:
    """One call for each packed sequence."""
    import_module(package)
    kernel = zentorch_kernel if package == "zentorch" else sdpa_kernel
    sequences: Any = [_heads_first(*(x[None, start:stop] for x in (q, k, v))) for start, stop in pairwise(offsets)]
    return Peer(
        lambda: [kernel(q, k, v, causal) for q, k, v in sequences], lambda outs: _tokens_first(torch.cat(outs, 2))[0]
    )


def gather_sdpa(q: Tensor, k: Tensor, v: Tensor, block_table: Tensor, lengths: list[int]) -> Peer:
    def call() -> Tensor:
        outs = []
        for row, length in enumerate(lengths):
            pages = block_table[row, : -(-length // k.shape[1])]
            keys, values = (_tokens_first(x[pages].flatten(0, 1)[None, :length]) for x in (k, v))
            outs.append(_sdpa_call(_tokens_first(q[row, None]), keys, values, True)())
        return torch.cat(outs)

    return Peer(call, _tokens_first)


def gather_matmul(q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, block_size: int) -> Peer:
    """Causal top-k attention on one sequence, a few queries at a time."""
    step, scale = 64, q.shape[-1] ** -0.5
    padded = (F.pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % block_size)) for x in (k, v))
    k, v = (rearrange(x, "(block slot) kv d -> kv block slot d", slot=block_size).contiguous() for x in padded)
    q = rearrange(q, "1 q (kv g) d -> q kv g d", kv=len(k))
    heads, slots, queries = (torch.arange(n, device=q.device) for n in (len(k), block_size, len(q)))

    def call() -> Tensor:
        outs = []
        for start in range(0, len(q), step):
            blocks = block_indices[0, start : start + step].long()
            keys, values = (x[heads[:, None], blocks].flatten(2, 3) for x in (k, v))
            positions = (blocks[..., None] * block_size + slots).flatten(2)[:, :, None]
            hidden = (positions < 0) | (positions > queries[start : start + step, None, None, None])
            scores = (q[start : start + step] @ keys.mT * scale).masked_fill_(hidden, -torch.inf)
            outs.append(scores.softmax(-1) @ values)
        return torch.cat(outs)

    return Peer(call, lambda out: rearrange(out, "q kv g d -> 1 q (kv g) d"))


def flex_window(shape: Shape, q: Tensor, k: Tensor, v: Tensor, left: int) -> Peer:
    return Peer(partial(flex_kernel(shape, window_mask(shape, left)), *_heads_first(q, k, v)), _tokens_first)


def window_mask(shape: Shape, left: int) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - left)

    return create_block_mask(visible, None, None, shape.tokens, shape.tokens, shape.device)


def flex_tiles(shape: Shape, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, tile: int) -> Peer:
    from torch.nn.attention.flex_attention import BlockMask

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask[batch, head, query // tile, key // tile]

    counts, columns = mask.sum(-1).int(), mask.int().argsort(dim=-1, descending=True, stable=True).int()
    partial_tiles = torch.zeros_like(counts), torch.zeros_like(columns)
    tiles = BlockMask.from_kv_blocks(*partial_tiles, counts, columns, tile, visible, (shape.tokens, shape.tokens))
    return Peer(partial(flex_kernel(shape, tiles), *_heads_first(q, k, v)), _tokens_first)


def flex_kernel(shape: Shape, mask: Any) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # past its limit on recompilations, it would run uncompiled
    kernel: Any = flex_attention if shape.quick else torch.compile(flex_attention, dynamic=False)
    return partial(kernel, block_mask=mask, enable_gqa=True)


def fla_nsa(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, block_indices: Tensor, block_size: int) -> Peer:
    options = {"block_indices": block_indices, "block_counts": block_indices.shape[-1], "block_size": block_size}
    return Peer(with_gradients(partial(import_module("fla.ops.nsa").parallel_nsa, **options), [q, k, v], dout))


def transformers_delta_rule(form: str) -> Callable[..., Any]:
    """Its PyTorch code for the "chunk" or "recurrent" form, even after register_transformers()."""
    module = import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    return inspect.unwrap(getattr(module, f"torch_{form}_gated_delta_rule"))


def with_gradients(attention: Callable[..., Tensor], inputs: list[Tensor], dout: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def call() -> list[Tensor]:
        out = attention(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]

    return call


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in tensors]


def _tokens_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)
