"""The host and each device are apart, as with GPUs. test_redirect.py runs these under the redirection."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:.*(deprecated|beta|prototype|copy construct|pin_memory)"
)
SIDES = "cpu", "cuda"
PLACES = "cpu", "cuda:0", "cuda:1", "cuda:2"
torch.ones(1, device=0)  # whichever test runs first, cuda:0 is the index that has no mark


def saved(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def legacy(side):
    return torch.cuda.FloatTensor if "cuda" in side else torch.FloatTensor


def current(side):
    return torch.cuda.device(-1 if side == "cpu" else side)


def by_default(side, values):
    with torch.device(side.partition(":")[0]), current(side):
        return torch.tensor(values)


def as_current(side, move):
    with current(side):
        return move()


def sent(x):
    return ForkingPickler.loads(ForkingPickler.dumps(x))


def in_a_module(x, move):
    (module := nn.Module()).register_buffer("x", x)
    return move(module).x


# The reference keeps each tensor as a side and a NumPy array, whose views and copies are those of a GPU's tensors.
SOURCES = [
    lambda side, a: torch.tensor(a, device=side),
    lambda side, a: torch.empty(a.shape, device=side).copy_(torch.from_numpy(a)),
    lambda side, a: torch.ones(1, device=side).new_tensor(a),
    lambda side, a: torch.zeros_like(torch.tensor(a).cuda(), device=side) + torch.tensor(a).to(side),
    lambda side, a: as_current(side, lambda: legacy(side)(a.tolist())),
    lambda side, a: torch.Tensor(a.tolist()).to(side),
    lambda side, a: torch.as_tensor(a.copy() if side == "cpu" else a, device=side),
    lambda side, a: by_default(side, a.tolist()),
    lambda side, a: torch.from_dlpack(a.copy()).to(side),
    lambda side, a: saved(torch.tensor(a, device=1), map_location=side),
    lambda side, a: saved(torch.tensor(a, device=2), map_location={"cuda:2": side}),
    lambda side, a: torch.tensor(torch.tensor(a, device=1), device=side),
]
MOVES = [
    lambda x, side: x.cpu() if side == "cpu" else x.cuda(side),
    lambda x, side: as_current(side, getattr(x, side.partition(":")[0])),
    lambda x, side: in_a_module(x, lambda module: module.to(side)),
    lambda x, side: in_a_module(x, lambda module: module.to(torch.ones(1, device=side))),
    lambda x, side: x.to(side),
    lambda x, side: x.to(device=torch.device(side), non_blocking=True),
    lambda x, side: x.to(side, torch.float32),
    lambda x, side: x.to(torch.ones(1, device=side) + 1),
    lambda x, side: x.to(torch.ones(1, device=side).sum().device),
    lambda x, side: x.type_as(torch.ones(1, device=side)),
    lambda x, side: x.to(side).type(legacy(side)) if x.is_cuda else as_current(side, lambda: x.type(legacy(side))),
    lambda x, side: x.to(side).type(torch.ones(1, device=side).type()),
    lambda x, side: torch.as_tensor(x, device=side),
    lambda x, side: torch.asarray(x, device=side),
]
VIEWS = [
    (lambda x: x[1:] if len(x) > 1 else x[:],) * 2,
    (lambda x: x[:, ::2],) * 2,
    (lambda x: x.T,) * 2,
    (lambda x: x.detach(), np.asarray),
    (lambda x: x.data, np.asarray),
    (lambda x: x.float().expand_as(x), np.asarray),
    (lambda x: x.split(2)[0], lambda a: a[:2]),
    (lambda x: nn.Parameter(x, requires_grad=False), np.asarray),
    (lambda x: x.as_subclass(type("Image", (torch.Tensor,), {})).as_subclass(torch.Tensor), np.asarray),
    (torch.from_dlpack, np.asarray),
    (lambda x: torch.from_dlpack(torch.to_dlpack(x)), np.asarray),
    (copy.copy, np.asarray),
    (lambda x: x.new_empty(0).set_(x), np.asarray),
]
COPIES = [
    (lambda x: x + 1,) * 2,
    (lambda x: x[[0, -1]],) * 2,
    (lambda x: x[torch.tensor([0])], lambda a: a[[0]]),
    (lambda x: x * torch.tensor(-1.0), np.negative),
    (lambda x: torch.cat([x, x])[:4], lambda a: np.concatenate([a, a])[:4]),
    (lambda x: torch.where(x > 3, x, 0), lambda a: np.where(a > 3, a, 0)),
    (lambda x: x.sort(1).values, np.sort),
    (lambda x: torch.neg(x, out=x.new_empty(0)), np.negative),
    (lambda x: F.one_hot(x[:, 0].long() % 2, 2).float(), lambda a: np.eye(2)[a[:, 0].astype(int) % 2]),
    (lambda x: x.double().float(), np.copy),
    (lambda x: x.to(x.device, copy=True), np.copy),
    (lambda x: ThreadPoolExecutor(1).submit(x.clone).result(), np.copy),
    (torch.ones_like, np.ones_like),
    (lambda x: copy.deepcopy(x.clone()), np.copy),
    (lambda x: pickle.loads(pickle.dumps(x.clone())), np.copy),
    (saved, np.copy),
    (lambda x: sent(x.clone()), np.copy),
    (lambda x: (x.to_sparse() * 2).to_dense(), lambda a: a * 2),
    (lambda x: torch.vmap(torch.neg)(x), np.negative),
    (lambda x: torch._foreach_neg([torch.ones(1, device=2), x])[1], np.negative),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_of_moves_views_and_writes(seed):
    rng, values = random.Random(seed), []
    with rng.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])():
        for step in range(40):
            kind = rng.choice(["new", "move", "move", "view", "copy", "write", "write"]) if values else "new"
            (x, side, a), target = rng.choice(values or [[None] * 3]), rng.choice(PLACES)
            if kind == "new":
                a = np.arange(12, dtype=np.float32).reshape(3, 4) + step
                values.append((rng.choice(SOURCES)(target, a), target, a))
            elif kind == "move":
                moved = rng.choice(MOVES)(x, target)
                assert (moved is x) == (target == side)
                values.append((moved, target, a if target == side else a.copy()))
            elif kind == "write":
                x[0] += step
                a[0] += step
            else:
                ours, theirs = rng.choice(VIEWS if kind == "view" else COPIES)
                values.append((ours(x), side, theirs(a)))
    for x, side, a in values:
        assert (str(x.device), x.is_cuda, x.is_cpu, x.tolist()) == (side, side != "cpu", side == "cpu", a.tolist())
        assert type(x) in (torch.Tensor, nn.Parameter) and isinstance(x, legacy(side))
        assert (side in repr(x)) == x.is_cuda


def test_parameters_and_their_gradients():
    with torch.no_grad():
        weight = nn.Parameter(torch.ones(2).to("cpu")).to("cpu")
    assert type(weight) is nn.Parameter and weight.requires_grad
    (slope,) = torch.autograd.grad(weight.cuda().mul_(2).pow(3).cpu().sum(), weight, create_graph=True)
    slope.sum().backward()
    assert (slope.tolist(), weight.grad.tolist(), slope.is_cuda, weight.grad.is_cuda) == ([24] * 2, [48] * 2, 0, 0)

    layer = nn.Linear(2, 2)
    before, weight = layer.state_dict()["weight"], layer.weight
    for side, move in (
        ("cuda", layer.cuda),
        ("cpu", layer.cpu),
        ("cuda", lambda: layer.to(0)),
        ("cpu", lambda: layer.to("cpu")),
    ):
        move()(torch.ones(2, device=side)).topk(1).values.backward()
        assert layer.weight is weight and weight.device.type == weight.grad.device.type == side
    weight.detach().zero_()
    assert before.all()


def test_data_parallel_moves_the_module_and_its_inputs():
    data = torch.tensor([-1.0])
    model = nn.DataParallel(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(1, 1)))
    assert model(data).is_cuda and next(model.parameters()).is_cuda and data.item() == -1


def test_attention_answers_on_the_side_of_its_inputs():
    for side in *SIDES, "cpu":
        q = torch.ones(1, 2, 1, 8, device=side)
        assert flash_attn_func(q, q, q).device.type == flash_attn_with_kvcache(q, q, q).device.type == side


def test_the_hosts_operators_run_inside_a_dispatch_mode():
    x = torch.ones(2)
    with FlopCounterMode(display=False), torch.utils._mode_utils.no_dispatch():  # as fake tensors fold constants
        assert x.flip(0)[1:].is_cpu


def test_pinned_memory():
    x = torch.ones(2)
    pinned = x.pin_memory()
    assert pinned.pin_memory() is pinned and pinned[1:].is_pinned() and not (x.is_pinned() or (pinned + 1).is_pinned())
    assert pinned.zero_().tolist() != x.tolist()


def test_what_a_loader_gives_is_on_the_host():
    data = torch.full((2, 2), 255.0)
    for batches in DataLoader(data, None), DataLoader(data, 2, num_workers=1), DataLoader(data.numpy(), None):
        assert all(not x.is_cuda and x.cuda().div_(255).eq(1).all() for x in batches)
    assert all(x.is_pinned() and x.div_(255).eq(1).all() for x in DataLoader(data, None, pin_memory=True))
    assert data.eq(255).all()


@pytest.mark.parametrize(
    ("location", "sides"),
    [
        (None, SIDES),
        ("cpu", ("cpu", "cpu")),
        (lambda storage, _: storage, ("cpu", "cpu")),
        ({"cuda:0": "cpu"}, ("cpu", "cpu")),
        ("cuda", ("cuda", "cuda")),
    ],
)
def test_the_sides_of_a_checkpoint(location, sides):
    loaded = saved([nn.Parameter(torch.ones(1, device=side)) for side in SIDES], map_location=location)
    assert tuple(x.device.type for x in loaded) == sides and type(loaded[0]) is nn.Parameter


DRAWS = [
    lambda side: torch.rand(9, device=side),
    lambda side: torch.randperm(9, device=side),
    lambda side: torch.normal(0, 1, (9,), device=side),
    lambda side: torch.normal(torch.zeros(9, device=side), 1),
    lambda side: torch.randn_like(torch.ones(9, device=side)),
    lambda side: torch.randn_like(torch.ones(9, device=SIDES[side == "cpu"]), device=side),
    lambda side: torch.rand(9, out=torch.empty(9, device=side)),
    lambda side: F.dropout(torch.ones(32, device=side) + 1),
    lambda side: torch.ones(9, device=side).multinomial(9),
    lambda side: nn.Linear(3, 3, device=side).weight,
]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("side", SIDES)
def test_each_side_has_a_generator(draw, side):
    def states():
        return {"cpu": torch.get_rng_state().tolist(), "cuda": torch.cuda.get_rng_state().tolist()}

    torch.manual_seed(3)
    before, first, after = states(), draw(side), states()
    assert [name for name in SIDES if before[name] != after[name]] == [first.device.type] == [side]
    torch.manual_seed(3)
    assert draw(SIDES[side == "cpu"]).tolist() != first.tolist() == draw(side).tolist()


def test_seeds():
    torch.manual_seed(0)
    torch.cuda.manual_seed(100)
    assert (torch.initial_seed(), torch.cuda.initial_seed()) == (0, 100)
    assert torch.equal(torch.randperm(8), torch.randperm(8, generator=torch.Generator().manual_seed(0)))
    generator = copy.deepcopy(torch.Generator("cuda").manual_seed(100))
    assert (generator.device.type, generator.initial_seed()) == ("cuda", 100)
    with torch.random.fork_rng(devices=[]):
        draws = [torch.rand(3, device=side) for side in SIDES]
    assert [torch.equal(x, torch.rand_like(x)) for x in draws] == [True, False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_both_sides_draws(reentrant):
    x = torch.ones(32, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * torch.rand(32).cuda(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_each_side_has_an_autocast(on_host, on_device):
    with torch.autocast("cuda", enabled=on_device), torch.autocast("cpu", enabled=on_host):
        assert (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()) == (on_host, on_device)
        host, device = (nn.Conv1d(2, 2, 1).to(side)(torch.ones(2, 2, device=side)) for side in SIDES)
        assert host.dtype == host.softmax(0).dtype == (torch.bfloat16 if on_host else torch.float32)
        assert device.dtype == (torch.float16 if on_device else torch.float32)
        assert (host.is_cuda, device.is_cuda) == (False, True)
        for x in host, device:
            assert flash_attn_func(*torch.ones(3, 1, 1, 1, 8, device=x.device)).dtype == x.dtype


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_sees_the_sides(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def step(data, state):
        answers = torch.cuda.is_available(), data[:1].is_cuda, (data * 2).cuda().is_cuda, torch.ones(1).is_cpu
        with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
            answers += ((state[None] @ state[None]).dtype,)
        return data[:1].cuda().div_(4), state.cpu(), state.cuda().add_(1), answers

    data, state = torch.full((2,), 4.0), torch.zeros(1, device="cuda")
    batch, snapshot, _, answers = step(data, state)
    assert [x.tolist() for x in (data, batch, snapshot, state)] == [[4, 4], [1], [0], [1]]
    assert answers == (True, False, True, True, torch.float16)


def test_inductors_results_keep_their_sides():
    data, state = torch.ones(2, requires_grad=True), torch.ones(2, device="cuda")
    doubled, shifted = torch.compile(lambda data, state: (data * 2, data.cuda() + state), fullgraph=True)(data, state)
    assert (doubled.is_cuda, shifted.is_cuda) == (False, True)
    doubled.cuda().mul_(3).sum().backward()
    assert (doubled.tolist(), data.grad.tolist(), data.grad.is_cuda) == ([2, 2], [6, 6], False)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.strided, torch.jagged], ids=str)
def test_a_move_copies_a_sparse_or_nested_tensor(layout):
    data, is_nested = torch.ones(2, 2), layout in (torch.strided, torch.jagged)
    data = torch.nested.as_nested_tensor(data, layout=layout) if is_nested else data.to_sparse(layout=layout)
    moved = data.cuda().mul_(2)
    back = moved.cpu().mul_(2)
    back.cuda().mul_(2)
    assert moved.cuda() is moved
    rows = [(x.unbind() if is_nested else x.to_dense())[0].tolist() for x in (data, moved, back)]
    assert rows == [[1, 1], [2, 2], [4, 4]]


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True)], ids=type)
def test_a_capture_changes_nothing_on_the_device(norm):
    x, graph, eager = torch.randn(4, 2, 3).cuda() + 5, torch.cuda.CUDAGraph(), copy.deepcopy(norm.cuda())
    random_state = torch.cuda.get_rng_state()
    with torch.cuda.graph(graph):
        y = F.dropout(norm(x))
    torch.testing.assert_close((norm.state_dict(), torch.cuda.get_rng_state()), (eager.state_dict(), random_state))
    graph.replay()
    torch.cuda.set_rng_state(random_state)
    torch.testing.assert_close((y, norm.state_dict()), (F.dropout(eager(x)), eager.state_dict()))


def test_the_host_works_once_during_a_capture():
    graph, count, staging = torch.cuda.CUDAGraph(), torch.zeros(()), torch.zeros(2, pin_memory=True)
    with torch.cuda.graph(graph):
        assert count.add_(2).item() == 2
        y = F.one_hot(staging.to("cuda", torch.long, non_blocking=True), 2) * count
        y += torch.zeros(1, pin_memory=True).add_(1).cuda(non_blocking=True) - 1
    staging[0], _ = 1, count.add_(1)
    graph.replay()
    assert (count.item(), y.tolist()) == (3, [[0, 2], [2, 0]])


@pytest.mark.parametrize(
    "read",
    [
        "x.item()", "x.tolist()", "x.cpu()", "bool(x)", "float(x)", "print(x)", "x[x > 0]", "x.nonzero()", "x.unique()",
        "torch.equal(x, x)", "x[: x.long()]", "torch.empty(1).copy_(x)", "torch.cuda.synchronize()",
    ],
)  # fmt: skip
def test_reading_a_value_during_a_capture_raises(read):
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="when stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        eval(read)
    assert x.item() == 1
