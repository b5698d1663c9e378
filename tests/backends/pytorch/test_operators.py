"""Which of PyTorch's operators a call reaches, and in what form."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import flash_attn_compat as fa
from flash_attn_compat._backends.common import sdpa
from flash_attn_compat._backends.pytorch import attention as pytorch
from flash_attn_compat._backends.pytorch import cudnn
from flash_attn_compat._core.attention.arguments import make_request
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._tools.diagnostics import self_test
from tests.support import torch_stand_ins as stand_ins
from tests.support.attention import CASES, Case, prepare, run

HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
FLASH = "flash" if torch.__version__ >= "2.7" else "efficient"  # the backend leaves out torch 2.6's flash operator
needs_flash = pytest.mark.skipif(FLASH != "flash", reason="the efficient operator has no GQA, windows or pages")
needs_cudnn = pytest.mark.skipif(torch.__version__ < "2.9", reason="SDPA does not prefer cuDNN")


def call(case, dtype, backward=False, **options):
    made, kwargs = prepare(case, dtype, backward=backward, lse=False)
    out = made.fn(**kwargs, **options, backend="torch")
    if backward:
        out.backward(torch.ones_like(out))
    return kwargs


@pytest.mark.parametrize(
    ("machine", "dtype", "case", "options", "operator", "operator_dtype"),
    [
        pytest.param("a100", BF16, CASES["varlen-window"], {}, "flash", BF16, marks=needs_flash),
        ("h100", HALF, CASES["head-dim-v-smaller"], {}, FLASH, HALF),
        ("h100", BF16, CASES["mqa"], {}, FLASH, BF16),
        ("h100", BF16, CASES["one-query"], {}, FLASH, BF16),
        ("h100", BF16, CASES["mqa"], {"deterministic": True}, "efficient", BF16),
        ("rocm", BF16, CASES["mqa"], {}, "sdpa", BF16),
        ("xpu", BF16, CASES["head-dim-80"], {}, "sdpa", BF16),
        ("a100", BF16, CASES["head-dim-256"], {}, FLASH, BF16),
        ("rtx4090", BF16, CASES["head-dim-256"], {}, "efficient", BF16),
        ("a100", BF16, CASES["head-dim-320"], {}, "efficient", BF16),
        ("a100", FLOAT, CASES["varlen-causal"], {}, "efficient", FLOAT),
        ("a100", BF16, Case(), {"deterministic": True}, "efficient", BF16),
        ("a100", BF16, CASES["alibi"], {}, "efficient", FLOAT),
        ("windows", BF16, Case(), {}, "efficient", BF16),
        ("v100", HALF, CASES["varlen-uneven-causal"], {}, "efficient", HALF),
        ("t4", BF16, Case(), {}, "efficient", FLOAT),
        ("rocm", BF16, CASES["causal-more-queries"], {}, "efficient", BF16),
    ],
    indirect=["machine"],
)
def test_one_launch_of_the_best_operator(machine, dtype, case, options, operator, operator_dtype):
    call(case, dtype, backward=True, **options)
    launched = [(name, q.dtype) for name, q, _, _ in stand_ins.calls]
    assert launched == [(f"{operator}_forward", operator_dtype), (f"{operator}_backward", operator_dtype)]


@pytest.mark.parametrize(
    ("machine", "name"),
    [
        *(
            pytest.param("a100", name, marks=needs_flash)
            for name in ("gqa", "strides-heads_first", "varlen", "decode-rows", "decode-pages-256")
        ),
        ("a100", "plain"),
        ("t4", "plain"),
    ],
    indirect=["machine"],
)
def test_inputs_are_not_copied(machine, name):
    given = list(call(CASES[name], HALF).values())[:3]
    ((_, *received),) = stand_ins.calls
    assert [x.data_ptr() for x in received] == [x.data_ptr() for x in given]


@needs_cudnn
@pytest.mark.parametrize("machine", ["h100"], indirect=True)
def test_only_a_shape_that_keeps_coming_back_goes_to_cudnn(machine, monkeypatch):
    monkeypatch.setattr(cudnn, "PAYS_OFF", 2 * 4 * 20 * 20 * 64)
    for length in 20, 21, 20, 22, 23, 20, 24:
        call(Case(lengths=((length, length),), heads=(1, 1)), BF16, backward=True)
    assert [q.shape[1:3] for name, q, _, _ in stand_ins.calls if "cudnn" in name] == [(1, 20)] * 2


@needs_cudnn
@pytest.mark.parametrize("machine", ["h100"], indirect=True)
def test_a_later_sdpa_kernel_changes_the_plan(machine):
    x = torch.zeros(1, 9, 1, 64).half()
    for setting, title, name in [
        (nullcontext, "flash, then cuDNN", "flash"),
        (partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION), "cuDNN", "cudnn"),
    ]:
        with setting():
            assert fa.explain(fa.flash_attn_func, x, x, x, backend="torch").details == (title,)
            fa.flash_attn_func(x, x, x, backend="torch")
        assert stand_ins.calls[-1][0] == f"{name}_forward"


@pytest.mark.parametrize("machine", ["a100"], indirect=True)
def test_a_new_length_needs_no_new_plan(machine):
    requests = [make_request(*torch.zeros(3, 1, n, 1, 64).half(), backend="torch") for n in (20, 21)]
    assert ATTENTION.plan(requests[0]) is ATTENTION.plan(requests[1])


@pytest.mark.parametrize("machine", ["rocm"], indirect=True)
def test_rocm_declines_a_deterministic_backward_pass_before_the_forward_one(machine):
    with pytest.raises(NotImplementedError, match="deterministic"):
        call(CASES["deterministic"], BF16, backward=True)
    assert not stand_ins.calls
    run(CASES["deterministic"], "torch", BF16, backward=False, may_decline=False)


@pytest.mark.parametrize("machine", ["t4"], indirect=True)
def test_decoding_does_not_repeat_the_cache_for_each_head(machine):
    kwargs = call(CASES["decode"], HALF)
    assert stand_ins.calls[0][2].data_ptr() == kwargs["k_cache"].data_ptr()


@pytest.mark.parametrize("machine", ["a100", "t4"], indirect=True)
def test_a_wide_block_table_is_not_gathered_whole(machine):
    q, cache = torch.randn(2, 1, 1, 8).half(), torch.randn(3, 16, 1, 8).half()
    table, lengths = torch.zeros(2, 10_000, dtype=torch.int32), torch.tensor([5, 20])
    fa.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, block_table=table, backend="torch")
    assert [k.shape[1] for _, _, k, _ in stand_ins.calls] == [5, 20]


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("item", "tolist", "cpu", "numpy", "nonzero", "__int__", "__bool__", "__index__")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("machine", ["a100", "t4"], indirect=True)
@pytest.mark.parametrize("name", ["sinks", "varlen-uneven-sinks", "varlen-pages-16", "decode-rows", "decode-pages-5"])
def test_nvidia_reads_nothing_on_the_host(machine, name):
    made, kwargs = prepare(CASES[name], HALF)
    with NoHostReads():
        made.fn(**kwargs, backend="torch")
    assert len(stand_ins.calls) == 1


@pytest.mark.parametrize("machine", ["a100", "t4"], indirect=True)
def test_backward_meets_the_dropout_mask_of_the_forward_pass(machine):
    q, k = torch.randn(2, 1, 32, 1, 32).half()
    v = torch.eye(32).half()[None, :, None].requires_grad_()
    weights = fa.flash_attn_func(q, k, v, dropout_p=0.5, backend="torch")
    assert 0.4 < (weights == 0).float().mean() < 0.6
    weights.backward(v.detach())
    torch.testing.assert_close(v.grad[0, :, 0], weights[0, :, 0].T)


@pytest.mark.parametrize("machine", ["a100", "t4"], indirect=True)
def test_the_self_test_follows_an_operator_that_draws_its_own_dropout(machine):
    (item,) = self_test.items([torch.device("cpu")], ["torch"], ["dropout"], ["float16"])
    assert self_test.run(item).status == "ok"
    assert stand_ins.calls[-1][0].endswith("backward")


class Shapes(TorchDispatchMode):
    """Runs PyTorch's own meta kernel beside each stand-in."""

    compared = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        # The meta kernel of _efficient_attention_backward lacks the schema's `out`, so no call can bind to it.
        if "_attention" in func.__name__ and "efficient_attention_backward" not in func.__name__:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            for ours, theirs in zip(tree_leaves(result)[:3], tree_leaves(func(*args, **kwargs)), strict=False):
                assert ours is None or (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            self.compared += 1
        return result


@pytest.mark.parametrize("machine", ["a100", "t4", "h100"], indirect=True)
@pytest.mark.parametrize("name", ["gqa", "head-dim-7", "alibi", "varlen-uneven-causal", "varlen-pages-256"])
def test_calls_pass_the_real_meta_kernels(machine, name, monkeypatch):
    monkeypatch.setattr(cudnn, "PAYS_OFF", 0)
    made, kwargs = prepare(CASES[name], HALF, lse=False)
    options = {key: x for key, x in kwargs.items() if key not in made.tensors}
    request = make_request(*(kwargs[key] for key in made.tensors), **options, backend="torch")
    request = request._replace(needs_grad=CASES[name].differentiable)
    kernel = ATTENTION.plan(request).kernel
    with Shapes() as shapes:
        out, lse, _ = kernel.forward(request)
        if request.options.needs_grad:
            kernel.backward(request, out, lse, out)
    assert shapes.compared


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_a_window_needs_no_quadratic_mask():
    x = torch.randn(1, 8192, 1, 8)
    request = make_request(x, x, x, window_size=(64, 0), backend="torch")._replace(needs_grad=True)
    kernel = ATTENTION.plan(request).kernel
    with Largest() as largest:
        out, lse, _ = kernel.forward(request)
        kernel.backward(request, out, lse, out)
    assert largest.elements == x.numel()


@pytest.mark.parametrize(
    ("machine", "case", "backward", "reason"),
    [
        ("a100", CASES["softcap"], False, "softcap is not supported"),
        ("cpu", CASES["dropout"], False, "dropout needs an NVIDIA GPU"),
        ("t4", replace(CASES["varlen"], dropout=0.1), False, "dropout needs an NVIDIA GPU"),
        ("other", Case(), True, "the backward pass needs an LSE"),
        ("other", CASES["sinks"], False, "s_aux needs an LSE"),
    ],
    indirect=["machine"],
)
def test_refusals(machine, case, backward, reason):
    with pytest.raises(NotImplementedError, match=reason):
        call(case, HALF, backward)


def test_devices_are_told_apart(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, device.index))
    assert pytorch.hardware(torch.device("cuda:5"), 64)[:2] == ("nvidia", (7, 5))
    assert [pytorch.hardware(torch.device(name), 64).family for name in ("cpu", "mps")] == ["cpu", "mps"]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, device: torch.zeros(shape, dtype=dtype))
    assert pytorch.hardware(torch.device("cuda"), 64).family == "other"  # this build has no efficient kernel


def test_sdpa_is_asked_about_tensors_like_the_calls(monkeypatch):
    q, k = torch.zeros(2, 40, 4, 64), torch.zeros(2, 40, 2, 64)
    facts = ATTENTION.facts(make_request(q, k, k, causal=True)._replace(needs_grad=True))
    if not torch.version.cuda:  # a CUDA build asks the driver
        assert sdpa.preferred_kernel(facts) is None and not sdpa.has_flash_kernel(facts)
    asked = []
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda params: not asked.append(params))
    assert isinstance(sdpa.preferred_kernel(facts), SDPBackend)
    (params,) = asked
    assert (params.query.shape, params.key.shape) == ((2, 4, 40, 64), (2, 2, 40, 64))
    assert params.is_causal and params.enable_gqa and params.query.requires_grad


@pytest.mark.parametrize(
    ("machine", "missing", "left"),
    [
        ("h100", ("cudnn",), FLASH),
        ("h100", ("cudnn", "_flash_attention_backward"), "efficient"),
        ("h100", ("attention",), "SDPA"),
        ("rocm", ("flash",), "efficient"),
        ("cpu", ("for_cpu",), "SDPA"),
    ],
    indirect=["machine"],
)
def test_a_release_without_an_operator_takes_the_next_way(machine, missing, left, monkeypatch):
    aten = torch.ops.aten

    class Without:
        def __getattr__(self, name):
            if any(part in name for part in missing):
                raise AttributeError(name)
            return getattr(aten, name)

    monkeypatch.setattr(torch.ops, "aten", Without())
    made, kwargs = prepare(CASES["mqa"], HALF, lse=False)
    assert fa.explain(made.fn, **kwargs, backend="torch").details == (left,)
    run(CASES["mqa"], "torch", HALF, backward=False, lse=False, may_decline=False)
