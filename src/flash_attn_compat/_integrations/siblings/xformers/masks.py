"""xformers' mask classes. They hold what the real ones hold, so attention.py reads either kind alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Band(NamedTuple):
    """The keys around the diagonal that a query sees in its sequence. A side of -1 is unbounded."""

    left: int = -1
    right: int = -1
    top_left: bool = False  # the diagonal starts at the first query and key, and not at the last


def band_of(mask: Any) -> Band | None:
    """None for a class that is not one of those below, or of their namesakes in the real package."""
    name = type(mask).__name__
    if name not in CLASSES or name == "AttentionBias":
        return None
    if hasattr(mask, "window_left"):
        return Band(mask.window_left, mask.window_right)
    if "Causal" not in name and "Triangular" not in name:
        return Band()
    return Band(getattr(mask, "_window_size", 0) - 1, 0, "BottomRight" not in name and "PaddedKeys" not in name)


@dataclass
class _SeqLenInfo:
    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> "_SeqLenInfo":
        lengths = [int(length) for length in seqlens]
        starts = [0, *accumulate(lengths)]
        offsets = torch.tensor(starts, dtype=torch.int32, device=device)
        return _SeqLenInfo(offsets, max(lengths, default=-1), min(lengths, default=-1), starts)

    def to(self, device: Any) -> Any:
        return _moved(self, device)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"the tensor has shape {tuple(x.shape)}; it must be (1, {self.seqstart_py[-1]}, ...)")
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        parts = x[0].tensor_split([self.seqstart_py[end] for end in accumulate(sizes[:-1])])
        return [part.unflatten(0, (size, len(part) // size)) for part, size in zip(parts, sizes, strict=True)]


@dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    @classmethod
    def from_seqlens_padded(cls, seqlens: Sequence[int], padding: int, *, device: Any = None) -> "_PaddedSeqLenInfo":
        if max(seqlens) > padding:
            raise ValueError(f"kv_seqlen is {list(seqlens)}; no length may exceed kv_padding, {padding}")
        slots = _SeqLenInfo.from_seqlens([padding] * len(seqlens), device=device)
        lengths = slots.seqstart.new_tensor(seqlens)
        return cls(slots.seqstart, max(seqlens), min(seqlens), slots.seqstart_py, lengths, list(seqlens), padding)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))


def _moved(holder: Any, device: Any) -> Any:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return replace(holder, **{name: x.to(device) for name, x in values.items() if isinstance(x, Tensor | _SeqLenInfo)})


class AttentionBias:
    def to(self, device: Any) -> Any:
        return _moved(self, device) if hasattr(self, "__dataclass_fields__") else self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The bias that is added to the scores."""
        mask: Any = self
        if (band := band_of(self)) is None:
            raise NotImplementedError(f"{type(self).__name__} must define materialize")
        blocks = [((0, shape[-2]), (0, shape[-1]))]
        if hasattr(self, "q_seqinfo"):
            if tuple(shape[-2:]) != (tokens := (mask.q_seqinfo.seqstart_py[-1], mask.k_seqinfo.seqstart_py[-1])):
                raise ValueError(f"shape is {tuple(shape)}; it must end with the mask's queries and keys, {tokens}")
            blocks = list(zip(mask.q_seqinfo.intervals(), mask.k_seqinfo.intervals(), strict=True))
        bias = torch.full(tuple(shape[-2:]), -torch.inf, dtype=dtype, device=device)
        for queries, keys in blocks:
            block = bias[slice(*queries), slice(*keys)]
            seen, diagonal = (
                torch.ones_like(block, dtype=torch.bool),
                0 if band.top_left else block.size(1) - len(block),
            )
            seen = seen if band.right < 0 else seen.tril(diagonal + band.right)
            block.masked_fill_(seen if band.left < 0 else seen.triu(diagonal - band.left), 0)
        return (bias + mask._bias if hasattr(self, "_bias") else bias).expand(*shape)

    def __post_init__(self) -> None:
        for name, least in ("_window_size", 1), ("window_left", 0), ("window_right", 0):
            if getattr(self, name, least) < least:
                raise ValueError(f"{name.lstrip('_')} is {getattr(self, name)}; it must be at least {least}")


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> Any:
        return self.add_bias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> AttentionBias:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        kv_seqlen = q_seqlen if kv_seqlen is None else kv_seqlen
        _check_counts(q_seqlen, kv_seqlen)
        return cls(
            _SeqLenInfo.from_seqlens(q_seqlen, device=device), _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        )

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        return cls._over(tensors, tensors), _packed(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Any, ...]:
        values = None if tensors_v is None else _packed(tensors_v)
        return cls._over(tensors_q, tensors_k), _packed(tensors_q), _packed(tensors_k), values

    @classmethod
    def _over(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> Any:
        q_seqlen, kv_seqlen = ([x.shape[1] for x in tensors for _ in range(len(x))] for tensors in (queries, keys))
        return replace(cls.from_seqlens(q_seqlen, kv_seqlen), _batch_sizes=[len(x) for x in queries])

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: Any, *window_size: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window_size)

    def make_causal(self) -> Any:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> Any:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    pass


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    pass


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalPaddedKeysMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], causal_diagonal: Any = None, *,
        device: Any = None,
    ) -> Any:  # fmt: skip
        """xformers no longer reads `causal_diagonal`."""
        _check_counts(q_seqlen, kv_seqlen)
        keys = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    pass


def _check_counts(q_seqlen: Sequence[int], kv_seqlen: Sequence[int]) -> None:
    if len(q_seqlen) != len(kv_seqlen):
        raise ValueError(f"kv_seqlen has {len(kv_seqlen)} lengths; it needs one for each of q_seqlen's {len(q_seqlen)}")


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


CLASSES = {name: x for name, x in globals().items() if isinstance(x, type) and issubclass(x, AttentionBias)}
