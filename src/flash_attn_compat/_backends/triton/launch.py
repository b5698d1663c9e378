"""Allocating the results and launching the kernels. Nothing here reads a tensor, or copies one that may be large."""

from typing import Any

import torch
from torch import Tensor

from ..._core.attention.backend import Kernel
from ..._core.attention.request import Gradients, Request, Result
from . import tiles
from .kernels.backward import Operands, key_gradients, query_gradients
from .kernels.forward import Results, attend, merge
from .kernels.scores import rules_of
from .kernels.sequences import batch_of, count_tiles
from .kernels.stored import as_scale
from .kernels.tensors import Tokens, as_table, as_tokens
from .tiles import MAX_SPLITS, Tile
from .toolchain import Gpu

# With its scale fused into the subtraction of the row's maximum, a huge score could exceed that maximum and overflow.
_EXACT = {"enable_fp_fusion": False}


class Launcher(Kernel):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def forward(self, request: Request) -> Result:
        q, tile = request.q, tiles.choose("forward", request, self.gpu)
        programs = _programs_for_rows(request, tile)
        splits = tiles.count_splits(request, self.gpu, tile, programs)
        out, lse = q.new_empty(request.out_shape), q.new_empty(request.lse_shape, dtype=torch.float32)
        whole, batch = Results(as_tokens(out), _per_row(lse)), batch_of(request)
        # Without splits the parts are empty. They are passed all the same, so that one compiled kernel serves both.
        part_shape = *q.shape[:-2], request.heads * splits if splits > 1 else 0
        parts = Results(*(as_tokens(lse.new_empty(*part_shape, n)) for n in (request.head_dim_v, 1)))
        arguments = (
            *map(as_tokens, (q, self._readable(request.k), self._readable(request.v))),
            None if request.qv is None else as_tokens(request.qv),
            *(
                None if scale is None else as_scale(scale)
                for scale in (request.storage.k_scale, request.storage.v_scale)
            ),
            None if request.storage.v_descale is None else as_table(request.storage.v_descale),
            None if request.scores.s_aux is None else request.scores.s_aux.contiguous(),
            *(whole, parts, batch, rules_of(request)),
        )
        launch(attend, (programs, splits), q.device, *arguments, **self._options(q, tile))
        if splits > 1:
            launch(merge, (lse.numel(),), q.device, whole, parts, batch, splits, MAX_SPLITS, num_warps=8, **_EXACT)
        return Result(out, lse)

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        q, k, v = request[:3]
        gradients = [x.new_empty(x.shape) for x in (q, k, v)]
        dq, dk, dv = map(as_tokens, gradients)
        operands = Operands._make([*map(as_tokens, (q, k, v, dout)), _per_row(lse), _per_row(lse.new_empty(lse.shape))])
        call = batch_of(request), rules_of(request)

        tile = tiles.choose("dq", request, self.gpu)
        grid = (_programs_for_rows(request, tile),)
        launch(query_gradients, grid, q.device, operands, as_tokens(out), dq, *call, **self._options(q, tile))

        tile = tiles.choose("dkv", request, self.gpu)
        grid = (
            request.heads_k
            * count_tiles(request, request.capacity, tile.keys, request.layout.cu_seqlens_k is not None),
        )
        launch(key_gradients, grid, q.device, operands, dk, dv, *call, **self._options(q, tile))
        return Gradients(*gradients)

    def _readable(self, stored: Tensor) -> Tensor:
        """Before sm_89 Triton refuses this fp8 format, so the kernels decode its bytes."""
        return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn and self.gpu.capability < 89 else stored

    def _options(self, q: Tensor, tile: Tile) -> dict[str, Any]:
        return {
            "ROWS": tile.rows,
            "KEYS": tile.keys,
            # Three TF32 products are about as exact as one in fp32, and run on NVIDIA's tensor cores.
            "PRECISION": "tf32x3" if q.dtype == torch.float32 and self.gpu.capability else "ieee",
            "num_warps": tile.threads // self.gpu.warp_size,
            "num_stages": tile.stages,
            **_EXACT,
        }


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    """Triton launches on the current device, wherever the tensors are."""
    with torch.get_device_module(device).device(device):
        kernel[grid](*arguments, **options)


def _programs_for_rows(request: Request, tile: Tile) -> int:
    rows = request.q.shape[-3] * (request.heads // request.heads_k)
    return request.heads_k * count_tiles(request, rows, tile.rows, request.layout.cu_seqlens_q is not None)


def _per_row(x: Tensor) -> Tokens:
    """From the LSE's layout, (..., head, token)."""
    return as_tokens(x.mT.unsqueeze(-1))
