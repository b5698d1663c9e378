"""The private names give what the public functions give."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat import fa3
from flash_attn_compat import flash_attn_interface as fa2
from tests.support.formulas import assert_same, leaves

CU, SLOPES = torch.tensor([0, 5, 10], dtype=torch.int32), torch.tensor([0.5, 0.1])
LENGTHS = CU, CU, 5, 5
OPTIONS = {"softmax_scale": 0.3, "causal": True, "window_size": (2, 0), "softcap": 1.5, "alibi_slopes": SLOPES}


@pytest.fixture
def call():
    """(q, k, v, out, dout, gradients) with OPTIONS."""
    inputs = leaves(*[(2, 5, 2, 8)] * 3, dtype=torch.float32)
    out, dout = fa2.flash_attn_func(*inputs, **OPTIONS), torch.randn(2, 5, 2, 8)
    return *(x.detach() for x in (*inputs, out)), dout, list(torch.autograd.grad(out, inputs, dout))


@pytest.mark.parametrize(
    ("release", "given", "taken"),
    [
        ("2.0", (), 2),
        ("2.3", ((2, 0),), 3),
        ("2.4", ((2, 0), None, False), 3),
        ("2.6", ((2, 0), 1.5, SLOPES, False), 5),
        ("2.8", ((2, 0), 1.5, SLOPES, False), 5),
    ],
)
def test_apply_in_each_release(release, given, taken):
    (qkv,) = leaves((2, 5, 3, 2, 8))
    expected = fa2.flash_attn_qkvpacked_func(qkv, **dict(list(OPTIONS.items())[:taken]))
    options, last = (0.0, 0.3, True, *given, False), (True,) * (release == "2.8")
    table, packed = (None,) * (release >= "2.6"), qkv.flatten(0, 1)
    for actual in [
        fa2.FlashAttnQKVPackedFunc.apply(qkv, *options, *last),
        fa2.FlashAttnKVPackedFunc.apply(qkv[:, :, 0], qkv[:, :, 1:], *options, *last),
        fa2.FlashAttnFunc.apply(*qkv.unbind(2), *options, *last),
        fa2.FlashAttnVarlenQKVPackedFunc.apply(packed, CU, 5, *options, *last),
        fa2.FlashAttnVarlenKVPackedFunc.apply(packed[:, 0], packed[:, 1:], *LENGTHS, *options, *last),
        fa2.FlashAttnVarlenFunc.apply(*packed.unbind(1), *LENGTHS, *options, *table, *last),
    ]:
        assert_same(actual.view_as(expected), expected, [qkv])


def test_apply_in_fa3():
    qkv = torch.randn(2, 5, 3, 2, 8)
    expected = fa3.flash_attn_qkvpacked_func(qkv, 0.3, True)
    assert_close(fa3.FlashAttnQKVPackedFunc.apply(qkv, 0.3, True), expected)
    assert_close(fa3.FlashAttnFunc.apply(*qkv.unbind(2), 0.3, True), expected)
    actual = fa3.FlashAttnVarlenFunc.apply(*qkv.flatten(0, 1).unbind(1), CU, CU, None, None, 5, 5, 0.3, True)
    assert_close(actual, expected.flatten(0, 1))


def test_a_subclass_runs_its_own_passes_and_cannot_inherit_ours():
    class Doubles(fa2.FlashAttnFunc):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    out = Doubles.apply(torch.ones(1, requires_grad=True))
    assert out == 2
    with pytest.raises(NotImplementedError, match="no backward"):
        out.backward()


def test_the_extension(call):
    q, k, v, out, dout, gradients = call
    gpu, buffer, mask = fa2.flash_attn_gpu, torch.empty_like(q), (True, 2, 0, 1.5)
    _, lse, _, rng = gpu.fwd(q, k, v, buffer, SLOPES, 0.0, 0.3, *mask, False, None)
    assert_close(buffer, out)
    assert_close(
        gpu.bwd(dout, q, k, v, out, lse, *[None] * 3, SLOPES, 0.0, 0.3, *mask, False, None, rng)[:3], gradients
    )
    assert_close(gpu.fwd_kvcache(q, k, v, *[None] * 8, SLOPES, None, 0.3, *mask, True, 0), [out, lse])

    dout, q, k, v, out, *gradients = (x.flatten(0, 1) for x in (dout, q, k, v, out, *gradients))
    options = SLOPES, 5, 5, 0.0, 0.3, False, *mask, False
    actual, lse, _, rng = gpu.varlen_fwd(q, k, v, None, CU, CU, None, None, None, *options, None)
    assert_close(actual, out)
    assert_close(gpu.varlen_bwd(dout, q, k, v, out, lse, *[None] * 3, CU, CU, *options, None, rng)[:3], gradients)
    with pytest.raises(NotImplementedError, match="generator"):
        gpu.varlen_fwd(q, k, v, None, CU, CU, None, None, None, *options, torch.Generator())


@pytest.mark.parametrize("zero_tensors", [False, True])
def test_the_extension_keeps_the_rows_outside_the_offsets_unless_told_to_zero_them(zero_tensors):
    x, offsets, buffers = torch.randn(6, 2, 8), torch.tensor([1, 4]), torch.full((4, 6, 2, 8), 7.0)
    gpu, options = fa2.flash_attn_gpu, (None, 3, 3, 0.0, 0.3, zero_tensors, False, -1, -1, 0.0, False, None)
    out, lse, _, rng = gpu.varlen_fwd(x, x, x, buffers[0], offsets, offsets, None, None, None, *options)
    gpu.varlen_bwd(x, x, x, x, out, lse, *buffers[1:], offsets, offsets, *options, rng)
    assert (buffers[:, [0, 4, 5]] == (0 if zero_tensors else 7)).all() and (buffers[:, 1:4] != 7).all()


@pytest.mark.parametrize("ragged", [False, True])
def test_the_passes_as_they_were_before_2_7(call, ragged):
    q, k, v, out, dout, *gradients = (x.flatten(0, int(ragged)) for x in (*call[:5], *call[5]))
    forward, backward = (getattr(fa2, f"_flash_attn{'_varlen' * ragged}_{name}") for name in ("forward", "backward"))
    lengths = LENGTHS * ragged
    actual, _, _, _, _, lse, _, _ = forward(q, k, v, *lengths, 0.0, **OPTIONS, return_softmax=False)
    assert_close(actual, out)
    dq, dk, dv, _ = backward(dout, q, k, v, out, lse, torch.empty_like(q), None, None, *lengths, 0.0, **OPTIONS)
    assert_close([dq, dk, dv], gradients)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("options", "forward_rest", "backward_rest"),
    [
        pytest.param({}, [False], [], id="2.0"),
        pytest.param({}, [False], [None], id="2.0 with rng_state"),
        pytest.param({"window_size": (2, 0)}, [False], [None], id="2.3"),
        pytest.param({"window_size": (2, 0), "alibi_slopes": SLOPES}, [False], [False], id="2.4"),
        pytest.param({"window_size": (2, 0), "softcap": 1.5, "alibi_slopes": SLOPES}, [False], [False], id="2.6"),
    ],
)
def test_the_passes_by_position_as_each_release_took_them(options, forward_rest, backward_rest, ragged):
    inputs, offsets = leaves(*[(7, 2, 8) if ragged else (2, 5, 2, 8)] * 3), torch.tensor([0, 2, 7])
    layout, lengths = "_varlen" * ragged, (offsets, offsets, 5, 5) * ragged
    public = getattr(fa2, f"flash_attn{layout}_func")
    expected, expected_lse, _ = public(*inputs, *lengths, 0.0, 0.3, True, **options, return_attn_probs=True)
    forward, backward = (getattr(fa2, f"_flash_attn{layout}_{name}") for name in ("forward", "backward"))
    shared, dout = (*lengths, 0.0, 0.3, True, *options.values()), torch.randn_like(expected)
    out, _, _, _, _, lse, _, _ = forward(*inputs, *shared, *forward_rest)
    gradients = backward(dout, *inputs, out, lse, None, None, None, *shared, *backward_rest)[:3]
    if ragged and "softcap" not in options:
        assert lse.shape == (2, 2, 5)
        with pytest.raises(ValueError, match="softmax_lse has 4 entries"):
            backward(dout, *inputs, out, lse[..., :4], None, None, None, *shared, *backward_rest)
        lse = torch.cat([lse[0, :, :2], lse[1]], 1)
    assert_close((out, lse), (expected, expected_lse))
    assert_close(gradients, torch.autograd.grad(expected, inputs, dout))


@pytest.mark.parametrize("release", ["2.0", "2.3.0", "2.3.6", "2.4", "2.5", "2.6.0"])
def test_the_extension_as_each_release_took_it(release):
    def since(first, *arguments):
        return arguments if release >= first else ()

    window, slopes, softcap = since("2.3", 2, 0), since("2.4", SLOPES), since("2.6", 1.5)
    options = {"window_size": window or (-1, -1), "alibi_slopes": SLOPES if slopes else None, "softcap": sum(softcap)}
    inputs, dout, gpu = leaves(*[(2, 5, 2, 8)] * 3), torch.randn(2, 5, 2, 8, dtype=torch.float64), fa2.flash_attn_gpu
    expected = fa2.flash_attn_func(*inputs, 0.0, 0.3, True, **options)
    gradients = list(torch.autograd.grad(expected, inputs, dout))
    mask, last = (True, *window, *softcap), (*since("2.4", False), None, None)

    out, *echoed, lse, _, _ = gpu.fwd(*inputs, None, *slopes, 0.0, 0.3, *mask, False, None)
    assert_close((out, echoed), (expected, [] if softcap else [*inputs, expected]))  # 2.6's arguments are today's
    assert_close(gpu.bwd(dout, *inputs, out, lse, None, None, None, *slopes, 0.0, 0.3, *mask, *last)[:3], gradients)

    dout, q, k, v, expected, *gradients = (x.flatten(0, 1) for x in (dout, *inputs, expected, *gradients))
    unused, shared = (*since("2.3.6", None), *since("2.5", None)), (*slopes, 5, 5, 0.0, 0.3, False, *mask)
    out, _, _, _, _, varlen_lse, _, _ = gpu.varlen_fwd(q, k, v, None, CU, CU, *unused, *shared, False, None)
    assert_close((out, varlen_lse), (expected, torch.cat(tuple(lse), 1) if softcap else lse))
    actual = gpu.varlen_bwd(dout, q, k, v, out, varlen_lse, None, None, None, CU, CU, *shared, *last)
    assert_close(actual[:3], gradients)


def test_the_block_size_normalises_the_dropout_mask():
    q, k, v = torch.randn(3, 1, 300, 1, 8)
    weights = fa2.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)[2][0, 0, :300, :300].abs()
    scores = q[0, :, 0] @ k[0, :, 0].T / 8**0.5
    blocks = scores.split(fa2._get_block_size_n("cpu", 8, True, False), 1)
    assert_close(weights, torch.cat([(block - block.amax(1, keepdim=True)).exp() for block in blocks], 1))


def test_a_fresh_process():
    """Registering the operators lasts for the process."""
    subprocess.run([sys.executable, "-m", "tests.upstream.fresh_process"], cwd=Path(__file__).parents[2], check=True)


def test_an_earlier_backward_pass_takes_a_view_of_the_lse(call):
    """InternVL's attention with sinks passes it as (batch, seqlen, heads, 1)."""
    q, k, v, out, dout, expected = call
    lse = fa2.flash_attn_func(q, k, v, **OPTIONS, return_attn_probs=True)[1].transpose(1, 2)[..., None]

    def backward(lse):
        return fa2._flash_attn_backward(dout, q, k, v, out, lse, None, None, None, 0.0, **OPTIONS)

    assert_close(list(backward(lse)[:3]), expected)
    with pytest.raises(ValueError, match="softmax_lse has shape"):  # upstream would misread this copy
        backward(lse.contiguous())
