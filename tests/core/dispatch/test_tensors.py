"""Tensors that are not plain memory give the right answer or a clear error."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import bert_padding, fa3, flash_attention, flash_attn_triton, sparse
from flash_attn_compat._core.dispatch.buffers import overlaps
from flash_attn_compat.flash_attn_interface import flash_attn_unpadded_func
from flash_attn_compat.linear import chunk_gated_delta_rule

BACKENDS = ["cpu", "torch", "vanilla"]


def attention_inputs():
    tensors = {name: torch.randn(2, 9, 2, 8) for name in "qkv"} | {
        "alibi_slopes": torch.rand(2),
        "s_aux": torch.rand(2),
    }
    return fa.flash_attn_func, tensors


def append_inputs():
    tensors = {name: torch.randn(2, 9, 2, 8) for name in ("k_cache", "v_cache")}
    tensors |= {name: torch.randn(2, 1, 2, 8) for name in "qkv"} | {"cache_seqlens": torch.tensor([3, 8])}
    return fa.flash_attn_with_kvcache, tensors | {"rotary_cos": torch.rand(9, 4), "rotary_sin": torch.rand(9, 4)}


def delta_rule_inputs():
    tensors = {name: torch.randn(2, 9, 2, 8) / 4 for name in "qkv"} | {"initial_state": torch.randn(2, 2, 8, 8)}
    tensors |= {"g": -torch.rand(2, 9, 2), "beta": torch.rand(2, 9, 2)}
    return lambda **given: chunk_gated_delta_rule(**given)[0], tensors


ARGUMENTS = [(make, name) for make in (attention_inputs, append_inputs, delta_rule_inputs) for name in make()[1]]
READ_ONLY = [(make, name) for make, name in ARGUMENTS if "cache" not in name]


def negated_view(x):
    """The values of x, over memory that holds their opposites."""
    return torch.complex(x, -x).conj().imag


def copies(tensors):
    return {name: x.clone() for name, x in tensors.items()}


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize(("make", "name"), READ_ONLY)
def test_a_lazily_negated_tensor_is_read_with_its_sign(make, name, backend):
    function, plain = make()
    lazy = copies(plain) | {name: negated_view(plain[name])}
    assert_close(function(**lazy, backend=backend), function(**plain, backend=backend))
    assert_close(lazy, plain)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
@pytest.mark.parametrize("lazy", [negated_view, lambda x: torch._efficientzerotensor(x.shape)])
def test_an_append_needs_a_cache_that_holds_its_values(lazy, name):
    function, tensors = append_inputs()
    with pytest.raises(ValueError, match=f"^{name} does not hold its values in memory"):
        function(**tensors | {name: lazy(tensors[name])})


@pytest.mark.parametrize(("make", "name"), READ_ONLY)
def test_a_zero_tensor_has_no_memory_and_reads_as_zeros(make, name):
    function, tensors = make()
    got = function(**copies(tensors) | {name: torch._efficientzerotensor(tensors[name].shape)})
    assert_close(got, function(**tensors | {name: torch.zeros_like(tensors[name])}))


@pytest.mark.parametrize("lazy", [negated_view, lambda x: torch._efficientzerotensor(x.shape)])
def test_so_does_the_gradient_of_the_output(lazy):
    q = torch.randn(1, 9, 2, 8, requires_grad=True)
    dout = lazy(torch.randn_like(q))
    got, want = (torch.autograd.grad(fa.flash_attn_func(q, q, q), q, x) for x in (dout, dout + torch.zeros_like(q)))
    assert_close(got, want)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("share", [0, 0.9])
@pytest.mark.parametrize(("make", "name"), ARGUMENTS)
def test_a_freed_or_shrunk_storage_raises(make, name, share, autocast):
    function, tensors = make()
    storage = tensors[name].untyped_storage()
    storage.resize_(int(storage.nbytes() * share))
    with torch.autocast("cpu", enabled=autocast), pytest.raises(ValueError, match=f"^{name} needs .* freed or resized"):
        function(**tensors)


def fp8_inputs():
    tensors = {name: torch.randn(2, 9, 2, 8).to(torch.float8_e4m3fn) for name in ("q", "k_cache", "v_cache", "k", "v")}
    tensors |= {f"{name}_descale": torch.rand(2, 2) for name in "qkv"}
    return fa3.flash_attn_with_kvcache, tensors | {"cache_seqlens": torch.tensor(0)}


def separate_backward_inputs():
    tensors = {name: torch.randn(2, 9, 2, 8) for name in ("dout", "q", "k", "v", "out")}
    return partial(fa3._flash_attn_backward, softmax_scale=None), tensors | {"softmax_lse": torch.randn(2, 2, 9)}


def raw_gate_inputs():
    function, tensors = delta_rule_inputs()
    options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}
    return partial(function, **options), tensors | {"A_log": torch.rand(2), "dt_bias": torch.rand(2)}


# These arguments go through PyTorch's operators on their way to a kernel.
PREPARED = {
    "fp8": fp8_inputs,
    "separate backward": separate_backward_inputs,
    "raw gate": raw_gate_inputs,
    "packed": lambda: (fa.flash_attn_qkvpacked_func, {"qkv": torch.randn(2, 9, 3, 2, 8)}),
    "packed by heads": lambda: (fa3.flash_attn_qkvpacked_func, {"qkv": torch.randn(2, 9, 6, 8)}),
    "combine": lambda: (
        fa3.flash_attn_combine,
        {"out_partial": torch.randn(2, 9, 2, 8), "lse_partial": torch.randn(2, 9, 2)},
    ),
    "quantise": lambda: (fa.quantize_kv, {"x": torch.randn(9, 2, 8), "scale": torch.rand(8)}),
    "dequantise": lambda: (fa.dequantize_kv, {"stored": torch.ones(9, 2, 8).char(), "scale": torch.rand(8)}),
    "top blocks": lambda: (
        partial(sparse.topk_block_indices, topk=2, block_size=4),
        {name: torch.randn(9, 2, 8) for name in "qk"} | {f"cu_seqlens_{name}": torch.tensor([0, 9]) for name in "qk"},
    ),
    "prepare blocks": lambda: (sparse.prepare_blocks, {"blocks": torch.ones(1, 1, 2, 2).bool()}),
    "unpad": lambda: (
        bert_padding.unpad_input,
        {"hidden_states": torch.ones(2, 9), "attention_mask": torch.ones(2, 9)},
    ),
    "pad": lambda: (
        partial(bert_padding.pad_input, batch=2, seqlen=9),
        {"hidden_states": torch.ones(3, 8), "indices": torch.arange(3)},
    ),
    "padding mask": lambda: (
        flash_attention.FlashAttention(),
        {"qkv": torch.randn(2, 9, 3, 2, 8), "key_padding_mask": torch.ones(2, 9).bool()},
    ),
    "causal from the start": lambda: (
        partial(flash_attn_unpadded_func, max_seqlen_q=9, max_seqlen_k=9, dropout_p=0.0, causal=True),
        {name: torch.randn(9, 2, 8) for name in "qkv"}
        | {"cu_seqlens_q": torch.tensor([0, 4, 9]), "cu_seqlens_k": torch.tensor([0, 6, 9])},
    ),
    "bias": lambda: (
        flash_attn_triton.flash_attn_kvpacked_func,
        {"q": torch.randn(2, 9, 2, 8), "kv": torch.randn(2, 9, 2, 2, 8), "bias": torch.randn(1, 1, 9, 9)},
    ),
}


@pytest.mark.parametrize(("call", "name"), [(call, name) for call, make in PREPARED.items() for name in make()[1]])
def test_a_freed_storage_raises_before_pytorch_reads_it(call, name):
    function, tensors = PREPARED[call]()
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* freed or resized"):
        function(**tensors)


@pytest.mark.parametrize(("make", "name"), READ_ONLY)
def test_a_freed_storage_raises_under_a_negated_view(make, name):
    function, tensors = make()
    tensors[name] = negated_view(tensors[name])
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* freed or resized"):
        function(**tensors)


@pytest.mark.parametrize("name", ["k", "out"])
def test_a_storage_that_is_freed_before_the_backward_pass_raises(name):
    q, k = torch.randn(1, 9, 2, 8, requires_grad=True), torch.randn(1, 9, 2, 8)
    out = fa.flash_attn_func(q, k, q)
    dout = torch.ones_like(out)
    {"k": k, "out": out}[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} needs .* freed or resized"):
        out.backward(dout)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
    ids=["sparse", "mkldnn", "nested", "jagged"],
)
def test_other_layouts_raise(name, convert):
    function, tensors = attention_inputs()
    with pytest.raises(TypeError, match=f"^{name} .* it must be a dense tensor"):
        function(**tensors | {name: convert(tensors[name])})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("training", [False, True])
def test_slopes_that_are_a_parameter_are_a_constant(backend, training):
    function, tensors = attention_inputs()
    tensors["q"].requires_grad_(training)
    got = function(**tensors | {"alibi_slopes": torch.nn.Parameter(tensors["alibi_slopes"])}, backend=backend)
    assert torch.equal(got, function(**tensors, backend=backend)) and got.requires_grad == training


@pytest.mark.parametrize("share", [torch.detach, torch.from_dlpack, lambda x: torch.from_numpy(x.numpy())])
def test_overlap_is_exact(share):
    buffer = torch.arange(6 * 8 * 4).view(6, 8, 4)
    views = [buffer[:3], buffer[3:], buffer[:, ::2], buffer[:, 1::2], buffer[..., :1], buffer[2:4, :, 3:], buffer[:0]]
    for a in views:
        for b in views:
            assert any(overlaps({"a": a}, {"b": share(b)})) == bool(
                set(a.flatten().tolist()) & set(b.flatten().tolist())
            )
    assert not any(overlaps({"a": buffer, "b": buffer.clone()}))
