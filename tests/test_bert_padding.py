import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat import bert_padding
from flash_attn_compat.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences

X = torch.arange(12.0).view(3, 4, 1)
MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_unpad_input(dtype):
    tokens, indices, cu_seqlens, longest, used = unpad_input(X, MASK.to(dtype))
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 9, 10, 11]
    assert_close(cu_seqlens, torch.tensor([0, 2, 2, 5], dtype=torch.int32))
    assert_close(used, torch.tensor([2, 0, 3], dtype=torch.int32))
    assert (longest, type(longest)) == (3, int)


def test_unused_tokens_are_kept_but_not_counted_as_used():
    unused = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    _, indices, cu_seqlens, longest, used = unpad_input(X, MASK, unused)
    assert indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 3, 7], 4, [2, 0, 3])


def test_the_legacy_form_has_four_values():
    assert_close(bert_padding.unpad_input_legacy(X, MASK), unpad_input(X, MASK)[:4])


@pytest.mark.parametrize("shape", [(3, 5), (2, 7, 3), (4, 1, 2, 3), (0, 4, 2), (2, 0, 2)])
def test_a_round_trip_zeroes_the_padding_and_its_gradient(shape):
    mask = torch.rand(shape[:2]) < 0.6
    kept = mask.view(*shape[:2], *[1] * (len(shape) - 2)).expand(shape)
    x = torch.randn(shape).where(kept, torch.nan).requires_grad_()
    out = pad_input(*unpad_input(x, mask)[:2], *shape[:2])
    assert_close(out, x.where(kept, 0))
    assert_close(torch.autograd.grad(out.sum(), x)[0], kept.float())


def test_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest = unpad_input_for_concatenated_sequences(X, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest) == ([0, 2, 3, 7], 4)


def test_the_residual_adds_to_the_gradient():
    x = torch.ones(3, 2, requires_grad=True)
    rows, residual = bert_padding.IndexFirstAxisResidual.apply(x, torch.tensor([2], dtype=torch.int32))
    (10 * rows.sum() + residual.sum()).backward()
    assert x.grad[:, 0].tolist() == [1, 1, 11]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unpad_input(X, MASK[:, :3]), r"attention_mask has shape \(3, 3\); .*seqlen = 4"),
        (lambda: unpad_input(X, MASK, MASK[:1]), "unused_mask has shape"),
        (lambda: unpad_input(X, None), "attention_mask is of type NoneType"),
        (lambda: unpad_input(X.flatten(), MASK), "hidden_states has shape"),
        (lambda: pad_input(X[0], torch.arange(3), 3, 4), r"indices has shape \(3,\); it must be \(total = 4\)"),
        (lambda: pad_input(X[0], torch.ones(4), 3, 4), "indices has dtype"),
        (lambda: unpad_input_for_concatenated_sequences(X, MASK * 2), r"\[2\] holds \[2, 2, 2\].*at most 4"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
