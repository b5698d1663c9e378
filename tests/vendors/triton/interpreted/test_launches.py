"""What the conformance suite cannot see. The interpreter checks each access, and that no two programs race."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import flash_attn_compat as fa
from flash_attn_compat._backends.triton.kernels.tensors import as_tokens
from flash_attn_compat._backends.triton.launch import Launcher
from flash_attn_compat._backends.triton.toolchain import Gpu
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat._core.dispatch.fields import flat
from tests.support.attention import CASES, Case, prepare, run
from tests.vendors.triton.on_cpu import pretend

CPU = torch.device("cpu")
RAGGED = Case("varlen", ((5, 20), (30, 9), (1, 40)), heads=(2, 1), head_dim=16, causal=True)
CACHED = Case("cache", ((1, 70), (1, 9)), heads=(2, 1), head_dim=16, batch_idx=True, leftpad=True)
PAGED = replace(CACHED, page_size=5, quantized="int8")
MASKED = replace(RAGGED, attn_mask="bqk", attn_bias="hqk", key_ranges="spans", tree="one", sparse="mask")


def forward_request(case):
    """As the kernel gets it, without the checks that the core makes on a CPU."""
    _, kwargs = prepare(case, torch.float16)
    names = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}
    fields = {names.get(name, name): x for name, x in kwargs.items() if torch.is_tensor(x)}
    return Request.of(**fields, window_right=0 if case.causal else -1, block_q=32, block_k=32, needs_bias_grad=True)


def wrong_values(x):
    """Negative, too large, in the wrong order, and beyond 32 bits."""
    yield from (torch.full_like(x, value) for value in (-(2**31), 2**31 - 1))
    yield torch.randint_like(x, -50, 200)
    yield x.long() * 2**33 + 3


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(
    ("case", "field"),
    [
        *((RAGGED, field) for field in ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")),
        *((CACHED, field) for field in ("seqused_k", "cache_leftpad", "cache_batch_idx")),
        *((PAGED, field) for field in ("seqused_k", "cache_leftpad", "cache_batch_idx", "block_table")),
        (replace(RAGGED, page_size=5), "cu_seqlens_k"),
        *((MASKED, field) for field in ("key_ranges", "cu_seqlens_q", "cu_seqlens_k")),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.layout}-{value.page_size}",
)
def test_wrong_indices_stay_inside_the_tensors(case, field, interpret):
    interpreter, request, kernel = interpret(), forward_request(case), Launcher(CPU)
    interpreter.allows_races = field.startswith("cu_seqlens")
    given = flat(request)[field]
    for values in wrong_values(torch.zeros(request.batch, dtype=torch.int32) if given is None else given):
        wrong = request._replace(**{field: values})
        out, lse, _ = kernel.forward(wrong)
        if case.differentiable:
            kernel.backward(wrong, out, lse, out)
    assert len(interpreter.launched) >= 4


def test_the_interpreter_notices_an_access_outside_a_tensor(interpret, monkeypatch):
    interpret()
    request = forward_request(replace(CACHED, batch_idx=False))._replace(seqused_k=torch.tensor([200, 200]))
    monkeypatch.setattr(Request, "capacity", 200)
    with pytest.raises(Exception, match="outside its tensors"):
        Launcher(CPU).forward(request)


@pytest.mark.parametrize("axis", range(4))
def test_addresses_have_64_bits(axis, interpret, tmp_path):
    """The last row, token, head or channel lies past element 2**31, in a sparse file."""
    interpret()
    shape, strides = (3, 3, 3, 3), [27, 9, 3, 1]
    strides[axis] = 2**30 + 81
    far = torch.from_file(str(tmp_path / "far"), shared=True, size=2**31 + 512, dtype=torch.float16)
    far, near = far.as_strided(shape, strides), torch.randn(shape).half()
    far.copy_(near)
    assert torch.equal(*(fa.flash_attn_func(x, x, x, backend="triton") for x in (far, near)))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"], ids=["from its bits", "converted"])
def test_every_fp8_value(arch, interpret):
    interpret(arch)
    stored = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(1, 1, 1, 256)
    q, one = torch.zeros(1, 1, 1, 256).half(), torch.ones(())
    out = fa.flash_attn_func(q, q, stored, v_scale=one, backend="triton")
    checked = ~stored.float().isnan() | (arch == "sm_80")  # the interpreter's own conversion has no NaN
    torch.testing.assert_close(out[checked], stored.half()[checked], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("processors", "num_splits", "splits"), [(1, 0, 1), (100, 0, 4), (100, 1, 1), (100, 3, 3)])
def test_keys_are_split_to_fill_the_gpu(processors, num_splits, splits, interpret):
    interpreter = interpret(processors=processors)
    case = Case("cache", ((1, 1000), (1, 0), (1, 3)), heads=(2, 1), head_dim=16, sinks=True, num_splits=num_splits)
    run(case, "triton", torch.float16, may_decline=False)
    assert interpreter.launched == [("attend", (3, splits))] + [("merge", (6, 1))] * (splits > 1)


def test_a_ragged_batch_launches_for_its_tokens_and_not_for_its_longest_sequence(interpret):
    interpreter = interpret(processors=1)
    run(Case("varlen", ((500, 9), *[(1, 9)] * 10), heads=(1, 1), head_dim=16), "triton", torch.float16, backward=False)
    assert interpreter.launched == [("attend", (510 // 128 + 12, 1))]


@pytest.mark.parametrize("lead", [1, 64, 70])
def test_tokens_before_the_first_offset_are_padding(lead, interpret):
    interpret()
    offsets = torch.tensor([lead, lead + 20, lead + 50], dtype=torch.int32)
    inputs = [torch.randn(lead + 53, heads, 16).half() for heads in (2, 1, 1)]
    inputs = [x.index_fill(0, torch.arange(lead), torch.nan).requires_grad_() for x in inputs]
    results = []
    for backend in "triton", "vanilla":
        out = fa.flash_attn_varlen_func(*inputs, offsets, offsets, 30, 30, causal=True, backend=backend)
        results.append([out, *torch.autograd.grad(out, inputs, inputs[0])])
    torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)


def test_the_backward_pass_takes_an_lse_over_more_keys(interpret):
    """As ring attention calls it."""
    interpret()
    q, k, v, dout = torch.randn(4, 1, 40, 2, 16)
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True, backend="vanilla")
    request = Request.of(q, k[:, :25], v[:, :25], softmax_scale=0.25)
    got = Launcher(CPU).backward(request, out, lse, dout)
    leaves = [x.clone().requires_grad_() for x in (k, v)]
    for found, whole in zip(got[1:3], torch.autograd.grad(fa.flash_attn_func(q, *leaves), leaves, dout), strict=True):
        torch.testing.assert_close(found, whole[:, :25])


@pytest.mark.parametrize("softcap", [1e4, 1e18])
def test_a_wide_softcap_changes_nothing(softcap, interpret):
    interpret()
    q, k, v = torch.randn(3, 1, 20, 1, 16)
    torch.testing.assert_close(*(fa.flash_attn_func(q, k, v, softcap=cap, backend="triton") for cap in (softcap, 0)))


@pytest.mark.parametrize("name", ["varlen-pages-16", "decode-int4-token-pages", "varlen-everything"])
def test_a_repeated_call_only_allocates(name, monkeypatch):
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            called.add(function.__name__)
            return function(*arguments, **options or {})

    pretend(monkeypatch, Gpu("sm_80", 99), lambda *arguments: lambda tensors: None)
    called, request, kernel = set(), forward_request(replace(CASES[name], strides="sliced")), Launcher(CPU)
    for mode in nullcontext(), Recorder():
        with mode:
            out, lse, _ = kernel.forward(request)
            if CASES[name].differentiable:
                kernel.backward(request, out, lse, out)
    assert called - {"__get__", "stride", "data_ptr", "numel"} == {"new_empty"}


@pytest.mark.parametrize(("head_dim", "start", "unit"), [(128, 0, 8), (72, 0, 8), (20, 0, 4), (8, 1, 1)])
def test_the_compiler_is_promised_only_the_alignment_that_holds(head_dim, start, unit):
    assert as_tokens(torch.zeros(2, 5, 3, start + head_dim).half()[..., start:]).unit.value == unit
