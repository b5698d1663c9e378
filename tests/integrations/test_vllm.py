"""What the vLLM plugin does without vLLM. tests/vendors/vllm has the rest."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import flash_attn_compat
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.parts import UNQUANTIZED, Scores
from flash_attn_compat._integrations.vllm.step import Layer, Step, pages_of
from tests.support.programs import python

PAGES, PAGE, HEADS, HEAD_DIM = 6, 4, 2, 8
TABLE = [[4, 1], [2, 5]]
SLOTS = [19, 4, 5, 8]  # three tokens after the first sequence's three, and the first of the second


def new_layer():
    cache = torch.randn(PAGES, HEADS, PAGE, 2 * HEAD_DIM)
    return cache, Layer(HEADS, pages_of(cache, HEAD_DIM), -1, Scores(softmax_scale=HEAD_DIM**-0.5), UNQUANTIZED)


def new_step(slots=SLOTS, table=TABLE, lengths=(6, 1)):
    return Step(*(torch.tensor(x) for x in ([0, 3, 4], lengths, table, slots)), causal=True)


def attend(step, layer):
    q, k, v, out = torch.randn(4, 4, HEADS, HEAD_DIM)
    step.attend(layer, q, k, v, out)
    return q, k, v, out


@pytest.mark.parametrize(
    "mode", [nullcontext, flash_attn_compat.verify, lambda: flash_attn_compat.use_backend("vanilla")]
)
@pytest.mark.parametrize("slots", [SLOTS, [19, -1, 5, 8], [0, 1, 2, 23], [-1] * 4])
def test_tokens_go_to_their_slots_and_nowhere_else(slots, mode):
    _, layer = new_layer()
    keys, values = (x.flatten(0, 1).clone() for x in layer.pages)
    with mode():
        q, k, v, out = attend(new_step(slots), layer)
    for token, slot in enumerate(slots):
        if slot != -1:
            keys[slot], values[slot] = k[token], v[token]
    assert torch.equal(layer.pages[0].flatten(0, 1), keys) and torch.equal(layer.pages[1].flatten(0, 1), values)
    first = [16, 17, 18, 19, 4, 5]
    for token, seen in enumerate([first[:4], first[:5], first, [8]]):
        by_head = (x.transpose(0, 1) for x in (q[token, None], keys[seen], values[seen]))
        torch.testing.assert_close(out[token], F.scaled_dot_product_attention(*by_head)[:, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": [19, 4, 5, 24]}, r"slot_mapping\[3\] = 24; it must be from 0 to 23"),
        ({"slots": [19, -2, 5, 8]}, r"slot_mapping\[1\] = -2"),
        ({"table": [[4, 1], [6, 5]]}, r"block_table\[1, 0\] = 6"),
        ({"table": [[4, 1], [6, 5]], "slots": [19, 4, 5, 24]}, r"block_table\[1, 0\] = 6"),
        ({"table": [[4, -1], [2, 5]], "slots": [19, -4, -3, 8]}, r"block_table\[0, 1\] = -1"),
        ({"lengths": (9, 1)}, r"cache_seqlens\[0\] = 9"),
    ],
)
def test_a_slot_or_page_outside_the_cache_raises_before_a_write(changes, message):
    cache, layer = new_layer()
    before = cache.clone()
    with pytest.raises(ValueError, match=message):
        attend(new_step(**changes), layer)
    assert torch.equal(cache, before)


def test_only_the_first_layer_plans(monkeypatch):
    step = new_step()
    attend(step, new_layer()[1])
    monkeypatch.setattr(ATTENTION, "plan", None)
    _, layer = new_layer()
    _, k, _, _ = attend(step, layer)
    assert torch.equal(layer.pages[0].flatten(0, 1)[SLOTS], k)


@pytest.mark.parametrize(("value", "error"), [("", ""), (" Off", ""), ("maybe", "FLASH_ATTN_COMPAT_VLLM is 'maybe'")])
def test_the_entry_point_loads_nothing_unless_asked(monkeypatch, value, error):
    monkeypatch.setenv("FLASH_ATTN_COMPAT_VLLM", value)
    result = python("-c", "import sys, _flash_attn_compat_vllm as x; x.register(); print('torch' in sys.modules)")
    assert error in result.stderr and result.stdout.strip() == ("" if error else "False")
