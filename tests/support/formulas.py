"""Norms and the loss in float64, from their definitions, and a comparison of values and gradients."""

import torch
from torch.testing import assert_close


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(actual, expected, inputs, **tolerances):
    """Two tensors or sequences of tensors have the same values, and give `inputs` the same gradients."""
    actual, expected = ([x] if isinstance(x, torch.Tensor) else list(x) for x in (actual, expected))
    assert_close(actual, expected, **tolerances)
    upstream = [torch.randn_like(x) for x in expected]
    gradients = [torch.autograd.grad(outputs, inputs, upstream, retain_graph=True) for outputs in (actual, expected)]
    assert_close(*gradients, **tolerances)


def norm(x, weight, bias, eps, rms):
    x = x.double() if rms else x.double() - x.double().mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + (0 if bias is None else bias)


def cross_entropy(logits, labels, label_smoothing=0.0, logit_scale=1.0, lse_square_scale=0.0, ignore_index=-100):
    """Each row's loss and z-loss."""
    logits, vocab_size = logits.double() * logit_scale, logits.shape[1]
    hot = (labels[:, None] == torch.arange(vocab_size)).double()
    wanted = (1 - label_smoothing) * hot + label_smoothing / vocab_size
    lse = logits.exp().sum(1).log()
    z_loss, counted = lse_square_scale * lse**2, labels != ignore_index
    return ((wanted * (lse[:, None] - logits)).sum(1) + z_loss) * counted, z_loss * counted
