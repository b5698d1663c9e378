"""Attention over several processes, forward and backward, checked against one process.

    pip install ring-flash-attn 'transformers<5'
    torchrun --standalone --nproc-per-node 2 examples/ring.py

`heads` gives each rank some of the heads, as DTensors, and needs no other package. `sequence` gives each rank a piece
of the sequence, and the unedited ring-flash-attn package passes keys round the ring.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import flash_attn_compat
from flash_attn_compat import flash_attn_func


def split_heads(mesh, tensors):
    return forward_and_backward(flash_attn_func, *(distribute_tensor(x, mesh, [Shard(2)]) for x in tensors))


def split_sequence(mesh, tensors):
    flash_attn_compat.install()  # ring-flash-attn imports flash_attn
    from ring_flash_attn import ring_flash_attn_func

    pieces = (x.chunk(mesh.size(), dim=1)[mesh.get_rank()] for x in tensors)
    return [DTensor.from_local(x, mesh, [Shard(1)]) for x in forward_and_backward(ring_flash_attn_func, *pieces)]


def forward_and_backward(attention, q, k, v, dout):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, causal=True)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)


SPLITS = {"heads": split_heads, "sequence": split_sequence}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--split", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--tokens", type=int, default=1024, help="for each rank")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")

    dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(args.device, (ranks,))
    torch.manual_seed(0)
    # q, k, v and dout.
    shapes = [(1, args.tokens * ranks, heads * ranks, 64) for heads in (4, 1, 1, 4)]
    tensors = [torch.randn(shape).to(args.device, torch.bfloat16) for shape in shapes]
    expected = forward_and_backward(flash_attn_func, *tensors)
    for split in args.split:
        results = SPLITS[split](mesh, tensors)
        for name, got, want in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
            error = ((got.full_tensor() - want).abs().max() / want.abs().max()).item()
            if mesh.get_rank() == 0:
                print(f"{split}: {name} is {tuple(got.to_local().shape)} on each rank, relative error {error:.4f}")
            if not error <= 2**-6:
                raise SystemExit(f"{name} differs from one process's")
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may still be freeing tensors, and would abort a Python that shuts down


if __name__ == "__main__":
    main()
