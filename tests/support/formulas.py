"""Norms and the loss in float64, from their definitions, and a comparison of values and gradients."""

from functools import partial

import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same(actual, expected, inputs, **tolerances):
    """Two tensors or sequences of tensors have the same values, and give `inputs` the same gradients."""
    actual, expected = ([x] if isinstance(x, torch.Tensor) else list(x) for x in (actual, expected))
    assert_close(actual, expected, **tolerances)
    upstream = [torch.randn_like(x) for x in expected]
    gradients = [torch.autograd.grad(outputs, inputs, upstream, retain_graph=True) for outputs in (actual, expected)]
    assert_close(*gradients, **tolerances)


def assert_same_under_transforms(actual, expected, *inputs):
    """Two functions of float64 leaves agree in second derivatives, batched gradients, torch.func and forward mode."""

    def results(function):
        def loss(*inputs):
            return function(*inputs).sin().sum()

        first = torch.autograd.grad(loss(*inputs), inputs, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), inputs)
        jacobian = torch.autograd.functional.jacobian(function, inputs, vectorize=True)
        mapped = torch.vmap(torch.func.grad(loss))(*(torch.stack([x, -x]) for x in inputs))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(*(forward_ad.make_dual(x, x.cos()) for x in inputs))).tangent
        return first, second, jacobian, mapped, tangent

    assert_close(results(actual), results(expected))


def selectively_checkpointed(function, *inputs):
    """With the usual policy, which keeps the matrix products."""
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten.mm.default])
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=policy)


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
