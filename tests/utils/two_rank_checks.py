"""Run by test_distributed.py, on two processes."""

import os

import torch
import torch.distributed as dist
from torch.testing import assert_close

from flash_attn_compat.modules.block import Block
from flash_attn_compat.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn_compat.utils import distributed
from tests.support.formulas import cross_entropy, leaves


def gradient(out, x, upstream):
    return torch.autograd.grad(out, x, upstream, retain_graph=True)[0]


def check_the_split_vocabulary(group, rank):
    logits, upstream = leaves((6, 10), 6)
    labels, mine = torch.tensor([0, 4, 5, 9, -100, 7]), slice(5 * rank, 5 * rank + 5)
    for options in {}, {"label_smoothing": 0.2, "logit_scale": 0.7, "lse_square_scale": 0.05}:
        expected = cross_entropy(logits, labels, **options)
        share = logits[:, mine]
        actual = cross_entropy_loss(share, labels, share.logsumexp(1), process_group=group, **options)
        pairs = (actual, share), (expected, logits)
        assert_close(actual, expected)
        assert_close(gradient(actual[0], share, upstream), gradient(expected[0], logits, upstream)[:, mine])
        (ours,), (whole,) = (torch.autograd.grad(y[0].sin().sum(), x, create_graph=True) for y, x in pairs)
        assert_close(gradient(ours, share, ours), gradient(whole, logits, whole)[:, mine])


def check_the_collectives(group, rank):
    inputs, upstream = leaves((2, 4, 3), (2, 8, 3))
    x, half = inputs[rank], slice(2 * rank, 2 * rank + 2)
    out = distributed.all_gather(x, group)
    assert_close((out, gradient(out, x, upstream[rank])), (inputs.flatten(0, 1), upstream.sum(0).chunk(2)[rank]))
    out = distributed.reduce_scatter(x, group)
    assert_close((out, gradient(out, x, upstream[rank, :2])), (inputs.sum(0)[half], upstream[:, :2].flatten(0, 1)))
    out = distributed.all_reduce(x.clone(), group)
    assert_close((out, gradient(out, x, upstream[rank, :4])), (inputs.sum(0), upstream[rank, :4]))


def check_the_marked_parameters(group, rank):
    block = Block(64, sequence_parallel=True, mark_shared_params=True)
    for parameter in block.parameters():
        parameter.grad = parameter.data.fill_(rank + 1).clone()
    distributed.sync_shared_params(block, group)
    distributed.allreduce_sequence_parallel_grad(block, group)
    for name, parameter in block.named_parameters():
        expected = (1, 3) if name.startswith("norm") else (rank + 1, rank + 1)
        assert (parameter.unique().item(), parameter.grad.unique().item()) == expected


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for check in check_the_split_vocabulary, check_the_collectives, check_the_marked_parameters:
        check(dist.group.WORLD, dist.get_rank())
    dist.barrier()
    print("all checks passed", flush=True)
    os._exit(0)  # torch 2.6 may deadlock in destroying a gloo group, whose threads need the GIL that it holds
