"""An ordinary training script for CUDA. With `cpu` as its argument, it is the same script written for the CPU."""

import os
import sys

import torch
import torch.distributed as dist
from flash_attn import flash_attn_qkvpacked_func
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

CUDA = "cpu" not in sys.argv


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 1)

    def attend(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 2, 8))
        assert qkv.is_cuda == CUDA and qkv.dtype == torch.float16
        return flash_attn_qkvpacked_func(qkv, causal=True).flatten(2)

    def forward(self, x):
        return self.out(checkpoint(self.attend, x, use_reentrant=False))


def collate(samples):
    assert torch.cuda.is_available() == CUDA  # in a worker
    return torch.stack(samples)


def main():
    rank = int(os.environ["LOCAL_RANK"])
    torch.manual_seed(0)
    data, model = list(torch.randn(16, 5, 16)), Model()
    if CUDA:
        assert torch.cuda.device_count() == 2
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", device_id=torch.device(rank))
        model = nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[rank], output_device=rank)
    else:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=1, collate_fn=collate, pin_memory=CUDA)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler("cuda" if CUDA else "cpu", init_scale=256)
    losses = []
    for x in loader:
        x = x.cuda(non_blocking=True) if CUDA else x
        with torch.autocast("cuda") if CUDA else torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x), x[..., :1])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
    dist.barrier(device_ids=[rank] if CUDA else None)
    if rank == 0:
        print(*losses)
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads may still be freeing tensors, and would abort a Python that shuts down


if __name__ == "__main__":
    main()
