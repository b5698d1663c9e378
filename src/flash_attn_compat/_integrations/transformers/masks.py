"""From the mask function that a model hands to transformers, to a Pattern. This runs once in each forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from .deferred import Deferred, additive, tracing
from .patterns import CAUSAL, Pattern, runs
from .versions import release

# Each of these shows a query one run of keys, with the query's own place in it. So does any intersection of them.
_RUNS = {
    "and_masks", "causal_mask_function", "bidirectional_mask_function", "sliding_window_overlay", "chunked_overlay",
    "sliding_window_bidirectional_overlay", "packed_sequence_mask_function", "remap_positions_for_packed_sequence",
}  # fmt: skip
_FANOUT = 32  # of the search for a run's ends
_PAIRS = 2**22  # that are evaluated at once
_BY_POSITIONS = release() < (5, 0) or "cache_position" in masking_utils.sdpa_mask.__code__.co_varnames[:2]
_unions = SimpleNamespace(never_made=False)  # while so, transformers' own functions are all intersections


@dataclass
class MaskCall:
    """What transformers asks of a mask interface, in any release."""

    function: Callable[..., Tensor]
    batch: int
    queries: int
    keys: int
    q_offset: Any  # the first query's position: an int, or a tensor in a traced graph
    kv_offset: int
    tokens: Tensor | None  # (batch, keys), False at padding
    custom: bool  # the model has added a function of its own
    device: torch.device

    @staticmethod
    def of(
        batch_size: int,
        kv_length: int,
        kv_offset: int = 0,
        mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
        attention_mask: Tensor | None = None,
        cache_position: Tensor | None = None,
        use_vmap: bool = False,
        **call: Any,
    ) -> "MaskCall":
        if cache_position is None:
            queries, q_offset, device = call["q_length"], call.get("q_offset", 0), call.get("device", "cpu")
        else:
            queries, q_offset, device = cache_position.shape[0], cache_position[0], cache_position.device
        if isinstance(q_offset, Tensor):  # a static cache advances it in place
            q_offset = q_offset.clone() if tracing() else int(q_offset)
        if attention_mask is not None:
            attention_mask = pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))[:, kv_offset:]
        sizes = batch_size, queries, kv_length, q_offset, kv_offset
        return MaskCall(mask_function, *sizes, attention_mask, use_vmap, torch.device(device))

    def rows(self, first: int, count: int) -> Tensor:
        """(batch, 1, count, keys), as transformers evaluates the function."""
        call: dict[str, Any] = {"q_length": count, "q_offset": self.q_offset + first, "device": self.device}
        if _BY_POSITIONS:
            call = {"cache_position": torch.arange(count, device=self.device) + self.q_offset + first}
        mask: Any = masking_utils.sdpa_mask(
            batch_size=self.batch, kv_length=self.keys, kv_offset=self.kv_offset, mask_function=self.function,
            allow_is_causal_skip=False, use_vmap=self.custom, **call,
        )  # fmt: skip
        return mask

    def dense(self) -> Tensor:
        mask = self.rows(0, self.queries)
        return mask.clone() if self.tokens is None else mask & self.tokens[:, None, None]

    def pattern(self) -> Pattern:
        whole = Pattern(self.batch, self.queries, self.keys)
        if self.function is getattr(masking_utils, "bidirectional_mask_function", None):
            return whole.padded(self.tokens)
        if self.function is masking_utils.causal_mask_function and not isinstance(self.q_offset, Tensor):
            keys = self.q_offset + self.queries - self.kv_offset
            if tracing() or 0 < keys <= self.keys:
                return replace(whole, keys=keys, window=CAUSAL).padded(self.tokens)
        ranges = self._search() if not self.custom and _shows_runs(self.function) else self._scan()
        return whole.within(*ranges).padded(self.tokens) if ranges else replace(whole, dense=self.dense())

    def _search(self) -> tuple[Tensor, Tensor]:
        """Finds how far each query's run reaches to either side, without looking at every key."""
        count = partial(torch.arange, device=self.device)  # the axes are (batch, query, side, step)
        rows, sides, steps = count(self.batch).view(-1, 1, 1, 1), count(-1, 2, 2)[:, None], count(1, _FANOUT)
        ends = queries = count(self.queries).view(-1, 1, 1) + self.q_offset
        last = queries.clamp(min=self.kv_offset + self.keys - 1)
        farthest = 2**30 if tracing() else max(self.q_offset + self.queries, self.kv_offset + self.keys)
        for stride in [_FANOUT**power for power in range(5, -1, -1) if _FANOUT**power < farthest] or [1]:
            keys = ends + sides * stride * steps
            inside = keys.clamp(min=0).minimum(last)
            seen = self.function(rows, 0, queries, inside) & (keys == inside)
            ends = ends + sides * stride * seen.sum(-1, keepdim=True)
        first, final = (ends - self.kv_offset).expand(self.batch, -1, 2, 1)[..., 0].unbind(-1)
        return first, final + 1

    def _scan(self) -> tuple[Tensor, Tensor] | None:
        """Evaluates a function that we do not know, a few rows at a time. None if some row's keys are not one run."""
        if tracing():
            return None
        ranges = torch.empty(2, self.batch, self.queries, dtype=torch.long, device=self.device)
        step = max(1, _PAIRS // (self.batch * self.keys))
        for row in range(0, self.queries, step):
            first, end, unbroken = runs(self.rows(row, min(step, self.queries - row))[:, 0])
            if not unbroken:
                return None
            ranges[:, :, row : row + step] = torch.stack([first, end])
        return ranges[0], ranges[1]


def make_mask(boolean: bool, **arguments: Any) -> Tensor | None:
    """It looks like the mask of SDPA if `boolean`, or else of eager attention, but takes none of its memory."""
    call, dtype = MaskCall.of(**arguments), torch.bool if boolean else arguments.get("dtype", torch.float32)
    if not call.batch * call.queries * call.keys:
        return None
    pattern = call.pattern()
    if boolean and arguments.get("allow_is_bidirectional_skip") and pattern.hides_nothing():
        return None  # as for SDPA, on which the model's flags are known to be right. It then skips work of its own
    shape = call.batch, 1, call.queries, call.keys
    return Deferred.of(
        pattern, lambda: call.dense() if boolean else additive(call.dense(), dtype), shape, dtype, call.device
    )


def flash_mask(**arguments: Any) -> Tensor | None:
    """Flash attention's form: the padding of the slots written so far, or None if every key counts."""
    tokens = arguments.pop("attention_mask", None)
    call = MaskCall.of(**arguments)
    if call.custom or not (tracing() or _shows_runs(call.function)):
        raise NotImplementedError(
            "this model's mask, such as that of an image's span, cannot be passed to code that expects flash-attn; "
            'use attn_implementation="flash_attn_compat" or "sdpa"'
        )
    keys = call.pattern().keys
    tokens = torch.ones(call.batch, keys, dtype=torch.bool, device=call.device) if tokens is None else tokens[:, -keys:]
    return None if keys == call.keys and tokens.all() else tokens


def topk_mask(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor:
    """transformers' `build_attention_mask_from_topk`. The indices already allow for causality and padding."""

    def dense() -> Tensor:
        mask = masking_utils.build_selection_mask(topk_indices, kv_length)
        return mask if mask.dim() == 4 else mask[:, None]

    if topk_indices.dim() == 4:
        return dense()
    batch, queries, _ = topk_indices.shape
    pattern = Pattern(batch, queries, kv_length, indices=topk_indices)
    return Deferred.of(pattern, dense, (batch, 1, queries, kv_length), torch.bool, topk_indices.device)


def watch_unions() -> None:
    """transformers 4 does not say when a model adds a function of its own, so there nothing is assumed."""
    union, _unions.never_made = masking_utils.or_masks, release() >= (5, 0)

    def or_masks(*functions: Any) -> Any:
        _unions.never_made = False
        return union(*functions)

    masking_utils.or_masks = or_masks


def _shows_runs(function: Any) -> bool:
    if getattr(function, "__module__", "") != masking_utils.__name__:
        return False
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return _unions.never_made
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [part for x in held for part in (x if isinstance(x, tuple) else [x]) if callable(part)]
    return function.__qualname__.partition(".")[0] in _RUNS and all(_shows_runs(part) for part in parts)
