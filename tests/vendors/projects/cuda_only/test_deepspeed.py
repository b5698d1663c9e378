"""DeepSpeed without its CUDA extensions."""

import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.op_builder import FusedLambBuilder


@pytest.fixture(scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("LOCAL_RANK", "0")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.mark.parametrize(("stage", "offload"), [(1, "none"), (2, "cpu"), (3, "none")])
def test_zero_trains_as_pytorch_does(one_rank, stage, offload):
    model, x, options = torch.nn.Linear(4, 4), torch.randn(2, 4), {"lr": 0.1, "weight_decay": 0.5}
    plain = copy.deepcopy(model)
    config = {"train_batch_size": 2, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
    if offload == "cpu":
        config["zero_optimization"]["offload_optimizer"] = {"device": offload}
        config["optimizer"] = {"type": "AdamW", "params": options}
    fused = None if "optimizer" in config else FusedAdam(model.parameters(), **options)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), optimizer=fused, config=config)[0]
    optimizer = torch.optim.AdamW(plain.parameters(), **options)
    for _ in range(3):
        loss, expected = engine(x.cuda()).square().sum(), plain(x).square().sum()
        torch.testing.assert_close(loss.cpu(), expected)
        engine.backward(loss)
        engine.step()
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()


def test_its_other_extensions_are_refused():
    with pytest.raises(NotImplementedError, match="'fused_lamb' cannot be redirected"):
        FusedLambBuilder().load()
