"""Drives FA4's real entry points with fake CUDA tensors. FA4 fixes its target on import, so each GPU gets a process.

Usage: python -m tests.vendors.flash.fake_calls ARCH [calls to compile]
Every call that the table accepts goes through FA4's validation; the named ones go through its compiler too.
"""

import os
import sys
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from flash_attn_compat import install
from flash_attn_compat._core.attention.arguments import make_request
from flash_attn_compat._core.attention.op import ATTENTION


class WithoutDeviceGuards(TorchFunctionMode):
    """These two methods take a CUDA device guard, which a CPU build of torch lacks. Their operators do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        func = {torch.Tensor.contiguous: torch.ops.aten.contiguous, torch.Tensor.copy_: torch.ops.aten.copy_}.get(
            func, func
        )
        return func(*args, **(kwargs or {}))


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def indices(*shape):
    return tensor(*shape, dtype=torch.int32)


def call(layout="dense", sizes=(128, 128), heads=(8, 2), page_size=0, seqlen_q=300, sinks=False, qv=False, **fields):
    q_axes, k_axes = (2, seqlen_q), (2, 4096)
    if layout == "varlen":
        q_axes, k_axes = (2 * seqlen_q,), (8192,)
        fields |= {"cu_seqlens_q": indices(3), "max_seqlen_q": seqlen_q, "max_seqlen_k": 4096}
        fields["seqused_k" if page_size else "cu_seqlens_k"] = indices(2 if page_size else 3)
    elif layout == "cache":
        fields |= {"from_cache": True, "seqused_k": indices(2)}
    if page_size:
        k_axes, fields["block_table"] = (64, page_size), indices(2, 32)
    if sinks:
        fields["s_aux"] = tensor(heads[0], dtype=torch.float32)
    if qv:
        fields["qv"] = tensor(*q_axes, heads[0], sizes[1])
    q, k, v = tensor(*q_axes, heads[0], sizes[0]), *(tensor(*k_axes, heads[1], size) for size in sizes)
    return make_request(q, k, v, backend="flash_attn", **fields)


NAMED = {
    "training": {"sizes": (64, 64), "causal": True, "needs_grad": True},
    "varlen": {"layout": "varlen", "sizes": (64, 64), "window_size": (100, 20), "softcap": 30.0, "sinks": True},
    "paged": {"layout": "cache", "seqlen_q": 1, "page_size": 16, "causal": True, "needs_lse": True},
}
SIZES = [(n, n) for n in (8, 24, 64, 72, 80, 96, 128, 136, 160, 192, 200, 256)] + [(192, 128), (64, 256), (128, 40)]
FORMS = [
    {},
    {"needs_grad": True},
    {"needs_grad": True, "deterministic": True, "causal": True, "layout": "varlen"},
    {"needs_grad": True, "softcap": 30.0, "window_size": (100, 0), "sinks": True},
    {"layout": "cache", "seqlen_q": 1, "sinks": True, "num_splits": 7},
    {"layout": "cache", "seqlen_q": 1, "page_size": 32, "needs_lse": True},
    {"layout": "varlen", "page_size": 16, "causal": True},
]


def run(options):
    """Whether the backend took the call."""
    request = call(**options)
    if ATTENTION.route(request).backend is None:
        return False
    kernel = ATTENTION.choose_plan(ATTENTION.facts(request))[0].kernel
    out, lse, _ = kernel.forward(request)
    assert out.shape == request.out_shape and out.is_contiguous()
    assert not (request.options.needs_lse or request.options.needs_grad) or lse.shape == request.lse_shape
    if request.options.needs_grad:
        assert [x.shape for x in kernel.backward(request, out, lse, out)[:3]] == [x.shape for x in request[:3]]
    return True


def become(arch):
    os.environ["FLASH_ATTENTION_ARCH"] = f"sm_{arch}"
    os.environ["CUTE_DSL_ARCH"] = f"sm_{arch}{'a' * (arch >= 90)}"
    os.environ["FLASH_ATTENTION_NUM_SMS"] = "132"
    torch.cuda.get_device_capability = lambda device=None: divmod(arch, 10)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)


def sweep():
    for sizes, heads, form in product(SIZES, [(4, 4), (12, 2)], FORMS):
        yield {"sizes": sizes, "heads": heads, **form}
    yield {"layout": "cache", "seqlen_q": 1, "sizes": (64, 512), "heads": (128, 1), "qv": True, "needs_lse": True}


def main(arch, *names):
    become(int(arch))
    from cutlass import cute

    install()  # FA4 imports some of its modules late, by names that the alias has taken
    with FakeTensorMode(), WithoutDeviceGuards():
        for name in names:
            with mock.patch.object(cute, "compile", wraps=cute.compile) as compiler:
                assert run(NAMED[name]) and compiler.called, name
        cute.compile = lambda *args, **kwargs: None
        for options in sweep():
            must_serve = options["sizes"] in ((64, 64), (128, 128)) and not options.get("needs_grad")
            assert run(options) or not must_serve, options


if __name__ == "__main__":
    main(*sys.argv[1:])
