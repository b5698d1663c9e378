"""Machines that exist only for the router: a GPU, the installed packages, and the facts of calls on it."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend

from flash_attn_compat._backends.common import sdpa
from flash_attn_compat._backends.flash import attention as flash
from flash_attn_compat._backends.tilelang import toolchain as tilelang
from flash_attn_compat._backends.triton import toolchain as triton_toolchain
from flash_attn_compat._core import real_flash_attn
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Facts
from flash_attn_compat._core.dispatch.fields import Spec

GPUS = {
    "V100": "sm_70", "T4": "sm_75", "A100": "sm_80", "L40": "sm_89", "H100": "sm_90", "B200": "sm_100",
    "RTX5090": "sm_120", "MI300": "gfx942", "B580": "xpu", "MPS": "mps",
}  # fmt: skip
_PREFER_CUDNN = ("sm_90", "sm_100")  # as SDPA does from torch 2.9 on


def _fa2_function(seqused_k, cache_leftpad, zero_tensors): ...


def _fa3_function(page_table, leftpad_k, seqused_q, num_splits, qv, attention_chunk): ...


def _module(function, *names, **attributes):
    return SimpleNamespace(__name__="module", **dict.fromkeys(names, function), **attributes)


def _sdpa_takes(facts):
    return facts.q.dtype.itemsize == 2 and facts.head_dim == facts.head_dim_v <= 128


@contextmanager
def machine(gpu, fa2=None, fa3=None, fa4=None, triton=False, cudnn=False, **fa2_attributes):
    """A generation of flash-attn is True, its version, or the error that importing it raises."""
    arch, passes = GPUS[gpu], ("_flash_attn_forward", "_flash_attn_backward")
    more = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward", "flash_attn_with_kvcache"
    modules = {
        "flash_attn": (fa2, _module(None, __version__="2.8.3" if fa2 is True else fa2)),
        "flash_attn.flash_attn_interface": (fa2, _module(_fa2_function, *passes, *more, **fa2_attributes)),
        "flash_attn_interface": (fa3, _module(_fa3_function, *passes)),
        "flash_attn.cute.interface": (fa4, _module(_fa3_function, "_flash_attn_fwd", "_flash_attn_bwd")),
    }
    versions = {"flash-attn-3": fa3 and "3.0.0", "flash-attn-4": fa4 and (fa4 if type(fa4) is str else "4.0.0b43")}
    found = Machine(torch.device(arch if arch in ("xpu", "mps") else "cuda", 0))

    def import_real(name):
        found.imported.append(name)
        state, module = modules.get(name, (None, None))
        if state is None or isinstance(state, Exception):
            raise state or ModuleNotFoundError(f"No module named {name!r}", name=name)
        return module

    def preferred_kernel(facts):
        return SDPBackend.CUDNN_ATTENTION if cudnn and arch in _PREFER_CUDNN and _sdpa_takes(facts) else None

    changes = [
        (real_flash_attn, "import_real", import_real),
        (real_flash_attn, "real_version", versions.get),
        (torch.version, "hip", "7.0" if arch.startswith("gfx") else None),
        (torch.cuda, "is_available", lambda: arch.startswith("sm_")),
        (torch.cuda, "get_device_capability", lambda device: divmod(int(arch.partition("_")[2] or 94), 10)),
        (torch.backends.cuda, "is_flash_attention_available", lambda: True),
        (sdpa, "preferred_kernel", preferred_kernel),
        (sdpa, "has_flash_kernel", _sdpa_takes),
        (tilelang, "missing", lambda: None),
        (triton_toolchain, "missing", lambda: None if triton else "Triton is not installed"),
        (triton_toolchain, "gpu", lambda device: triton_toolchain.Gpu(arch, 100)),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        for forget in flash.forget_packages, ATTENTION.forget_plans:
            forget()
            stack.callback(forget)
        yield found


class Machine:
    def __init__(self, device):
        self.device, self.imported = device, []

    def spec(self, *shape, dtype=torch.int32):
        return Spec(torch.Size(shape), dtype, self.device)

    def call(
        self, dtype=torch.half, stored=None, sizes=(128, 128), lengths=(512, 512), page_size=0, varlen=False,
        tensors=(), **fields,
    ):  # fmt: skip
        """The facts of a call, which are all that routing reads."""
        spec, q_axes, k_axes = self.spec, (2, lengths[0]), (2, lengths[1])
        if varlen:
            q_axes, k_axes = (lengths[0],), (lengths[1],)
            fields |= {"cu_seqlens_q": spec(3), "cu_seqlens_k": None if "seqused_k" in tensors else spec(3)}
        if page_size:
            k_axes, fields["block_table"] = (64, page_size), spec(2, 32)
        if stored:
            fields |= dict.fromkeys(("k_scale", "v_scale"), spec(dtype=torch.float32))
        optional = {
            **dict.fromkeys(("alibi_slopes", "s_aux"), spec(8, dtype=torch.float32)),
            **dict.fromkeys(("qk_descale", "v_descale"), spec(2, 2, dtype=torch.float32)),
            "attn_bias": spec(1, 8, *lengths, dtype=dtype),
            **dict.fromkeys(("seqused_k", "cache_leftpad"), spec(2)),
            "seed": spec(2, dtype=torch.int64),
            "block_indices": spec(*q_axes, 2, 4),
        }
        k, v = (spec(*k_axes, 2, size, dtype=stored or dtype) for size in sizes)
        return Facts.of(spec(*q_axes, 8, sizes[0], dtype=dtype), k, v, **fields, **{x: optional[x] for x in tensors})

    def kernel(self, **options):
        """Which kernel serves the call, in the manual's words."""
        route = ATTENTION.route(self.call(**options))
        if route.backend == "flash_attn":
            return route.details[0].split()[0]
        if route.backend != "torch":
            return route.backend
        return "pieces" if "in pieces" in route.details[0] else route.details[0]


CAUSAL = {"window_right": 0}
DECODE = {"lengths": (1, 4096), "from_cache": True, "tensors": ["seqused_k"]}
DROPOUT = {"dropout_p": 0.1, "needs_grad": True, "tensors": ["seed"]}
VLLM = CAUSAL | {"varlen": True, "page_size": 16, "tensors": ["seqused_k"]}
FP8 = {"stored": torch.float8_e4m3fn, "fp8_q": True, "tensors": ["seqused_k", "qk_descale", "v_descale"]}
COMMON_CALLS = {
    "Causal prefill": CAUSAL,
    "Causal training": CAUSAL | {"needs_grad": True},
    "Varlen training": CAUSAL | {"needs_grad": True, "varlen": True},
    "Sliding window": CAUSAL | {"window_left": 128},
    "Dropout": DROPOUT,
    "Softcap": CAUSAL | {"softcap": 30.0},
    "ALiBi": CAUSAL | {"tensors": ["alibi_slopes"]},
    "A mask or a bias": {"tensors": ["attn_bias"]},
    "Sinks": CAUSAL | {"tensors": ["s_aux"]},
    "Decoding": DECODE,
    "Decoding, pages of 16": DECODE | {"page_size": 16},
    "Decoding, pages of 256": DECODE | {"page_size": 256},
    "Decoding, int8 cache": DECODE | {"stored": torch.int8},
    "vLLM": VLLM,
    "vLLM, fp8": VLLM | FP8 | {"dtype": torch.bfloat16},
    "fp32": CAUSAL | {"dtype": torch.float32},
    "Block-sparse": {"tensors": ["block_indices"], "block_k": 64},
}
