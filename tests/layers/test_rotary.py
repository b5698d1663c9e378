import random
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flash_attn_compat.layers import rotary
from tests.support.formulas import assert_same, assert_same_under_transforms, selectively_checkpointed

ANGLES = torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 6
COS, SIN = ANGLES.cos(), ANGLES.sin()


def turned(x, angles, interleaved=False):
    """One sequence (seqlen, heads, head_dim), by complex multiplication."""
    n = angles.shape[-1]
    real, imaginary = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(0, n), slice(n, 2 * n))
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles[: len(x), None])
    out = x.clone()
    out[..., real], out[..., imaginary] = z.real, z.imag
    return out


def batch_turned(x, angles=ANGLES, interleaved=False):
    return torch.stack([turned(row, angles, interleaved) for row in x])


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradient(out, x, expected, expected_x):
    dout = torch.randn_like(out)
    assert_close(out, expected)
    assert_close(torch.autograd.grad(out, x, dout), torch.autograd.grad(expected, expected_x, dout))


@pytest.mark.parametrize("seed", range(40))
def test_apply_rotary_emb(seed):
    rng = random.Random(seed)
    varlen, interleaved, inplace, per_sequence = (rng.random() < 0.5 for _ in range(4))
    lengths = [rng.randint(0, 6) for _ in range(3)] if varlen else [5] * 3
    offsets = [rng.randint(0, 14) for _ in range(3)] if per_sequence else [rng.randint(0, 14)] * 3
    tail = 2 * varlen
    original = leaf(sum(lengths) + tail, 2, rng.choice([6, 9]))
    *parts, rest = original.split([*lengths, tail])
    expected = torch.cat([*(turned(p, ANGLES[o:], interleaved) for p, o in zip(parts, offsets, strict=True)), rest])

    x = original.detach().clone().requires_grad_()
    out = rotary.apply_rotary_emb(
        x if varlen else x.unflatten(0, (3, 5)), COS, SIN, interleaved, inplace,
        torch.tensor(offsets, dtype=torch.int32) if per_sequence else offsets[0],
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32) if varlen else None, max(lengths),
    )  # fmt: skip
    assert_close(x, expected if inplace else original)
    assert_same_with_gradient(out.reshape(x.shape), x, expected, original)


@pytest.mark.parametrize(("gqa", "compiled"), [(False, False), (True, False), (False, True)])
def test_qkv_turns_q_and_k_in_place(gqa, compiled):
    original = leaf(2, 5, 8, 8) if gqa else leaf(2, 5, 3, 2, 8)
    q, k, v = original.split([4, 2, 2], 2) if gqa else original.unbind(2)
    expected = (torch.cat if gqa else torch.stack)([batch_turned(q), batch_turned(k, 2 * ANGLES), v], 2)
    function = rotary.apply_rotary_emb_qkv_
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    arguments = COS, SIN, (2 * ANGLES).cos(), (2 * ANGLES).sin(), False, 0, 4 if gqa else None

    qkv = original.detach().clone().requires_grad_()
    assert_same_with_gradient(function(qkv, *arguments), qkv, expected, original)
    assert_close(qkv, expected)
    qkv = original.detach().clone()
    assert rotary.apply_rotary_emb_qkv_(qkv, *arguments) is qkv
    assert_close(qkv, expected)


def test_the_module_turns_two_views_of_one_projection():
    x = leaf(2, 5, 6, 8)
    angles = (torch.arange(3, 8)[:, None] / 100 ** (torch.arange(3) / 3)).double()
    expected = torch.cat([batch_turned(x[:, :, :5], angles, True), x[:, :, 5:]], 2)
    q, kv = (x * 1).split([4, 2], 2)
    q, kv = rotary.RotaryEmbedding(6, base=100, interleaved=True)(q, kv.unsqueeze(3), torch.tensor([3, 3]))
    out = torch.cat([q, kv.squeeze(3)], 2)
    assert_close(out, expected, atol=1e-5, rtol=0)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_second_derivatives_and_transforms(interleaved):
    assert_same_under_transforms(
        lambda x: rotary.apply_rotary_emb(x, COS, SIN, interleaved),
        lambda x: batch_turned(x, ANGLES, interleaved),
        leaf(2, 3, 1, 7),
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_kernel_has_every_derivative(interleaved):
    assert_same_under_transforms(
        lambda x: rotary.apply_rotary_emb(x, COS.float(), SIN.float(), interleaved),
        lambda x: batch_turned(x.double(), ANGLES, interleaved).float(),
        torch.randn(2, 3, 1, 7, requires_grad=True),
    )


def test_freed_storage_never_reaches_the_kernel():
    x = torch.ones(1, 2, 1, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        rotary.apply_rotary_emb(x, COS.float(), SIN.float())


def test_a_rotation_in_place_is_recorded():
    x = leaf(2, 5, 2, 2, 6)
    kv = x * 1
    rotary.apply_rotary(kv[:, :, 0], COS, SIN, inplace=True)
    assert_same(kv, torch.stack([batch_turned(x[:, :, 0]), x[:, :, 1]], 2), [x])


@pytest.mark.parametrize("run", [lambda function, x: function(x), selectively_checkpointed])
@pytest.mark.parametrize("source", [lambda x: x * 1, lambda x: x], ids=["computed", "leaf"])
def test_a_view_from_split_is_rotated_like_the_returned_tensor(run, source):
    def use_both(x):
        q, k = source(x).split(2, 2)
        before = q + 1
        returned = rotary.apply_rotary_emb(q, COS, SIN, inplace=True)
        return q * k + returned.sin() * before

    x = leaf(2, 5, 4, 6)
    q, k = x.clone().split(2, 2)
    assert_same(run(use_both, x), batch_turned(q) * k + batch_turned(q).sin() * (q + 1), [x])


@pytest.mark.parametrize("uses_view", [False, True])
def test_going_on_with_the_owner_of_a_rotated_view_raises(uses_view):
    qk = (leaf(2, 5, 24) * 1).unflatten(2, (2, 2, 6))
    q = rotary.apply_rotary_emb(qk.unbind(2)[0], COS, SIN, inplace=True)
    with pytest.raises(RuntimeError, match="use only the tensor that the call returns"):
        (qk.sum() + q.sum() if uses_view else qk.sum()).backward()


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x: rotary.apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=1),
        lambda x: rotary.apply_rotary_emb(x, COS, SIN, inplace=True),
        lambda x: rotary.apply_rotary_emb(x[:1], COS, SIN, inplace=True),
    ],
)
def test_going_on_with_a_rotated_leaf_raises(rotate):
    x = leaf(2, 5, 3, 6)
    rotate(x)
    rotate(x).sum().backward()  # the call before it had no backward pass
    with pytest.raises(RuntimeError, match="use only the tensor that the call returns"):
        (rotate(x).sum() + x.sum()).backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x.unbind()[0], lambda x: x[0] * 1])
def test_a_checkpoint_never_rotates_its_input_twice(reentrant, view):
    def attend(q):
        return rotary.apply_rotary_emb(q, COS, SIN, inplace=True).square()

    with pytest.raises(RuntimeError, match=r"pass a clone|modified by an inplace operation"):
        checkpoint(attend, view(leaf(2, 2, 5, 2, 6) * 1), use_reentrant=reentrant).sum().backward()


def test_a_rotated_view_may_go_unused():
    x = leaf(2, 5, 2, 2, 6)
    q, k = (x * 1).unbind(2)
    rotary.apply_rotary_emb(q, COS, SIN, inplace=True)
    assert_same(k, x[:, :, 1], [x])


def test_overwriting_what_autograd_has_saved_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rotary.apply_rotary_emb(leaf(2, 5, 2, 6).exp(), COS, SIN, inplace=True).sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_selective_checkpointing_rotates_once(frozen):
    x, weight, after = leaf(2, 5, 2, 6).detach(), leaf(6, 6).requires_grad_(not frozen), leaf(6)
    out = selectively_checkpointed(lambda x: rotary.apply_rotary_emb(x @ weight, COS, SIN, inplace=True) * after, x)
    assert_same(out, batch_turned(x @ weight) * after, [after] if frozen else [weight, after])


@pytest.mark.parametrize("run", [lambda function, x: function(x), selectively_checkpointed])
@pytest.mark.parametrize("activation", [torch.tanh, torch.positive])
def test_views_that_pytorch_cannot_write_to(run, activation):
    inputs = x, weight = leaf(2, 5, 3, 2, 6), leaf(6, 6)

    def attend(rotate, x):
        q, k, v = activation(x @ weight).unbind(2)
        return v.square() + rotate(q) * rotate(k) * v

    actual = run(partial(attend, lambda x: rotary.apply_rotary_emb(x, COS, SIN, inplace=True)), x)
    assert_same(actual, attend(batch_turned, x), inputs)


def test_xpos_scores_depend_on_distance_alone_and_decay():
    q, k, _ = rotary.RotaryEmbedding(2, scale_base=4)(torch.ones(1, 6, 3, 1, 2))[0, :, :, 0].unbind(1)
    distance = torch.arange(6.0)[:, None] - torch.arange(6.0)
    assert_close(q @ k.T, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


def test_xpos_keeps_its_scales_while_its_tables_grow():
    module, x = rotary.RotaryEmbedding(4, scale_base=4), torch.randn(1, 9, 3, 1, 4)
    pieces = torch.cat([module(x[:, :4].clone()), module(x[:, 4:].clone(), seqlen_offset=4)], 1)
    whole = rotary.RotaryEmbedding(4, scale_base=4)(x)
    assert_close(*((y[0, :, 0, 0] @ y[0, :, 1, 0].T).tril() for y in (pieces, whole)))


def test_frequencies_that_are_assigned_after_a_call_count():
    module, x = rotary.RotaryEmbedding(4), torch.randn(1, 9, 3, 1, 4)
    module(x.clone())
    module.inv_freq = torch.zeros(2)
    assert_close(module(x.clone()), x)


def test_tokens_outside_the_offsets_stay_as_they_are():
    x = torch.randn(8, 1, 6, dtype=torch.float64)
    x[[0, 7], 0, 0] = torch.nan
    expected = torch.cat([x[:2], turned(x[2:4], ANGLES), turned(x[4:7], ANGLES), x[7:]])
    assert_close(rotary.apply_rotary_emb(x, COS, SIN, cu_seqlens=torch.tensor([2, 4, 7])), expected, equal_nan=True)


def test_tables_stay_exact_in_a_half_precision_model_and_survive_inference_mode():
    module, x = rotary.RotaryEmbedding(8).bfloat16(), torch.randn(1, 2, 3, 1, 8)
    with torch.inference_mode():
        module(x.clone(), seqlen_offset=5000)
    out = module(x.clone().requires_grad_(), seqlen_offset=5000)
    assert_close(out, rotary.RotaryEmbedding(8)(x, seqlen_offset=5000))
    out.sum().backward()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_forms(interleaved):
    x = leaf(2, 20, 2, 6)
    assert_close(rotary.apply_rotary_emb_torch(x, COS, SIN, interleaved), batch_turned(x, ANGLES, interleaved))
    quarter_turn = torch.full_like(ANGLES, torch.pi / 2)
    assert_close(rotary.rotate_half(x, interleaved), batch_turned(x, quarter_turn, interleaved))
    back = rotary.apply_rotary(x, COS, SIN, interleaved=interleaved, conjugate=True)
    assert_close(back, batch_turned(x, -ANGLES, interleaved))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seqlen_offsets": 16}, "positions 16 to 20; cos and sin cover only 0 to 19"),
        ({"seqlen_offsets": torch.tensor([0, 16])}, "positions 0 to 20"),
        ({"seqlen_offsets": torch.tensor([-1, 0])}, "positions -1 to 4"),
        ({"seqlen_offsets": torch.tensor([0, 0, 0])}, r"seqlen_offsets has shape \(3,\)"),
        ({"sin_k": SIN[:, :2]}, r"sin has shape \(20, 2\)"),
        ({"cos_k": COS.repeat(1, 2), "sin_k": SIN.repeat(1, 2)}, "rotates 12 channels"),
        ({"num_heads_q": 3}, "num_heads_q is 3"),
        ({"num_heads_q": None}, "num_heads_q is None"),
    ],
)
def test_bad_input_raises_before_anything_is_written(arguments, message):
    qkv = torch.ones(2, 5, 4, 8)
    with pytest.raises(ValueError, match=message):
        rotary.apply_rotary_emb_qkv_(qkv, COS, SIN, **{"num_heads_q": 2, **arguments})
    assert (qkv == 1).all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["x", "qkv", "kv"])
def test_traces_and_transforms_see_a_rotation_in_place(form):
    cos, sin = torch.rand(2, 9, 4)
    rotate = {
        "x": lambda x: rotary.apply_rotary_emb(x[:, :, 0] * 1, cos, sin, inplace=True),
        "qkv": lambda x: rotary.apply_rotary_emb_qkv_(x * 1, cos, sin),
        "kv": lambda x: rotary.apply_rotary_emb_kv_(x[:, :, 1:] * 1, cos, sin),
    }[form]
    example, x = torch.randn(2, 5, 3, 2, 8), torch.randn(3, 7, 3, 2, 8)
    want = rotate(x)
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(rotate, example)(x), want)
    for pre_dispatch in False, True:
        assert_close(make_fx(rotate, pre_dispatch=pre_dispatch)(-x)(x), want)
    assert_close(torch.func.jvp(rotate, (-x,), (x,)), (-want, want))  # a rotation is linear
    assert_close(torch.vmap(rotate)(x[None])[0], want)
