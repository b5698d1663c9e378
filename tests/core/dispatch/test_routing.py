"""Which backend, and which generation of flash-attn, serves a call on each GPU with each set of packages."""

import sys
import warnings
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from flash_attn_compat.backends import real_flash_attn as vendor
from flash_attn_compat.backends.common import sdpa
from flash_attn_compat.backends.flash import attention as flash
from flash_attn_compat.backends.tilelang import toolchain
from flash_attn_compat.core.attention.op import ATTENTION
from flash_attn_compat.core.attention.request import Facts
from flash_attn_compat.core.dispatch.fields import Spec

GPUS = {"V100": 70, "T4": 75, "A100": 80, "L40": 89, "H100": 90, "B200": 100, "RTX5090": 120, "MI300": 94, "MPS": 0}
BROKEN = ImportError("flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2E")


def fa2_function(seqused_k, cache_leftpad, zero_tensors): ...


def fa3_function(page_table, leftpad_k, seqused_q, num_splits, qv, attention_chunk): ...


def module(function, *names, **attributes):
    return SimpleNamespace(__name__="module", **dict.fromkeys(names, function), **attributes)


@pytest.fixture
def machine(monkeypatch):
    """Sets the GPU and the packages. A package is True, its version, or the error that importing it raises."""

    def become(gpu, fa2=None, fa3=None, fa4=None, **fa2_attributes):
        passes = "_flash_attn_forward", "_flash_attn_backward"
        more = "_flash_attn_varlen_forward", "_flash_attn_varlen_backward", "flash_attn_with_kvcache"
        modules = {
            "flash_attn": (fa2, module(None, __version__="2.8.3" if fa2 is True else fa2)),
            "flash_attn.flash_attn_interface": (fa2, module(fa2_function, *passes, *more, **fa2_attributes)),
            "flash_attn_interface": (fa3, module(fa3_function, *passes)),
            "flash_attn.cute.interface": (fa4, module(fa3_function, "_flash_attn_fwd", "_flash_attn_bwd")),
        }
        versions = {"flash-attn-3": fa3 and "3.0.0", "flash-attn-4": fa4 and (fa4 if type(fa4) is str else "4.0.0b43")}
        imported = []

        def import_real(name):
            imported.append(name)
            state, found = modules.get(name, (None, None))
            if state is None or isinstance(state, Exception):
                raise state or ModuleNotFoundError(f"No module named {name!r}", name=name)
            return found

        monkeypatch.setattr(vendor, "import_real", import_real)
        monkeypatch.setattr(vendor, "real_version", versions.get)
        monkeypatch.setattr(torch.version, "hip", "6.4" if gpu == "MI300" else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu not in ("MI300", "MPS"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: divmod(GPUS[gpu], 10))
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        monkeypatch.setattr(sdpa, "preferred_kernel", lambda facts: None)
        monkeypatch.setattr(sdpa, "has_flash_kernel", lambda facts: False)
        monkeypatch.setattr(toolchain, "missing", lambda: None)
        monkeypatch.setattr(sys.modules[__name__], "device", torch.device("mps" if gpu == "MPS" else "cuda", 0))
        flash.forget_packages()
        ATTENTION.forget_plans()
        return imported

    yield become
    flash.forget_packages()
    ATTENTION.forget_plans()


device = None


def spec(*shape, dtype=torch.int32):
    return Spec(torch.Size(shape), dtype, device)


def call(dtype=torch.half, sizes=(128, 128), lengths=(512, 512), page_size=0, varlen=False, tensors=(), **fields):
    """The facts of a call, which are all that routing reads."""
    q_axes, k_axes = (2, lengths[0]), (2, lengths[1])
    if varlen:
        q_axes, k_axes = (lengths[0],), (lengths[1],)
        fields |= {"cu_seqlens_q": spec(3), "cu_seqlens_k": spec(3)}
    if page_size:
        k_axes, fields["block_table"] = (64, page_size), spec(2, 32)
    optional = {
        "alibi_slopes": spec(8, dtype=torch.float32),
        "s_aux": spec(8, dtype=torch.float32),
        "seed": spec(2, dtype=torch.int64),
        "seqused_k": spec(2),
        "cache_leftpad": spec(2),
        "block_indices": spec(*q_axes, 2, 4),
    }
    k, v = (spec(*k_axes, 2, size, dtype=dtype) for size in sizes)
    return Facts(spec(*q_axes, 8, sizes[0], dtype=dtype), k, v, **fields, **{name: optional[name] for name in tensors})


DECODE = {"lengths": (1, 4096), "from_cache": True, "tensors": ["seqused_k"]}
DROPOUT = {"dropout_p": 0.1, "needs_grad": True, "tensors": ["seed"]}
CALLS = {
    "causal": {"window_right": 0},
    "train": {"window_right": 0, "needs_grad": True, "varlen": True},
    "decode": DECODE,
    "pages16": DECODE | {"page_size": 16},
    "dropout": DROPOUT,
    "alibi": {"tensors": ["alibi_slopes"]},
    "softcap": {"softcap": 30.0},
    "sinks": {"tensors": ["s_aux"]},
    "fp32": {"dtype": torch.float32},
    "dim512": {"sizes": (512, 512)},
    "sparse": {"tensors": ["block_indices"], "block_k": 64},
}
# Each row holds for each of its GPUs and sets of packages. 234 is FA2, FA3 and FA4 together, and - is none.
TABLE = """
gpu      packages     causal train   decode pages16 dropout alibi softcap sinks   fp32  dim512 sparse
V100,T4  -,2,3,4,234  torch  torch   torch  torch   torch   torch vanilla torch   torch torch  vanilla
A100,L40 -            torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
A100,L40 2            FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
A100,L40 3,34         FA3    FA3     FA3    FA3     torch   torch FA3     FA3     torch torch  tilelang
A100,L40 4            FA4    torch   FA4    FA4     torch   torch FA4     FA4     torch torch  tilelang
A100,L40 23,234       FA2    FA2     FA2    FA3     FA2     FA2   FA2     FA2     torch torch  tilelang
A100,L40 24           FA2    FA2     FA2    FA4     FA2     FA2   FA2     FA2     torch torch  tilelang
H100     -            torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
H100     2            FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
H100     3,34         FA3    FA3     FA3    FA3     torch   torch FA3     FA3     torch torch  tilelang
H100     4            FA4    FA4     FA4    FA4     torch   torch FA4     FA4     torch torch  tilelang
H100     23,234       FA3    FA3     FA3    FA3     FA2     FA2   FA3     FA3     torch torch  tilelang
H100     24           FA4    FA4     FA4    FA4     FA2     FA2   FA4     FA4     torch torch  tilelang
B200     -,3          torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
B200     2,23         FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
B200     4,34         FA4    FA4     FA4    FA4     torch   torch FA4     FA4     torch torch  tilelang
B200     24,234       FA4    FA4     FA4    FA4     FA2     FA2   FA4     FA4     torch torch  tilelang
RTX5090  -,3          torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
RTX5090  2,23         FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
RTX5090  4,34         FA4    FA4     FA4    FA4     torch   torch FA4     FA4     torch torch  tilelang
RTX5090  24,234       FA2    FA2     FA2    FA4     FA2     FA2   FA2     FA2     torch torch  tilelang
MI300    -,3,4,34     torch  torch   torch  torch   vanilla torch vanilla torch   torch torch  vanilla
MI300    2,23,24,234  FA2    FA2     FA2    torch   FA2     FA2   vanilla FA2     torch torch  vanilla
MPS      -,234        torch  vanilla torch  torch   vanilla torch vanilla vanilla torch torch  vanilla
"""
HEADER, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {key: found for gpus, sets, *found in ROWS for key in product(gpus.split(","), sets.split(","))}


def server(request):
    found = ATTENTION.route(request)
    return found.details[0][:3] if found.backend == "flash_attn" else found.backend


@pytest.mark.parametrize(("gpu", "packages"), EXPECTED)
def test_table(machine, gpu, packages):
    machine(gpu, **{f"fa{digit}": True for digit in packages.strip("-")})
    found = {name: server(call(**CALLS[name])) for name in HEADER[2:]}
    assert found == dict(zip(HEADER[2:], EXPECTED[gpu, packages], strict=True))


ALL = {"fa2": True, "fa3": True, "fa4": True}
REASONS = [
    ("A100", {}, {}, "flash-attn is not installed; pip install flash-attn"),
    ("T4", ALL, {}, "it needs sm_80 or newer, and this GPU is sm_75"),
    ("MPS", ALL, {}, "it runs on cuda, and the tensors are on mps"),
    ("H100", ALL, CALLS["fp32"], "torch.float32 is not supported"),
    ("H100", ALL, CALLS["sparse"], "block_indices is not supported"),
    ("H100", ALL, CALLS["dim512"], "FA3 has no kernel for head sizes (512, 512) on sm_90"),
    ("H100", ALL, {"softmax_scale": 0.0}, "softmax_scale must be positive"),
    ("H100", ALL, DROPOUT | {"needs_dropout_mask": True}, "returning the dropout mask is not supported"),
    ("H100", ALL, DROPOUT | {"softcap": 9.0}, "FA2 does not support dropout with softcap"),
    ("H100", ALL, DECODE | {"page_size": 256, "sizes": (60, 60)}, "would copy the whole pool of pages"),
    ("H100", ALL, {"attention_chunk": 64, "needs_grad": True}, "FA3 has no backward pass with attention_chunk"),
    ("A100", {"fa2": True}, CALLS["pages16"], "FA2 needs a page size that is a multiple of 256, not 16"),
    ("A100", {"fa2": True}, {"lengths": (6, 2), "window_left": 1}, "FA2 misplaces window_size"),
    ("A100", {"fa2": True}, {"varlen": True, "page_size": 256, "needs_lse": True}, "FA2 misplaces the LSE"),
    ("A100", {"fa2": True}, {"tensors": ["seqused_k"], "needs_grad": True}, "FA2 has no backward pass or dropout over"),
    ("L40", {"fa2": True}, DROPOUT | {"sizes": (256, 256)}, "with dropout above head size 192 on sm_89"),
    ("A100", {"fa2": "2.5.9"}, {}, "FA2 2.5.9 is too old; 2.6 or later is needed"),
    ("A100", {"fa2": "2.6.1"}, {"softcap": 9.0, "needs_grad": True}, "2.6.2 or later for the gradient of softcap"),
    ("B200", {"fa2": "2.6.3"}, {}, "FA2 needs version 2.7.3 or later on sm_100"),
    ("MI300", {"fa2": True}, CALLS["softcap"], "FA2 does not support softcap on ROCm"),
    ("MI300", {"fa2": True}, DECODE | {"tensors": ["cache_leftpad"]}, "FA2 does not support cache_leftpad"),
    ("MI300", {"fa2": True, "USE_TRITON_ROCM": True}, {}, "is the Triton build for ROCm"),
    ("H100", {"fa3": True}, CALLS["alibi"], "FA3 does not support alibi_slopes; FA4 is not installed; FA2 is not"),
    ("H100", {"fa3": True}, {"sizes": (256, 256), "needs_grad": True, "deterministic": True}, "FA3 has no determin"),
    ("A100", {"fa4": True}, CALLS["train"], "FA4 has no backward pass on sm_80"),
    ("B200", {"fa4": "4.0.0b3"}, {}, "FA4 4.0.0b3 is too old"),
    ("RTX5090", {"fa4": True}, {"needs_grad": True, "deterministic": True}, "FA4 has no deterministic backward"),
    ("A100", {"fa2": BROKEN}, {}, f"FA2 is installed but fails to import (ImportError: {BROKEN})"),
    ("B200", {"fa4": ModuleNotFoundError("no triton", name="triton")}, {}, "FA4 is installed but fails to import"),
]


@pytest.mark.parametrize(("gpu", "packages", "options", "reason"), REASONS, ids=[row[-1] for row in REASONS])
def test_reasons(machine, gpu, packages, options, reason):
    machine(gpu, **packages)
    request = call(**options)
    assert reason in "; ".join(ATTENTION.route(request).declined["flash_attn"])
    with pytest.raises(NotImplementedError) as raised:
        ATTENTION.plan_of(request._replace(backend="flash_attn"))
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("T4", CALLS["softcap"], "softcap is not supported"),
        ("MI300", DROPOUT, "dropout needs an NVIDIA GPU"),
        ("MPS", CALLS["train"], "the backward pass needs an LSE"),
    ],
)
def test_reasons_of_torch(machine, gpu, options, reason):
    machine(gpu)
    assert reason in "; ".join(ATTENTION.route(call(**options)).declined["torch"])


def test_a_broken_generation_is_skipped_and_shown(machine):
    machine("H100", fa2=True, fa3=OSError("libcudart.so.12: cannot open shared object file"))
    error = "FA3 is installed but fails to import (OSError: libcudart.so.12: cannot open shared object file)"
    assert (
        str(ATTENTION.route(call())).splitlines()[0]
        == f"backend: flash_attn (FA2 2.8.3; {error}; FA4 is not installed)"
    )
    assert flash.BACKEND.unavailable() is None
    assert flash.BACKEND.details() == ["FA2 2.8.3", error, "FA4 is not installed"]


def test_a_broken_wheel_still_gets_a_fused_kernel(machine):
    machine("A100", fa2=BROKEN)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ATTENTION.plan_of(call()).backend.name == "torch"


def test_slower_generations_stay_unimported(machine):
    imported = machine("A100", **ALL)
    assert isinstance(ATTENTION.plan_of(call()).kernel, flash.FA2)
    assert set(imported) == {"flash_attn", "flash_attn.flash_attn_interface"}
