"""Small calls of attention, for the first-use check."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.fields import Spec, flat
from .parts import NewTokens
from .quantization import QUANTIZED, encode
from .request import AnyCall, Facts, Request

_LONG, _SHORT = 550, 70  # keys. One of Ascend's kernels has been seen to lose those after the 512th
_QUERIES = 1, 8, 16, 40  # vendors change kernels after each of the first three
_BROADCAST = "k_scale", "v_scale", "attn_mask", "attn_bias"
_LEFT_OUT = "seed", *NewTokens._fields
_KEPT = "block_q", "block_k", "from_cache", "needs_lse", "needs_grad", "needs_bias_grad", "deterministic"


def query_count(call: AnyCall) -> int:
    """The queries that stand for this call's, or 0 for as many as there are keys."""
    if call.seqlen_q > 1 and call.q.shape[:-2] == call.k.shape[:-2] and not call.page_size:
        return 0
    return next((count for count in _QUERIES if call.seqlen_q <= count), _QUERIES[-1])


class Miniature(NamedTuple):
    """It leaves dropout out, because a vendor would draw from the caller's generator."""

    dtypes: tuple[tuple[str, torch.dtype], ...]  # of the tensors that are given
    varying: tuple[tuple[str, tuple[bool, ...]], ...]  # for those that broadcast, the axes along which they do not
    options: tuple[tuple[str, Any], ...]
    heads: tuple[int, int]  # of q and k
    head_dims: tuple[int, int]  # of k and v
    page_size: int
    queries: int

    @classmethod
    def of(cls, facts: Facts) -> "Miniature":
        fields, mask = flat(facts), facts.mask
        given = {name: x for name, x in fields.items() if isinstance(x, Spec) and name not in _LEFT_OUT}
        options = {name: fields[name] for name in _KEPT} | {
            "softmax_scale": facts.head_dim**-0.5,
            "softcap": 2.0 * (facts.scores.softcap > 0),
            "window_left": _LONG - 30 if mask.window_left >= 0 else -1,
            "window_right": min(mask.window_right, 1),
            "attention_chunk": 300 * (mask.attention_chunk > 0),
        }
        queries, heads_k, group = query_count(facts), min(facts.heads_k, 2), facts.heads // facts.heads_k
        group = group if queries == 1 else min(group, 2)
        return cls(
            tuple((name, x.dtype) for name, x in given.items()),
            tuple((name, tuple(size > 1 for size in given[name].shape)) for name in _BROADCAST if name in given),
            tuple(options.items()), (heads_k * group, heads_k), (facts.head_dim, facts.head_dim_v),
            min(facts.page_size, 2048), queries,
        )  # fmt: skip

    def calls(self) -> Iterator[Request]:
        """A backend that reads the lengths may take another operator when they are equal, or all queries single."""
        given = dict(self.dtypes)
        long = self.queries or _LONG, _LONG
        short = _SHORT if not self.queries else 1 if "cu_seqlens_q" in given else self.queries, _SHORT
        ragged = given.keys() & {"cu_seqlens_q", "cu_seqlens_k", "seqused_k"}
        yield self._call(*zip(*([long, short] if ragged else [long]), strict=True))
        yield self._call(*zip(short, short, strict=True))

    def answers(self, kernel: Any, request: Request) -> dict[str, Tensor]:
        if request.heads_k == 1 and request.head_dim_v < request.head_dim and request.k.dtype == request.q.dtype:
            request = request._replace(v=request.k[..., : request.head_dim_v])  # as latent attention stores it
        out, lse, _ = kernel.forward(request)
        found = {"the output": out} | ({"the LSE": lse} if request.options.needs_lse else {})
        if request.options.needs_grad:
            dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu")
            lse = out.new_empty(request.lse_shape, dtype=request.compute_dtype) if lse is None else lse
            found |= zip(("dq", "dk", "dv"), kernel.backward(request, out, lse, dout.to(out)), strict=False)
        return found

    def _call(self, lengths_q: tuple[int, ...], lengths_k: tuple[int, ...]) -> Request:
        generator = torch.Generator().manual_seed(0)
        dtypes, varying, options = dict(self.dtypes), dict(self.varying), dict(self.options)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

        def broadcast(name: str, *shape: int) -> Tensor:
            axes = (False,) * (len(shape) - len(varying[name])) + varying[name]
            return uniform(*(size if varies else 1 for size, varies in zip(shape, axes, strict=True)))

        (heads, heads_k), (head_dim, head_dim_v) = self.heads, self.head_dims
        batch, seqlen_q, seqlen_k, pad = len(lengths_q), lengths_q[0], lengths_k[0], 5 * ("cache_leftpad" in dtypes)
        slots = [length + pad for length in lengths_k]
        q_axes = (sum(lengths_q),) if "cu_seqlens_q" in dtypes else (batch, seqlen_q)
        k_axes = (sum(slots),) if "cu_seqlens_k" in dtypes else (batch, slots[0])
        if self.page_size:
            k_axes = batch * -(-slots[0] // self.page_size), self.page_size
        block_q, block_k = options["block_q"] or 1, options["block_k"] or 1
        makers: dict[str, Any] = {
            "q": lambda: normal(*q_axes, heads, head_dim),
            "k": lambda: normal(*k_axes, heads_k, head_dim),
            "v": lambda: normal(*k_axes, heads_k, head_dim_v),
            "qv": lambda: normal(*q_axes, heads, head_dim_v) * (head_dim / head_dim_v) ** 0.5,
            "cu_seqlens_q": lambda: [0, *accumulate(lengths_q)],
            "cu_seqlens_k": lambda: [0, *accumulate(slots)],
            "seqused_q": lambda: [max(1, length - 1) for length in lengths_q],
            "seqused_k": lambda: slots,
            "cache_leftpad": lambda: [pad] * batch,
            "cache_batch_idx": lambda: range(batch)[::-1],
            "block_table": lambda: uniform(k_axes[0]).argsort().view(batch, -1),
            "k_scale": lambda: _scale(broadcast("k_scale", *k_axes, heads_k, head_dim), dtypes["k"]),
            "v_scale": lambda: _scale(broadcast("v_scale", *k_axes, heads_k, head_dim_v), dtypes["v"]),
            "qk_descale": lambda: uniform(batch, heads_k) + 0.5,
            "v_descale": lambda: uniform(batch, heads_k) + 0.5,
            "alibi_slopes": lambda: uniform(heads) / 100,
            "s_aux": lambda: normal(heads) + 4,
            "attn_bias": lambda: broadcast("attn_bias", batch, heads, seqlen_q, seqlen_k) * 2,
            "attn_mask": lambda: broadcast("attn_mask", batch, heads, seqlen_q, seqlen_k) < 0.8,
            "tree_mask": lambda: uniform(1, seqlen_q, seqlen_q) < 0.8,
            "key_ranges": lambda: torch.stack([uniform(*q_axes) * 20, _SHORT - uniform(*q_axes) * 20], -1),
            "block_indices": lambda: uniform(*q_axes, 1, 8) * seqlen_k / block_k,
            "block_mask": lambda: uniform(batch, heads, -(-seqlen_q // block_q), -(-seqlen_k // block_k)) < 0.8,
        }
        fields = {name: torch.as_tensor(makers[name](), device="cpu") for name in dtypes}
        for name in "kv":
            if dtypes[name] in QUANTIZED:
                fields[name] = encode(fields[name], fields[f"{name}_scale"], dtypes[name])
        fields = {name: x.to(dtypes[name]) for name, x in fields.items()}
        return Request.of(**fields, **options, max_seqlen_q=seqlen_q, max_seqlen_k=seqlen_k)


def _scale(uniform: Tensor, stored: torch.dtype) -> Tensor:
    return (2 + uniform) / QUANTIZED[stored].highest
