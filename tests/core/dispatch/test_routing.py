"""Which backend, and which generation of flash-attn, serves a call on each GPU with each set of packages."""

import warnings
from contextlib import ExitStack
from itertools import product

import pytest
import torch

from flash_attn_compat._backends.flash import attention as flash
from flash_attn_compat._core.attention.arguments import make_request, packed_layout
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.dispatch.router import choose
from tests.support import machines
from tests.support.machines import COMMON_CALLS, DECODE, DROPOUT

BROKEN = ImportError("flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2E")


@pytest.fixture
def machine():
    """Call it with the GPU and the packages."""
    with ExitStack() as stack:
        yield lambda gpu, **packages: stack.enter_context(machines.machine(gpu, **packages))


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
# Without Triton or cuDNN. Each row holds for each of its GPUs and sets of packages.
# 234 is FA2, FA3 and FA4 together, and - is none.
TABLE = """
gpu      packages     causal train   decode pages16 dropout alibi softcap sinks   fp32  dim512 sparse
V100,T4  -,2,3,4,234  torch  torch   torch  torch   torch   torch vanilla torch   torch torch  vanilla
A100,L40 -            torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
A100,L40 2            FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
A100,L40 3,34         FA3    FA3     FA3    FA3     torch   torch FA3     FA3     torch torch  tilelang
A100,L40 4            FA4    torch   torch  torch   torch   torch FA4     FA4     torch torch  tilelang
A100,L40 23,234       FA2    FA2     FA2    FA3     FA2     FA2   FA2     FA2     torch torch  tilelang
A100,L40 24           FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
H100     -            torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
H100     2            FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
H100     3,34         FA3    FA3     FA3    FA3     torch   torch FA3     FA3     torch torch  tilelang
H100     4            FA4    FA4     torch  torch   torch   torch FA4     FA4     torch torch  tilelang
H100     23,234       FA3    FA3     FA3    FA3     FA2     FA2   FA3     FA3     torch torch  tilelang
H100     24           FA4    FA4     FA2    torch   FA2     FA2   FA4     FA4     torch torch  tilelang
B200     -,3          torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
B200     2,23         FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
B200     4,34         FA4    FA4     FA4    FA4     torch   torch FA4     FA4     torch torch  tilelang
B200     24,234       FA4    FA4     FA4    FA4     FA2     FA2   FA4     FA4     torch torch  tilelang
RTX5090  -,3          torch  torch   torch  torch   torch   torch vanilla torch   torch torch  tilelang
RTX5090  2,23         FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
RTX5090  4,34         FA4    FA4     torch  torch   torch   torch FA4     FA4     torch torch  tilelang
RTX5090  24,234       FA2    FA2     FA2    torch   FA2     FA2   FA2     FA2     torch torch  tilelang
MI300    -,3,4,34     torch  torch   torch  torch   vanilla torch vanilla torch   torch torch  vanilla
MI300    2,23,24,234  FA2    FA2     FA2    torch   FA2     FA2   vanilla FA2     torch torch  vanilla
MPS      -,234        torch  torch   torch  torch   vanilla torch vanilla torch   torch torch  vanilla
"""
HEADER, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {key: found for gpus, sets, *found in ROWS for key in product(gpus.split(","), sets.split(","))}


def server(request):
    found = ATTENTION.route(request)
    return found.details[0][:3] if found.backend == "flash_attn" else found.backend


@pytest.mark.parametrize(("gpu", "packages"), EXPECTED)
def test_table(machine, gpu, packages):
    call = machine(gpu, **{f"fa{digit}": True for digit in packages.strip("-")}).call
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
    ("B200", {"fa4": True}, DECODE | {"page_size": 128}, "FA4 would let a NaN in an unused slot through"),
    ("A100", {"fa2": True}, {"varlen": True, "page_size": 256}, "FA2 may write outside its tensors"),
    ("B200", {"fa4": "4.0.0b3"}, {}, "FA4 4.0.0b3 is too old"),
    ("RTX5090", {"fa4": True}, {"needs_grad": True, "deterministic": True}, "FA4 has no deterministic backward"),
    ("A100", {"fa2": BROKEN}, {}, f"FA2 is installed but fails to import (ImportError: {BROKEN})"),
    ("B200", {"fa4": ModuleNotFoundError("no triton", name="triton")}, {}, "FA4 is installed but fails to import"),
]


@pytest.mark.parametrize(("gpu", "packages", "options", "reason"), REASONS, ids=[row[-1] for row in REASONS])
def test_reasons(machine, gpu, packages, options, reason):
    call = machine(gpu, **packages).call
    request = call(**options)
    assert reason in "; ".join(ATTENTION.route(request).declined["flash_attn"])
    with pytest.raises(NotImplementedError) as raised:
        ATTENTION.choose_plan(request._replace(backend="flash_attn"))
    assert reason in str(raised.value)


@pytest.mark.parametrize(
    ("gpu", "options", "reason"),
    [
        ("T4", CALLS["softcap"], "softcap is not supported"),
        ("MI300", DROPOUT, "dropout needs an NVIDIA GPU"),
        ("MPS", DROPOUT, "dropout needs an NVIDIA GPU"),
    ],
)
def test_reasons_of_torch(machine, gpu, options, reason):
    call = machine(gpu).call
    assert reason in "; ".join(ATTENTION.route(call(**options)).declined["torch"])


def test_a_broken_generation_is_skipped_and_shown(machine):
    call = machine("H100", fa2=True, fa3=OSError("libcudart.so.12: cannot open shared object file")).call
    error = "FA3 is installed but fails to import (OSError: libcudart.so.12: cannot open shared object file)"
    assert (
        str(ATTENTION.route(call())).splitlines()[0]
        == f"backend: flash_attn (FA2 2.8.3; {error}; FA4 is not installed)"
    )
    assert flash.BACKEND.unavailable() is None
    assert flash.BACKEND.details() == ["FA2 2.8.3", error, "FA4 is not installed"]


def test_a_broken_wheel_still_gets_a_fused_kernel(machine):
    call = machine("A100", fa2=BROKEN).call
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ATTENTION.choose_plan(call())[0].backend.name == "torch"


@pytest.mark.parametrize("packages", [{}, ALL], ids=["alone", "all"])
@pytest.mark.parametrize("name", ["causal", "train", "softcap", "sparse"])
def test_a_new_length_is_in_the_same_regime(machine, name, packages):
    call = machine("H100", triton=True, **packages).call
    first, second = (call(**CALLS[name], lengths=(n, n)) for n in (700, 701))
    for backend in choose(ATTENTION.backends, first, "").asked:
        assert backend.regime(first) == backend.regime(second), backend.name


def test_slower_generations_stay_unimported(machine):
    a100 = machine("A100", **ALL)
    assert isinstance(ATTENTION.choose_plan(a100.call())[0].kernel, flash.FA2)
    assert set(a100.imported) == {"flash_attn", "flash_attn.flash_attn_interface"}


@pytest.mark.parametrize("packages", [{}, {"fa2": True}, ALL], ids=["alone", "FA2", "all"])
@pytest.mark.parametrize("gpu", ["A100", "L40", "H100", "B200", "RTX5090", "MI300", "B580"])
def test_with_triton_no_call_is_left_to_a_python_loop(machine, gpu, packages):
    here = machine(gpu, triton=True, **packages)
    variants = [{}, {"sizes": (80, 80)}, {"sizes": (60, 60)}, {"sizes": (192, 128)}, {"needs_lse": True}]
    for (name, call), variant in product(COMMON_CALLS.items(), variants):
        assert here.kernel(**call | variant) not in ("vanilla", "pieces"), (name, variant)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="SDPA does not prefer cuDNN yet")
@pytest.mark.parametrize(
    ("options", "alone", "with_fa2"),
    [
        (CALLS["causal"], "flash, then cuDNN", "FA2"),
        (CALLS["train"], "flash", "FA2"),
        ({"window_left": 64}, "flash", "FA2"),
        ({"lengths": (1, 512)}, "flash", "FA2"),
        (CALLS["decode"], "triton", "FA2"),
        (CALLS["pages16"], "triton", "triton"),
        (CALLS["alibi"], "triton", "FA2"),
        ({"sizes": (60, 60), "window_left": 64}, "triton", "FA2"),
    ],
)
def test_pytorch_keeps_the_calls_that_it_takes_as_they_are(machine, options, alone, with_fa2):
    assert machine("H100", triton=True, cudnn=True).kernel(**options) == alone
    assert machine("H100", triton=True, cudnn=True, fa2=True).kernel(**options) == with_fa2


def test_a_pinned_backend_does_not_step_aside(machine):
    here = machine("H100", triton=True, fa4=True)
    assert [here.kernel(**DECODE, backend=pin) for pin in ("", "flash_attn")] == ["triton", "FA4"]
    assert here.kernel(**CALLS["alibi"], backend="torch") == "pieces"


@pytest.mark.parametrize(("capturing", "bound"), [(False, 7), (True, 20)])
def test_a_max_seqlen_on_the_device_is_read_unless_a_graph_is_being_captured(capturing, bound, monkeypatch):
    x, offsets, longest = torch.zeros(20, 1, 8), torch.tensor([0, 7, 14, 20]), torch.tensor(7)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    assert make_request(x, x, x, layout=packed_layout(offsets, offsets, longest, None)).seqlen_q == bound
