import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat.losses.cross_entropy import CrossEntropyLoss, SoftmaxCrossEntropyLossFn
from flash_attn_compat.ops.triton.cross_entropy import cross_entropy_loss
from tests.support.formulas import assert_same, assert_same_under_transforms, cross_entropy, leaves

LABELS = torch.tensor([3, -100, 0, 10, 3, -100, 7])
EVERYTHING = {"label_smoothing": 0.2, "logit_scale": 0.7, "lse_square_scale": 0.05}
pytestmark = pytest.mark.usefixtures("any_size")


@pytest.mark.parametrize("options", [{}, *({name: value} for name, value in EVERYTHING.items()), EVERYTHING], ids=str)
@pytest.mark.parametrize("precomputed", [False, True])
def test_values_and_gradients(options, precomputed):
    (logits,) = leaves((7, 11))
    lse = logits.logsumexp(1) if precomputed else None
    losses, z_losses = cross_entropy_loss(logits, LABELS.int(), lse, inplace_backward=True, **options)
    expected = cross_entropy(logits, LABELS, **options)
    assert_same(losses, expected[0], [logits])
    assert_close(z_losses, expected[1])
    assert not z_losses.requires_grad


@pytest.mark.parametrize("options", [{}, {"lse_square_scale": 0.05}, EVERYTHING], ids=str)
@pytest.mark.parametrize("precomputed", [False, True])
def test_second_derivatives_and_transforms(options, precomputed):
    assert_same_under_transforms(
        lambda x: cross_entropy_loss(x, LABELS, x.logsumexp(1) if precomputed else None, **options)[0],
        lambda x: cross_entropy(x, LABELS, **options)[0],
        *leaves((7, 11)),
    )


def test_gradients_for_each_sample():
    logits, labels = torch.randn(7, 1, 11, dtype=torch.float64), LABELS[:, None]
    actual = torch.vmap(torch.func.grad(CrossEntropyLoss(reduction="sum", **EVERYTHING)))(logits, labels)
    assert_close(actual, torch.func.grad(lambda x: cross_entropy(x[:, 0], LABELS, **EVERYTHING)[0].sum())(logits))


def test_a_large_common_offset_costs_no_precision():
    logits = torch.randn(7, 11) + 1e5
    expected = cross_entropy(logits - 1e5, LABELS, 0.2)[0].float()
    assert_close(cross_entropy_loss(logits, LABELS, label_smoothing=0.2)[0], expected)


def test_a_compiled_loss():
    (logits,) = leaves((7, 11))
    compiled = torch.compile(cross_entropy_loss, backend="aot_eager", fullgraph=True)
    assert_same(compiled(logits, LABELS, **EVERYTHING)[0], cross_entropy(logits, LABELS, **EVERYTHING)[0], [logits])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_logits_give_an_fp32_loss(dtype, autocast):
    logits = (8 * torch.randn(11, 7)).to(dtype).T.requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        losses = cross_entropy_loss(logits, LABELS, **EVERYTHING)[0]
    assert_same(losses, cross_entropy(logits, LABELS, **EVERYTHING)[0].float(), [logits])


@pytest.mark.parametrize(
    ("reduction", "reduce"), [("mean", lambda x: x.sum() / 5), ("sum", sum), ("none", lambda x: x)]
)
def test_reductions(reduction, reduce):
    (logits,), labels = leaves((7, 11)), LABELS.abs() % 11
    actual = CrossEntropyLoss(3, reduction, **EVERYTHING, return_z_loss=True)(logits, labels)
    assert_close(actual, tuple(map(reduce, cross_entropy(logits, labels, **EVERYTHING, ignore_index=3))))


def test_masked_logits_and_an_empty_batch():
    logits = torch.randn(7, 11)
    logits[:, 1], logits[1, 0] = -torch.inf, -torch.inf
    logits.requires_grad_()
    actual, expected = CrossEntropyLoss()(logits, LABELS), torch.nn.functional.cross_entropy(logits, LABELS)
    assert_same(actual, expected, [logits])
    assert CrossEntropyLoss()(logits, torch.ones_like(LABELS)) == torch.inf
    assert CrossEntropyLoss(reduction="sum")(logits[:0], LABELS[:0]) == 0


def test_earlier_spellings():
    logits, labels = torch.randn(7, 11), LABELS.abs() % 11
    expected = cross_entropy(logits, labels, 0.1, ignore_index=3)[0].float()
    assert_close(cross_entropy_loss(logits, labels, label_smoothing=0.1, ignored_index=3)[0], expected)
    assert_close(SoftmaxCrossEntropyLossFn.apply(logits, labels, 0.1, 3), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.ones(1, 7, 11)),
        ("labels", LABELS[:6]),
        ("labels", LABELS.float()),
        ("labels", LABELS.clamp(min=-1)),
        ("labels", LABELS.abs() % 11 + 1),
        ("precomputed_lse", torch.ones(7, 1)),
        ("label_smoothing", 1.1),
        ("logit_scale", 0.0),
    ],
)
def test_bad_input_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        cross_entropy_loss(**{"logits": torch.ones(7, 11), "labels": LABELS, name: value})
