"""Every rank runs this, and compares sharded calls with the same calls on whole tensors."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat._core.attention.arguments import make_request
from flash_attn_compat._core.attention.op import sharding_of
from flash_attn_compat.flash_attn_interface import _flash_attn_backward
from tests.support.training_calls import cached, dense, masked, packed, with_masks

BATCH, HEADS, WHOLE = Shard(0), Shard(2), Replicate()


def shard(mesh, x, *placements):
    return distribute_tensor(x.detach().clone(), mesh, placements).requires_grad_(x.requires_grad)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compare(fn, plain, sharded, reference=None):
    """The output and all gradients are equal, and the output lies as q does."""
    want, got = (reference or fn)(*plain), fn(*sharded)
    assert got.placements == sharded[0].placements
    assert_close(whole(got), want)
    grads = torch.autograd.grad(got, sharded, got.detach().cos())
    assert_close([whole(x) for x in grads], torch.autograd.grad(want, plain, want.detach().cos()))
    return grads


def leaves(tensors):
    return [x.requires_grad_() for x in tensors]


def check_stays_sharded_without_communication(mesh):
    for placement in BATCH, HEADS, WHOLE:  # the batch of 3 splits unevenly
        plain = leaves(dense(9))
        sharded = [shard(mesh, x, placement) for x in plain]
        grads = compare(lambda *qkv: fa.flash_attn_func(*qkv, causal=True), plain, sharded)
        assert all(grad.placements == (placement,) for grad in grads)
        with CommDebugMode() as communication:
            out = fa.flash_attn_func(*sharded)
            out.backward(out.detach())
        assert communication.get_total_counts() == 0
        lse = fa.flash_attn_func(*sharded, return_attn_probs=True)[1]
        assert lse.placements == ({HEADS: Shard(1)}.get(placement, placement),)
        assert_close(whole(lse), fa.flash_attn_func(*plain, return_attn_probs=True)[1])


def check_options_follow_q(mesh):
    slopes, mask, indices = torch.rand(3, 6), torch.rand(1, 6, 3, 3) < 0.7, torch.randint(3, (3, 9, 1, 2))
    for placement, sinks_placement, sparsity in [
        (BATCH, None, {"block_mask": mask}),
        (BATCH, WHOLE, {"block_indices": indices}),
        (HEADS, None, {"block_indices": indices}),
        (HEADS, Shard(0), {"block_mask": mask}),
    ]:

        def fn(q, k, v, sinks, sparsity=sparsity):
            return fa.flash_attn_func(q, k, v, alibi_slopes=slopes, s_aux=sinks, block_size=4, **sparsity)

        *qkv, sinks = plain = leaves([*dense(9), torch.randn(6)])
        own_sinks = sinks if sinks_placement is None else shard(mesh, sinks, sinks_placement)
        compare(fn, plain, [*(shard(mesh, x, placement) for x in qkv), own_sinks])


def check_masks_follow_q(mesh):
    *plain, mask, ranges, tree = masked(9)
    plain[3] = plain[3].float()
    for placement, bias_placement in (BATCH, WHOLE), (HEADS, WHOLE), (HEADS, Shard(0)):
        sharded = [shard(mesh, x, y) for x, y in zip(leaves(plain), [placement] * 3 + [bias_placement], strict=True)]
        compare(lambda *inputs: with_masks(*inputs, mask, ranges, tree), plain, sharded)


def check_replicated_keys(mesh):
    for heads_k in 1, 2:
        q, k, v = dense(9)
        plain = leaves([q, k[:, :, :heads_k], v[:, :, :heads_k]])
        sharded = [shard(mesh, x, placement) for x, placement in zip(plain, (HEADS, WHOLE, WHOLE), strict=True)]
        compare(fa.flash_attn_func, plain, sharded)


def check_other_signatures(mesh):
    *qkv, cu, n = packed(19)
    for fn in (
        lambda *qkv: fa.flash_attn_varlen_func(*qkv, cu, cu, n, n),
        lambda *qkv: fa3.flash_attn_varlen_func(*qkv, cu, cu, n, n, seqused_k=cu.diff() - 1),
        lambda *qkv: vllm.flash_attn_varlen_func(*qkv, n, cu, n, cu),
    ):
        compare(fn, leaves(qkv), [shard(mesh, x, Shard(1)) for x in qkv])


def check_packed_signatures(mesh):
    cu, n = packed(19)[3:]
    for fn, shapes in (
        (fa.flash_attn_qkvpacked_func, [(2, 9, 3, 4, 16)]),
        (fa3.flash_attn_qkvpacked_func, [(2, 9, 3, 4, 16)]),
        (fa.flash_attn_kvpacked_func, [(2, 9, 4, 16), (2, 9, 2, 2, 16)]),
        (lambda qkv: fa.flash_attn_varlen_qkvpacked_func(qkv, cu, n), [(19, 3, 4, 16)]),
        (lambda q, kv: fa.flash_attn_varlen_kvpacked_func(q, kv, cu, cu, n, n), [(19, 4, 16), (19, 2, 2, 16)]),
    ):
        plain = leaves(map(torch.randn, shapes))
        sharded = [shard(mesh, x, Shard(x.dim() - 2)) for x in plain]
        got, want = fn(*sharded), fn(*plain)
        assert got.placements == (Shard(got.dim() - 2),)
        assert_close(whole(got), want)
        grads = torch.autograd.grad(got, sharded, got.detach().cos())
        assert_close([whole(x) for x in grads], torch.autograd.grad(want, plain, want.detach().cos()))


def check_cache_append(mesh):
    for placement in BATCH, HEADS:
        q, cache, new, angles, lengths = cached(19)
        sharded = [shard(mesh, x, placement) for x in (q, *cache, *new)]
        got = fa.flash_attn_with_kvcache(*sharded, *angles, lengths, causal=True)
        want = fa.flash_attn_with_kvcache(q, *cache, *new, *angles, lengths, causal=True)
        assert_close([whole(x) for x in (got, *sharded[1:3])], [want, *cache])
    sharded[1] = shard(mesh, cache[0], WHOLE)
    with pytest.raises(ValueError, match=r"k_cache has the placements \(Replicate"):
        fa.flash_attn_with_kvcache(*sharded, cache_seqlens=lengths)


def check_dropout_differs_between_shards_only(mesh):
    x = torch.randn(1, 9, 1, 16).repeat(1, 1, 2, 1)
    out, _, mask = fa.flash_attn_func(*[shard(mesh, x, HEADS)] * 3, 0.5, return_attn_probs=True)
    out, weights = whole(out), whole(mask)[0, :, :9, :9]
    assert not torch.equal(out[:, :, 0], out[:, :, 1])
    kept = weights.clamp(min=0) / weights.abs().sum(-1, keepdim=True) / 0.5
    assert_close(out[0].transpose(0, 1), kept @ x[0].transpose(0, 1))
    torch.manual_seed(mesh.get_rank())
    replica = fa.flash_attn_func(*[shard(mesh, x, WHOLE)] * 3, 0.5).to_local()
    assert torch.equal(*DTensor.from_local(replica, mesh, [BATCH]).full_tensor())


def check_shards_avoid_kernels_that_draw_their_own_dropout(mesh):
    x = torch.randn(1, 9, 2, 16)
    for placement in HEADS, WHOLE:
        request = make_request(*[shard(mesh, x, placement)] * 3, dropout_p=0.5)
        assert sharding_of(request).localize().options.needs_dropout_mask


def check_two_mesh_axes(mesh):
    mesh = init_device_mesh("cpu", (mesh.size() // 2, 2))
    *qkv, sinks = plain = leaves([*dense(9), torch.randn(6)])
    for placements in (BATCH, HEADS), (WHOLE, BATCH):
        sharded = [*(shard(mesh, x, *placements) for x in qkv), sinks]
        compare(lambda q, k, v, sinks: fa.flash_attn_func(q, k, v, s_aux=sinks), plain, sharded)


def check_compiles(mesh):
    def fn(q, k, v):
        return fa.flash_attn_func(q, k, v, causal=True)

    plain = leaves(dense(9))
    compare(torch.compile(fn, fullgraph=True, backend="aot_eager"), plain, [shard(mesh, x, HEADS) for x in plain], fn)


def check_refusals(mesh):
    q, k, v = dense(9)

    def refuses(match, tensors, *placements, fn=fa.flash_attn_func, error=ValueError, **options):
        with pytest.raises(error, match=match):
            fn(*(x if p is None else shard(mesh, x, p) for x, p in zip(tensors, placements, strict=True)), **options)

    refuses(r"q has the placement Shard\(dim=1\).*ring attention", (q, k, v), *[Shard(1)] * 3)
    refuses(r"q has the placement Shard\(dim=3\)", (q, k, v), *[Shard(3)] * 3)
    refuses("q has the placement Partial", (DTensor.from_local(q, mesh, [Partial()]), k, v), None, WHOLE, WHOLE)
    refuses(r"v has the placements \(Shard\(dim=0\),\)", (q, k, v), HEADS, HEADS, BATCH)
    refuses("must divide both its 6 heads and the 3 heads of k", (q, q[:, :, :3], q[:, :, :3]), HEADS, WHOLE, WHOLE)
    refuses("k is a plain tensor", (q, k, v), HEADS, None, None, error=TypeError)
    refuses(
        "q is a plain tensor", (q, k, v), None, None, None, error=TypeError, s_aux=shard(mesh, q[0, 0, :, 0], WHOLE)
    )
    rows = {"fn": fa.flash_attn_with_kvcache, "cache_batch_idx": torch.arange(3)}
    refuses("cache_batch_idx cannot go with a q that is sharded over its batch", (q, k, v), *[BATCH] * 3, **rows)
    *qkv, cu, n = packed(19)
    refuses(
        "q has the placement Shard", qkv, *[Shard(0)] * 3, fn=lambda *x: fa.flash_attn_varlen_func(*x, cu, cu, n, n)
    )

    def backward(q, k, v):
        _flash_attn_backward(q, q, k, v, q, q, None, None, None, 0.0, 1.0, False, -1, -1, 0.0, None, False)

    refuses("takes local tensors", (q, k, v), *[HEADS] * 3, fn=backward, error=TypeError)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    world = init_device_mesh("cpu", (dist.get_world_size(),))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(world)
    dist.barrier()
    print("all checks passed", flush=True)
    os._exit(0)  # torch 2.6 can deadlock on the GIL as it destroys a gloo group
