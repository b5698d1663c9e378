"""Several devices in one process. test_redirect.py runs these under the redirection."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from torch import nn
from torch.utils.checkpoint import checkpoint

from .sides import PLACES, saved, sent

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*(deprecated|beta|prototype|invariant)")
every_place = pytest.mark.parametrize("place", PLACES[:3])


def places(*tensors):
    return [str(x.device) for x in tensors]


def test_a_tensor_keeps_its_index_when_the_current_one_changes():
    first, second = torch.zeros(1).cuda(), torch.zeros(1, device=1)
    torch.set_default_device("cuda")
    torch.cuda.set_device(1)
    try:
        made = torch.ones(1), torch.cuda.FloatTensor(1), first.cuda().add_(1), second.cuda().add_(1)
        assert places(first, first + 1, *made) == ["cuda:0"] * 2 + ["cuda:1"] * 4
        assert (first.item(), second.item(), torch.get_default_device().index) == (0, 1, 1)
        assert ThreadPoolExecutor(1).submit(torch.cuda.current_device).result() == 0
    finally:
        torch.cuda.set_device(0)
        torch.set_default_device(None)
    for selection in torch.cuda.device_of(second), torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.Stream(1):
        with selection:
            assert places(first.cuda(), torch.cuda.current_stream()) == ["cuda:1"] * 2


def test_each_index_has_a_generator():
    torch.manual_seed(1)
    state = torch.cuda.get_rng_state(1)
    draws = [F.dropout(torch.rand(9, device=index)).tolist() for index in (0, 1, 5)]
    torch.cuda.set_rng_state(state, 1)
    with torch.cuda.device(2):
        torch.cuda.manual_seed(2)
    assert (
        draws == [F.dropout(torch.rand(9, device=1)).tolist()] * 3 != [F.dropout(torch.rand(9, device=2)).tolist()] * 3
    )
    y = checkpoint(F.dropout, x := torch.ones(32, device=1, requires_grad=True), use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y) and torch.Generator("cuda:1").device == torch.device(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_over_three_places_trains_as_on_one(reentrant):
    def train(devices):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(8, 8).to(device) for device in devices)
        optimizer = torch.optim.AdamW(layers.parameters(), 0.1, foreach=True)
        for _ in range(2):
            x = torch.rand(1, 3, 2, 8)
            for layer in layers:
                x = layer(x.to(layer.weight.device))
                x = x + checkpoint(flash_attn_func, x, x, x, use_reentrant=reentrant)
            assert places(x) == devices[-1:]
            (x[:, torch.tensor([0, 2])].square().sum() * torch.tensor(0.5)).backward()  # as a GPU allows
            nn.utils.clip_grad_norm_(layers.parameters(), 1)
            optimizer.step()
        assert places(*(layer.bias.grad for layer in layers)) == devices
        return [x.tolist() for x in layers.parameters()]

    assert train(["cuda:1", "cpu", "cuda:0", "cuda:2"]) == train(["cuda:0"] * 4)


def test_autocast_and_graphs_on_another_index():
    x, graph = torch.ones(1, 2, 2, 8, device=1), torch.cuda.CUDAGraph()
    with torch.autocast("cpu"):
        assert (x @ x.mT).dtype == torch.float32
    with torch.cuda.device(1), torch.cuda.graph(graph), torch.autocast("cuda"):
        half = x @ x.mT
        results = half, half.sum(), flash_attn_with_kvcache(x, x, x)
    x.fill_(2)
    graph.replay()
    assert [(y.dtype, y.max().item()) for y in results] == [(torch.half, 32), (torch.float, 256), (torch.float, 2)]
    assert places(*results) == ["cuda:1"] * 3


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_data_parallel_splits_the_batch(monkeypatch):
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            y = super().forward(x.mul_(2)) * torch.ones(1).cuda()
            return {"y": y, "index": y.new_tensor(y.device.index), "bias": self.bias.sum()}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    data, model = torch.tensor([[1.0], [2], [30], [50]]), nn.DataParallel(Model(1, momentum=1)).cuda()
    out = model(data)
    out["bias"].sum().backward()
    assert out["y"].flatten().round().tolist() == [-1, 1, -1, 1]
    assert (out["index"].tolist(), model.module.running_mean.item(), model.module.bias.grad.item()) == ([0, 1], 3, 2)
    assert places(*out.values()) == ["cuda:0"] * 3 and data[0] == 1
    with torch.autocast("cuda"):
        assert nn.DataParallel(nn.Linear(1, 1).cuda())(data).dtype == torch.half


@every_place
def test_files(place, tmp_path):
    safetensors.torch.save_file({"x": torch.ones(1, device=2)}, tmp_path / "x")
    loaded = [safetensors.torch.load_file(tmp_path / "x", place)["x"]]
    loaded += saved([x := torch.ones(2, device=2), x[1:]], map_location={"cuda:2": place})
    loaded.append(saved(x, map_location=lambda storage, _: storage.cuda(place) if "cuda" in place else storage))
    if hasattr(torch.jit, "script"):
        torch.jit.save(torch.jit.script(nn.Linear(1, 1)), file := io.BytesIO())
        loaded.append(torch.jit.load(io.BytesIO(file.getvalue()), place).weight)
    layer = nn.Linear(1, 1, device="meta")
    layer.load_state_dict(nn.Linear(1, 1, device=place).state_dict(), assign=True)
    assert {*places(*loaded, layer.weight, x.to(place).untyped_storage())} == {place}


@every_place
def test_a_tensor_that_is_sent_to_a_process_shares_its_memory(place):
    x = nn.Parameter(torch.zeros(1, device=place))
    (y := sent(x)).detach().add_(1)
    assert (places(x, y), type(y), x.item()) == ([place] * 2, nn.Parameter, 1)


@every_place
def test_results_that_pytorch_builds_on_new_tensors(place):
    x, rnn = torch.ones(2, 3, 4, device=place), nn.utils.rnn
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True, device=place), 1).eval()
    with torch.no_grad():  # where it makes a nested tensor
        encoded = encoder(x, src_key_padding_mask=torch.tensor([[0, 0, 1]] * 2, device=place).bool())
    results = [
        encoded, rnn.pad_sequence(list(x)), rnn.pad_packed_sequence(rnn.pack_sequence(list(x)))[0], F.max_pool1d(x, 2),
        nn.LSTM(4, 2, bias=False, device=place)(x)[0], torch.sparse.mm(x[0].to_sparse(), x[0].T),
        x[0].to_sparse_csr() @ x[0].T, torch.nested.nested_tensor([[1.0]], device=place),
        torch.nested.nested_tensor(list(x.cuda(2)), layout=torch.jagged).to(place).offsets(),
    ]  # fmt: skip
    assert places(*results) == [place] * len(results)


LAYOUTS = {
    "coo": (torch.Tensor.to_sparse, lambda x: (x * 2).coalesce().t().to_dense()),
    "csr": (torch.Tensor.to_sparse_csr, lambda x: (x * 2).to_dense()),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8), lambda x: x.relu().dequantize() * 2),
    "nested": (lambda x: torch.nested.as_nested_tensor(list(x)), lambda x: (x * 2).to_padded_tensor(0)),
    "jagged": (
        lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
        lambda x: torch.stack((x * 2).unbind()),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@every_place
def test_other_layouts_keep_their_places(place, layout):
    (make, doubled), dense = LAYOUTS[layout], torch.ones(2, 2, device=place)
    x = make(dense)
    copied = x.clone() if layout in ("csr", "nested") else copy.deepcopy(x)  # PyTorch cannot copy these so
    assert places(x, x.detach(), copied, doubled(x), saved(x, weights_only=False)) == [place] * 5 and x.to(place) is x
    for target in {*PLACES} - {place}:
        moved = x.to(target)
        assert places(moved, doubled(moved), x) == [target, target, place] and doubled(moved).eq(2).all()
        moved.copy_(make(dense * 0)) if layout == "quantised" else moved.mul_(0)
        assert doubled(x).eq(2).all()


@every_place
def test_sparse_tensors_from_parts_and_from_gradients(place):
    values = torch.ones(1, device=2)
    x = torch.sparse_coo_tensor([[0]], values, device=place)
    x.add_(x)._values().add_(1)
    embedding = nn.Embedding(2, 2, sparse=True, device=place)
    embedding(torch.tensor([0], device=place)).sum().backward()
    assert (places(x, x._values(), embedding.weight.grad.to_dense()), values.item()) == ([place] * 3, 1)
    assert places(torch.sparse_coo_tensor(torch.tensor([[0]]), values)) == ["cuda:2"]


@every_place
def test_gradients_are_beside_their_inputs(place):
    x = torch.rand(3, 3, device=place, requires_grad=True)
    for compute in (
        torch.trace,
        lambda x: x.index_put((torch.tensor([0]),), x[1]),
        lambda x: x.topk(1)[0],
        lambda x: x.to(2),
    ):
        (gradient,) = torch.autograd.grad(compute(x).sum(), x)
        assert places(gradient, torch.func.grad(lambda x: compute(x).sum())(x)) == [place] * 2  # noqa: B023
    (y := x * 2).register_hook(lambda gradient: seen.extend(places(gradient)))
    seen = []
    y.trace().backward()
    assert seen == [place]
    assert places(torch.vmap(lambda row: row.to(2).zero_())(x.detach())) == ["cuda:2"] and x.all()


def test_compiled_code_follows_the_indices():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        noise = checkpoint(lambda x: x + torch.rand(2, device=x.device), x, use_reentrant=False)
        return noise, x.to("cuda:1").add_(1), torch.rand(2), x.device

    for place in PLACES:
        results = []
        for run in step, step.__wrapped__:
            torch.manual_seed(0)
            x = torch.zeros(2, device=place)
            *tensors, device = run(x)
            results.append((str(device), places(*tensors), [y.tolist() for y in (x, *tensors)]))
        assert results[0] == results[1]
