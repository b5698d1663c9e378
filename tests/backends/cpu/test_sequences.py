"""The extension reads the offsets, lengths and pages itself. It must accept exactly what the core's checks do."""

import random

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.cpu import attention
from flash_attn_compat._backends.vanilla import attention as vanilla
from flash_attn_compat._core.attention.request import Request


def random_request(rng):
    """Three sequences. About one index in thirty is out of range."""

    def indices(*values):
        spoilt = [rng.choice([-1, 13, 99, 2**31 - 1]) if rng.random() < 0.03 else value for value in values]
        return torch.tensor(spoilt, dtype=rng.choice([torch.int32, torch.int64]))

    def offsets():
        return indices(0, *sorted(rng.choices(range(13), k=3)))

    def sometimes(most):
        return indices(*rng.choices(range(most + 1), k=3)) if rng.random() < 0.3 else None

    fields = {"window_left": rng.choice([-1, 2]), "max_seqlen_k": rng.choice([-1, -1, 9]), "needs_lse": True}
    fields |= {"seqused_q": sometimes(2), "seqused_k": sometimes(8), "cache_leftpad": sometimes(2)}
    packed, paged = rng.random() < 0.5, rng.random() < 0.5
    q_shape, k_shape = ((12,), (12,)) if packed else ((3, 4), (3, 12))
    if packed:
        fields |= {"cu_seqlens_q": offsets(), "cu_seqlens_k": offsets()}
    else:
        fields["cache_batch_idx"] = sometimes(2)
    if paged:
        k_shape, fields["block_table"] = (5, 4), indices(*rng.choices(range(5), k=9)).view(3, 3)
    return Request.of(torch.randn(*q_shape, 2, 8), *torch.randn(2, *k_shape, 1, 8), **fields)


def test_it_accepts_what_the_core_accepts():
    refused = 0
    for seed in range(400):
        request = random_request(random.Random(seed))
        try:
            want = vanilla.forward(request)
        except ValueError as error:
            refused += 1
            with pytest.raises(ValueError) as raised:
                attention.Launcher(request).forward(request)
            assert str(raised.value) == str(error), seed
        else:
            torch.testing.assert_close(attention.Launcher(request).forward(request)[:2], want[:2], msg=f"seed {seed}")
    assert 50 < refused < 350


def test_a_valid_call_does_nothing_for_each_sequence_in_python(monkeypatch):
    monkeypatch.delattr(attention, "sequences")
    x, offsets = torch.randn(5000, 1, 8), torch.arange(5001, dtype=torch.int32)
    assert torch.equal(fa.flash_attn_varlen_func(x, x, x, offsets, offsets, 1, 1, backend="cpu"), x)
