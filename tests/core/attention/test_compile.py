import io

import pytest
import torch
import torch._inductor.config
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn_compat as fa
from flash_attn_compat import cute, fa3, flash_attn_triton, vllm
from flash_attn_compat.layers.rotary import apply_rotary_emb
from tests.support.training_calls import CALLS, dense, observe, packed


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Wrapped(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def check_one_graph_serves_every_length(call, backend):
    compiled = torch.compile(call.fn, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in (19, "default"), (23, "fail_on_recompile"), (140, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            got = observe(compiled, call.inputs(length, True))
        assert_close(got, observe(call.fn, call.inputs(length, True)))


@pytest.mark.parametrize("name", CALLS)
def test_compile(name):
    # Dynamo would trace each call twice: once more on finding that an operator takes its floats as constants.
    with torch._dynamo.config.patch(specialize_float=True):
        check_one_graph_serves_every_length(CALLS[name], "aot_eager")


def test_options_may_be_symbolic_integers():
    q, options = torch.randn(2, 5, 3, 8), {"dropout_p": 0, "causal": 1, "softcap": 30}
    compiled = torch.compile(fa.flash_attn_func, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(q, q, q, **options), fa.flash_attn_func(q, q, q, **options))


WITH_A_PARAMETER = {
    "descale": lambda q, p: fa3.flash_attn_func(q, q, q, k_descale=p),
    "learnable sink": lambda q, p: cute.flash_attn_func(q, q, q, learnable_sink=p)[0],
    "bias": lambda q, p: flash_attn_triton.flash_attn_func(q, q, q, p[None, :, None, None] * q[:, None, None, :, 0, 0]),
    "calibrated scale": lambda q, p: fa.dequantize_kv(*fa.quantize_kv(q, scale=p[:, None])),
    "fitted scale": lambda q, p: fa.dequantize_kv(*fa.quantize_kv(q * p[:, None])),
}


@pytest.mark.parametrize("name", WITH_A_PARAMETER)
@torch.no_grad()
def test_the_constant_size_of_a_parameter_matches_a_symbolic_one(name):
    q, parameter, fn = torch.randn(2, 5, 3, 8), torch.nn.Parameter(torch.rand(3)), WITH_A_PARAMETER[name]
    assert_close(torch.compile(fn, fullgraph=True, dynamic=True, backend="eager")(q, parameter), fn(q, parameter))


@pytest.mark.parametrize("name", ["varlen", "kvcache"])
def test_inductor(name):
    with torch._inductor.config.patch(force_disable_caches=True):  # their keys do not cover our operators' rules
        check_one_graph_serves_every_length(CALLS[name], "inductor")


@pytest.mark.parametrize("name", CALLS)
def test_export(name):
    call = CALLS[name]
    program = torch.export.export(Wrapped(call.fn), tuple(call.inputs(19, True)))
    assert_close(observe(program.module(), call.inputs(19, True)), observe(call.fn, call.inputs(19, True)))


def test_a_saved_program_takes_new_lengths_and_gives_gradients_that_its_example_did_not_ask_for():
    def fn(q, k, v, cu):
        return fa.flash_attn_varlen_func(q, k, v, cu, cu, q.shape[0], q.shape[0], causal=True)

    tokens = {0: torch.export.Dim("tokens", max=2**20)}
    program = torch.export.export(Wrapped(fn), packed(19)[:4], dynamic_shapes=[(tokens, tokens, tokens, None)])
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    inputs = CALLS["varlen"].inputs(40, True)[:4]
    assert_close(observe(torch.export.load(file).module(), inputs), observe(fn, inputs))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    """Checks each operator with the arguments that the function really gives it, backward included."""
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if op.namespace == "flash_attn_compat":
                grad = CALLS[name].differentiable and op is torch.ops.flash_attn_compat.forward.default
                copies = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
                seen[op] = [x.requires_grad_() if grad and index < 3 else x for index, x in enumerate(copies)]
            return op(*args, **kwargs or {})

    with Recorder():
        observe(CALLS[name].fn, CALLS[name].inputs(19, True))
    assert seen or name == "fa3-combine"  # which is plain PyTorch
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if name != "fa3-fp8":  # the schema check compares the inputs with allclose, which has no fp8 kernel
        checks.append("test_schema")
    for op, args in seen.items():
        torch.library.opcheck(op, args, test_utils=checks)


def test_two_dropout_calls_in_one_graph_differ():
    def twice(q, k, v):
        return fa.flash_attn_func(q, k, v, 0.5), fa.flash_attn_func(q, k, v, 0.5)

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    inputs = CALLS["dense"].inputs(19, True)
    (first, second), *_ = observe(compiled, inputs)
    assert not torch.equal(first, second)
    assert not torch.equal(first, compiled(*inputs)[0])
    assert torch.equal(first, observe(compiled, inputs)[0][0])


def test_one_tensor_as_q_k_and_v():
    def fn(x):
        return fa.flash_attn_func(x, x, x, causal=True)

    inputs = CALLS["dense"].inputs(19, True)[:1]
    assert_close(observe(torch.compile(fn, fullgraph=True, backend="aot_eager"), inputs), observe(fn, inputs))


def test_a_compiled_call_follows_the_pin_and_checks_its_input():
    compiled = torch.compile(CALLS["varlen"].fn, fullgraph=True, backend="aot_eager")
    q, k, v, cu, longest = packed(19)
    compiled(q, k, v, cu, longest)
    with pytest.raises(ValueError, match="offsets must not exceed the 19 tokens"):
        compiled(q, k, v, cu * 2, longest)
    with fa.use_backend("npu"), pytest.raises(NotImplementedError, match="pinned backend declines"):
        compiled(q, k, v, cu, longest)


def test_meta_tensors_give_shapes():
    out, lse, _ = fa.flash_attn_func(*(x.to("meta") for x in dense(19)), return_attn_probs=True)
    assert (out.shape, lse.shape, out.device.type) == ((3, 19, 6, 16), (3, 6, 19), "meta")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["kvpacked", "qkvpacked", "sparse", "fa3", "varlen", "vllm", "varlen-qkvpacked"])
def test_a_jit_trace_passes_its_own_check_and_takes_longer_input(name):
    call = CALLS[name]
    example, longer = call.inputs(19, True), call.inputs(90, True)
    tensors = sum(map(torch.is_tensor, example))  # max_seqlen is a constant of the trace
    traced = torch.jit.trace(lambda *inputs: call.fn(*inputs, *example[tensors:]), example[:tensors])
    assert_close(observe(traced, longer[:tensors])[:2], observe(call.fn, longer)[:2])


@pytest.mark.parametrize(
    ("layout", "compiler"), [("interleaved", "inductor"), ("side by side", "aot_eager"), ("transposed", "aot_eager")]
)
def test_each_layer_of_one_pool_appends_to_its_own_cache(layout, compiler):
    pool, lengths = torch.zeros(3, 2, 1, 16, 2, 8), torch.zeros(1, dtype=torch.int32)  # layer, k or v, row, slot, ...
    order = {"interleaved": (1, 3), "side by side": (0, 0), "transposed": (3, 4)}[layout]
    pool = pool.transpose(*order).contiguous().transpose(*order)

    @torch.compile(backend=compiler, fullgraph=True)
    def step(x, k_cache, v_cache):
        return fa.flash_attn_with_kvcache(x, k_cache, v_cache, x, -x, cache_seqlens=lengths)

    torch.compiler.reset()
    for layer in range(3):
        step(torch.full((1, 1, 2, 8), layer + 1.0), *pool[layer])
    assert pool[:, :, 0, 0, 0, 0].tolist() == [[1, -1], [2, -2], [3, -3]]


@pytest.mark.parametrize("write", ["out", "rotary"])
def test_each_layer_of_one_pool_is_written_to_in_its_own_place(write):
    offsets, (cos, sin), pool = torch.tensor([0, 4]), torch.randn(2, 4, 4), torch.randn(2, 4, 2, 2, 8)

    def step(first, second):
        if write == "out":
            return vllm.flash_attn_varlen_func(second, second, second, 4, offsets, 4, offsets, out=first) * 1
        return apply_rotary_emb(first, cos, sin, inplace=True, cu_seqlens=offsets) + second

    expected, compiled = pool.clone(), torch.compile(step, backend="aot_eager", fullgraph=True)
    for layer in range(2):
        assert_close(compiled(*pool[layer].unbind(1)), step(*expected[layer].unbind(1)))
    assert_close(pool, expected)
