"""DTensor inputs. Sequences and heads are independent, so each rank attends to its own shard."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..dispatch.fields import mapped, replaced
from .request import Request, Result, batch_size, lse_shape, out_shape

Axes = tuple[int | None, int | None]  # where the batch and the heads lie, counted from the last axis

_TOKENS: Axes = (-4, -2)
_AXES: dict[str, Axes] = {
    **dict.fromkeys(("q", "k", "v", "qv", "k_new", "v_new", "k_scale", "v_scale", "block_indices"), _TOKENS),
    **dict.fromkeys(("seqused_q", "seqused_k", "cache_leftpad", "rotary_seqlens"), (-1, None)),
    **dict.fromkeys(("qk_descale", "v_descale", "alibi_slopes", "s_aux"), (-2, -1)),
    **dict.fromkeys(("block_mask", "attn_mask", "attn_bias"), (-4, -3)),
    **dict.fromkeys(("key_ranges", "tree_mask"), (-3, None)),
}
# These address tokens across sequences, which a rank that holds only some sequences cannot follow.
_ACROSS_SEQUENCES = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", "block_table", "cache_batch_idx")
_WRITTEN = ("k", "v", "k_scale", "v_scale")
_BATCH, _HEADS = 0, 1


class Sharding:
    """How q lies on its mesh. Every other tensor of the call must follow it, or be replicated."""

    def __init__(self, request: Request) -> None:
        for field in ("q", "k", "v"):
            if not isinstance(getattr(request, field), DTensor):
                raise TypeError(
                    f"{request.label(field)} is a plain tensor, and another argument is a DTensor; q, k and v must "
                    "all be DTensors, or else pass the local shard of every argument"
                )
        q: Any = request.q
        self.request, self.mesh = request, q.device_mesh
        self.batch, self.heads, heads_k = batch_size(q, request.layout.cu_seqlens_q), q.shape[-2], request.k.shape[-2]
        self.splits = [_split(placement, q) for placement in q.placements]  # for each axis of the mesh
        self.parts = [1, 1]
        for axis, split in enumerate(self.splits):
            if split is not None:
                self.parts[split] *= self.mesh.size(axis)
        ranks = self.parts[_HEADS]
        if self.heads % ranks or (heads_k % ranks and heads_k != 1):
            raise ValueError(
                f"q is sharded over its heads on {ranks} ranks; that must divide both its {self.heads} heads "
                f"and the {heads_k} heads of {request.label('k')}"
            )

    def localize(self) -> Request:
        """This rank's part of the request."""
        local = mapped(self.request, self._localize)
        if local.scores.dropout_p and self.mesh.size() > 1:
            # A vendor's kernel would draw from the rank's generator, and never see the shard's own seed.
            return replaced(local, needs_dropout_mask=True)
        return local

    def result(self, local: Result) -> Result:
        out = self._join(local.out, out_shape(self.request.q, self.request.v), _TOKENS)
        if not self.request.options.needs_lse:
            return Result(out, None)
        assert local.lse is not None
        return Result(out, self._join(local.lse, lse_shape(self.request.q), (-3, -2)))

    def dropout_mask(self, local: Tensor) -> Tensor:
        return self._join(local, (self.batch, self.heads, *local.shape[2:]), (-4, -3))

    def _localize(self, field: str, x: Any) -> Tensor:
        name = self.request.label(field.removesuffix("_new") if field in ("k_new", "v_new") else field)
        if field == "seed":
            return self._own_seed(x)
        if field in _ACROSS_SEQUENCES and _BATCH in self.splits:
            raise ValueError(f"{name} cannot go with a q that is sharded over its batch; shard over heads instead")
        if field in ("k", "v") and _BATCH in self.splits and x.shape[0] != self.batch:
            raise ValueError(f"{name} has {x.shape[0]} rows; with a sharded batch it must have {self.batch}")
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        if x.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {x.device_mesh}; it must be on q's mesh, {self.mesh}")
        wanted = self._placements(x.shape, _AXES.get(field, (None, None)), broadcasts=field not in ("q", "qv"))
        if tuple(x.placements) != wanted:
            # A replicated tensor is sliced locally. That copies it, so it cannot be one that an append writes to.
            may_cut = self.request.new.k_new is None or field not in _WRITTEN
            pairs = zip(x.placements, wanted, strict=True)
            if not all(_same(has, needs, x) or (may_cut and has.is_replicate()) for has, needs in pairs):
                raise ValueError(f"{name} has the placements {tuple(x.placements)}; to follow q they must be {wanted}")
            x = x.redistribute(self.mesh, wanted)
        # Where a tensor is replicated and q is not, each rank holds a partial sum of its gradient.
        layout = zip(wanted, self.splits, strict=True)
        return x.to_local(grad_placements=[Partial() if p.is_replicate() and s is not None else p for p, s in layout])

    def _placements(self, shape: Any, axes: Axes, broadcasts: bool = False) -> tuple[Placement, ...]:
        placements: list[Placement] = []
        for split in self.splits:
            axis = None if split is None else axes[split]
            if split is None or axis is None or -axis > len(shape):
                placements.append(Replicate())
            else:
                shared = broadcasts and shape[axis] == 1 != (self.batch, self.heads)[split]
                placements.append(Replicate() if shared else Shard(len(shape) + axis))
        return tuple(placements)

    def _own_seed(self, seed: Tensor) -> Tensor:
        """Replicas drop the same weights and shards different ones, however the ranks were seeded."""
        agreed = [Partial("max") if split is None else Replicate() for split in self.splits]
        seed = DTensor.from_local(seed, self.mesh, agreed, run_check=False).full_tensor()
        shard = 0
        for axis, split in enumerate(self.splits):
            if split is not None:
                shard = shard * self.mesh.size(axis) + self.mesh.get_local_rank(axis)
        return (seed + shard * 0x9E3779B1) % 2**32

    def _join(self, local: Tensor, shape: tuple[int, ...], axes: Axes) -> Tensor:
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        placements = self._placements(shape, axes)
        return DTensor.from_local(
            local, self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
        )


def _split(placement: Any, q: Tensor) -> int | None:
    if placement.is_replicate():
        return None
    if type(placement) is Shard and (axis := placement.dim % q.dim() - q.dim()) in _TOKENS:
        return _TOKENS.index(axis)
    raise ValueError(
        f"q has the placement {placement!r}; it must be replicated, or sharded over its batch or heads. "
        "Redistribute it, or split a sequence with ring attention"
    )


def _same(has: Any, needs: Any, x: Tensor) -> bool:
    return has == needs or (type(has) is type(needs) is Shard and has.dim % x.dim() == needs.dim)
