"""What programs ask of NCCL and gloo alone would refuse, FSDP, and SyncBatchNorm."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard

dist.init_process_group("cpu:gloo,cuda:nccl")
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
options.config.max_ctas = 4
rank, group = dist.get_rank(), dist.new_group([0, 1], backend="nccl", pg_options=options)
backends = [dist.get_backend(x) for x in (None, group, dist.new_group(), dist.new_group(backend="gloo"))]
assert backends == ["cpu:gloo,cuda:nccl", dist.Backend.NCCL, "cpu:gloo,cuda:nccl", "gloo"]
torch.cuda.set_device(rank)
mine = torch.arange(4.0, device="cuda") + 2 * rank

mean = mine.clone()
dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True).get_future().wait()
assert mean.tolist() == [1, 2, 3, 4]

part = torch.empty(2, device="cuda")
dist.reduce_scatter_tensor(part, mine.view(2, 2), op=dist.ReduceOp.AVG, group=group, async_op=True).get_future().wait()
assert part.tolist() == [[1, 2], [3, 4]][rank]
dist.reduce_scatter(part, list(mine.chunk(2)), async_op=True).wait()
assert part.tolist() == [[2, 4], [6, 8]][rank]

# As in Megatron's distributed optimizer, which reduces a bucket into its own shard.
for async_op in False, True:
    bucket = mine.clone()
    with dist._coalescing_manager(group, async_ops=async_op) as manager:
        dist._reduce_scatter_base(bucket.chunk(2)[rank], bucket, group=group, async_op=async_op)
    manager.wait()
    assert bucket.chunk(2)[rank].tolist() == [[2, 4], [6, 8]][rank]

uneven = mine.split([1, 3])
share = torch.empty_like(uneven[rank])
dist.reduce_scatter(share, list(uneven))
assert share.tolist() == [[2], [4, 6, 8]][rank]
for dtype in torch.float32, torch.float8_e4m3fn, torch.int16:
    sent = [x.to(dtype, copy=True) for x in uneven]
    gathered, exchanged = [torch.empty_like(x) for x in sent], [torch.empty_like(sent[rank]) for _ in sent]
    dist.all_gather(gathered, sent[rank])
    assert [x.tolist() for x in gathered] == [[0], [3, 4, 5]]
    dist.all_to_all(exchanged, sent, async_op=True).wait()
    assert [x.tolist() for x in exchanged] == [[[0], [2]], [[1, 2, 3], [3, 4, 5]]][rank]
    dist.broadcast(sent[1], src=1)
    assert sent[1].tolist() == [3, 4, 5]

stacked = torch.empty(2, 2, device="cuda")
dist.all_gather_into_tensor(stacked, part)
assert stacked.tolist() == [[2, 4], [6, 8]]

received = torch.empty(2, 4, device="cuda")
sends = [dist.P2POp(dist.isend, mine, peer) for peer in (0, 1)]
for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, received[peer], peer) for peer in (0, 1)]):
    work.wait()
assert received.tolist() == [[0, 1, 2, 3], [2, 3, 4, 5]]

torch.manual_seed(rank)
first = FullyShardedDataParallel(nn.Linear(4, 2), device_id=rank, sync_module_states=True)
dist.all_gather_into_tensor(stacked, first(mean).detach())
assert torch.equal(*stacked) and next(first.parameters()).is_cuda

offloaded = FullyShardedDataParallel(nn.Linear(4, 2, bias=False), device_id=rank, cpu_offload=CPUOffload(True))
offloaded(mine).sum().backward()
assert next(offloaded.parameters()).grad.tolist() == [1, 2, 3, 4]

mesh = init_device_mesh("cuda", (2,))
assert mine.to(mesh.device_type) is mine
second = fully_shard(nn.Linear(4, 2), mesh=mesh)
second(mine.cpu()).sum().backward()
assert second.weight.to_local().is_cuda and second.weight.grad.full_tensor().tolist() == [[1, 2, 3, 4]] * 2
assert second.weight.grad.cpu().zero_().to_local().is_cpu and second.weight.grad.to_local().all()

batch, weights = torch.arange(30.0).view(5, 2, 3).sin().requires_grad_(), torch.arange(30.0).view(5, 2, 3).cos()
whole, rows = nn.BatchNorm1d(2), slice(2) if rank == 0 else slice(2, 5)
synced = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(2).cuda(), device_ids=[rank])
local = batch.detach()[rows].requires_grad_()
got, expected = synced(local), whole(batch)
(got * weights[rows]).sum().backward()
(expected * weights).sum().backward()
torch.testing.assert_close((got, local.grad), (expected[rows], batch.grad[rows]))
torch.testing.assert_close(2 * synced.module.weight.grad, whole.weight.grad)
torch.testing.assert_close(synced.module.state_dict(), whole.state_dict())
dist.destroy_process_group()
sys.stdout.flush()
os._exit(0)  # gloo's threads may still be freeing tensors, and would abort a Python that shuts down
