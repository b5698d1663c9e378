"""A checkpoint may make one of its passes under a dispatch mode, and the other without."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from flash_attn_compat.layers.rotary import apply_rotary_emb
from flash_attn_compat.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn_compat.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn
from tests.support.formulas import leaves, selectively_checkpointed

LAYERS = {
    "layer norm": lambda x, w: layer_norm_fn(x.half(), w, w),
    "rms norm": lambda x, w: rms_norm_fn(x, w, None, x.square()),
    "rotary": lambda x, w: apply_rotary_emb(x * w, *w.detach().view(2, 2, 2)),
    "loss": lambda x, w: cross_entropy_loss((x * w).view(-1, 8), torch.arange(6), label_smoothing=0.1)[0],
}
plain = partial(checkpoint, use_reentrant=False)


def counted(function):
    with FlopCounterMode(display=False):
        return function()


def keeping_buffers(function):
    policy = partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.new_empty.default, torch.ops.aten.new_zeros.default]
    )
    return plain(function, context_fn=policy)


RUNS = {
    "forward": lambda loss: counted(lambda: plain(loss)).backward(),
    "backward": lambda loss: counted(plain(loss).backward),
    "nested": lambda loss: selectively_checkpointed(lambda: plain(loss)).backward(),
    "keeping buffers": lambda loss: keeping_buffers(loss).backward(),
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_are_those_of_a_plain_call(layer, run):
    def loss():
        return LAYERS[layer](*inputs).float().sin().sum()

    inputs = leaves((1, 2, 3, 8), 8, dtype=torch.float32)
    RUNS[run](loss)
    tolerance = 4e-3 if layer == "layer norm" else 1e-5
    assert_close([x.grad for x in inputs], list(torch.autograd.grad(loss(), inputs)), atol=tolerance, rtol=tolerance)
