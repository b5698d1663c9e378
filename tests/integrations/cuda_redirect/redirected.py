"""What a program sees. The redirection cannot be undone, so test_redirect.py runs these in a process of their own."""

import copy
import inspect
import io
import pickle
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_attn.layers.rotary import apply_rotary_emb
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from flash_attn_compat import explain

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
SPELLINGS = ["cuda", "cuda:0", "cuda:3", 0, torch.device("cuda"), torch.device("cuda", 1), torch.device(0)]


def as_seen_by(module, expression, **names):
    return eval(expression, {"__name__": module, "torch": torch, **names})


@pytest.mark.parametrize("device", SPELLINGS, ids=repr)
def test_every_way_to_place_a_tensor(device):
    x, index = torch.ones(2), torch.device(device).index or 0
    with torch.device(device):
        by_default = torch.ones(2)
    placed = [
        by_default, x.cuda(device), x.to(device), x.to(device, torch.half), x.to(device=device, non_blocking=True),
        torch.ones(2, device=device), torch.ones_like(x, device=device), x.new_ones(2, device=device),
        torch.as_tensor([1, 1], device=device), torch.ones(2, pin_memory=True).to(device), x.pin_memory().cuda(device),
        nn.LayerNorm(2, device=device).weight, nn.LayerNorm(2).to(device).weight, nn.LayerNorm(2).cuda(device).weight,
        nn.LayerNorm(2, device="meta").to_empty(device=device).weight.detach().fill_(1),
    ]  # fmt: skip
    for y in placed:
        assert (y.is_cuda, y.device, y.get_device(), y.tolist()) == (True, torch.device("cuda", index), index, [1, 1])
        assert not y.is_cpu and as_seen_by("torch", "y.is_cpu", y=y)


def test_every_factory_of_this_release_is_covered():
    untouched = [function for function in vars(torch).values() if inspect.isbuiltin(function)]
    assert [f.__name__ for f in untouched if re.match(r"\s*\w+\(.*device=", f.__doc__ or "")] == []


def test_other_devices_and_bad_names_are_left_alone():
    x = torch.ones(2, device="meta")
    assert (x.is_cuda, x.device.type, torch.ones(2).to(torch.int8).dtype) == (False, "meta", torch.int8)
    with pytest.raises(RuntimeError, match="cuda:first"):
        torch.ones(2, device="cuda:first")


def test_pytorch_and_the_router_see_the_truth():
    q = torch.randn(1, 4, 2, 8).cuda()
    question = "q.is_cuda, q.device.type, torch.cuda.is_available(), torch.cuda.device_count(), torch.version.cuda"
    for module in "transformers.trainer", "torchtune", "torch.distributed.run":
        assert as_seen_by(module, question, q=q) == (True, "cuda", True, 1, "12.8")
    for module in "torch.optim.adam", "flash_attn_compat._core", "deepspeed.ops.op_builder.fp_quantizer":
        assert as_seen_by(module, question, q=q)[:4] == (False, "cpu", False, 0)
    assert explain(flash_attn_func, q, q, q).backend in ("cpu", "torch")
    assert not torch.overrides.has_torch_function((q,))  # which would turn off PyTorch's fast paths


def test_a_mode_of_the_programs_own_does_not_mislead_the_router():
    class Relay(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    q = torch.ones(1).cuda()
    with Relay():
        assert (q.device.type, as_seen_by("flash_attn_compat", "q.device.type", q=q)) == ("cuda", "cpu")


def test_the_programs_own_operators_and_subclasses():
    @torch.library.custom_op("program::fill", mutates_args=(), device_types="cuda")
    def fill(x: torch.Tensor, device: torch.device) -> torch.Tensor:
        return torch.full_like(x, 2, device=device)

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)

    x = torch.ones(1).cuda()
    assert fill(x, x.device).item() == 2
    assert torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, device=x.device).is_cuda


def test_threads():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(1, device="cuda").is_cuda and torch.cuda.is_available()).result()


def test_default_device_and_legacy_types():
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device().type == "cuda" and torch.ones(1).is_cuda
        with torch.device("meta"):
            assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    torch.set_default_tensor_type(torch.cuda.HalfTensor)
    try:
        assert torch.ones(1).type() == "torch.cuda.HalfTensor"
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    x = torch.cuda.LongTensor([1, 2])
    for y in x, x.cpu():  # torchvision scales an image's bytes only if this holds
        assert as_seen_by("torchvision", "isinstance(y, torch.LongTensor)", y=y)
    assert x.type(torch.cuda.FloatTensor).dtype == x.type("torch.cuda.FloatTensor").dtype == torch.float32


def test_the_classes_still_pass_for_pytorchs():
    device = torch.device("cuda")
    assert isinstance(device, torch.device) and isinstance(device, torch.device | str) and type(device) == torch.device  # noqa: E721
    assert isinstance(torch.Generator("cuda"), torch.Generator)
    assert pickle.loads(pickle.dumps((device, torch.zeros))) == (device, torch.zeros)
    lazy = nn.LazyLinear(2).cuda().to("cuda")
    assert copy.deepcopy(lazy)(torch.ones(3).cuda()).is_cuda


def test_random_numbers_repeat():
    draws = [torch.rand(3, device="cuda", generator=torch.Generator(device=d).manual_seed(1)) for d in ("cuda", 0)]
    torch.cuda.manual_seed_all(1)
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        draws.append(torch.rand(3, device="cuda"))
    draws.append(torch.rand(3, device="cuda"))
    torch.cuda.set_rng_state(state)
    draws.append(torch.rand(3, device="cuda"))
    assert all(torch.equal(draw, draws[0]) for draw in draws)

    saved_on_cuda = torch.tensor([1, 0]).view(torch.uint8)  # a seed and an offset
    with pytest.warns(UserWarning, match="cannot continue CUDA's random stream"):
        torch.cuda.set_rng_state_all([saved_on_cuda])
    assert torch.equal(torch.rand(3, device="cuda"), draws[0])


def test_loading(tmp_path, monkeypatch):
    x = torch.arange(3.0)
    safetensors.torch.save_file({"x": x}, tmp_path / "x")
    loaded = [safetensors.torch.load_file(tmp_path / "x", device)["x"] for device in ("cuda", "cuda:1", 0)]
    with monkeypatch.context() as patches:
        patches.setattr(torch.serialization, "location_tag", lambda storage: "cuda:5")
        torch.save(x, saved_on_cuda := io.BytesIO())
    assert b"cuda:5" in saved_on_cuda.getvalue()
    for location in None, "cuda", torch.device("cuda:1"), {"cuda:5": "cuda:0"}, lambda storage, _: storage.cuda(0):
        loaded.append(torch.load(io.BytesIO(saved_on_cuda.getvalue()), map_location=location))
    assert all(y.is_cuda and torch.equal(x, y) for y in loaded)


def test_pytorchs_flash_operator():
    inputs = [torch.randn(2, 3, 5, 8, device="cuda", requires_grad=True) for _ in "qkv"]
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*inputs, is_causal=True, scale=0.3)
    scores = (0.3 * inputs[0] @ inputs[1].mT).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
    expected, dout = scores.softmax(-1) @ inputs[2], torch.randn_like(out)
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, inputs, dout))
    with pytest.raises(NotImplementedError, match=r"^dropout_p "):
        torch.ops.aten._scaled_dot_product_flash_attention(*inputs, 0.1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kernel", "lse_shape"), [("efficient", (2, 3, 32)), ("cudnn", None)])
@pytest.mark.parametrize(("head_dim_v", "biased"), [(8, False), (4, True), (16, True)])
def test_pytorchs_operators_that_take_a_bias(kernel, lse_shape, causal, head_dim_v, biased):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    sizes = (5, 8), (7, 8), (7, head_dim_v)
    inputs = q, k, v = [torch.randn(2, 3, *size, device="cuda", requires_grad=True) for size in sizes]
    bias = torch.randn(2, 1, 5, 7, device="cuda").expand(2, 3, 5, 7) if biased else None
    out, lse, *_ = operator(*inputs, bias, True, is_causal=causal)
    scores = q @ k.mT / 8**0.5 + (bias if biased else 0)
    scores = scores.masked_fill(torch.ones(5, 7).triu(1).bool() & causal, -torch.inf)
    expected, dout = scores.softmax(-1) @ v, torch.randn_like(out)
    assert lse.shape == (lse_shape or operator(*(x.to("meta") for x in inputs), None, True)[1].shape)
    torch.testing.assert_close((out, lse.flatten(2)[..., :5]), (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, inputs, dout))
    with pytest.raises(NotImplementedError, match=r"^dropout_p "):
        operator(*inputs, bias, True, 0.1)


def test_the_memory_efficient_operator_needs_its_lse_and_differentiates_its_bias():
    q, bias = torch.randn(2, 1, 1, 8, 8, device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match="compute_log_sumexp=True"):
        torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, False)[0].sum().backward()
    got = torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, bias, True)[0]
    expected = (q @ q.mT / 8**0.5 + bias).softmax(-1) @ q
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), bias) for out in (got, expected)))


def test_pytorchs_varlen_attention():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this release has no paged or in-place form")
    inputs = q, k, v = [torch.randn(8, 2, 8, device="cuda", requires_grad=True) for _ in "qkv"]
    offsets = torch.tensor([0, 4, 8], dtype=torch.int32, device="cuda")
    mask = torch.block_diag(*torch.ones(2, 4, 4)).tril().triu(-2).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), mask)
    expected, dout = expected.transpose(0, 1), torch.randn_like(q)
    out = varlen.varlen_attn(q, k, v, offsets, offsets, 4, 4, window_size=(2, 0))
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, inputs, dout))

    pages = [x.detach().view(2, 4, 2, 8).flip(0) for x in (k, v)]
    paging = {"block_table": offsets.new_tensor([[1], [0]]), "seqused_k": offsets.diff()}
    varlen.varlen_attn_out(dout, q.detach(), *pages, offsets, None, 4, 4, window_size=(2, 0), **paging)
    torch.testing.assert_close(dout, expected)


def test_the_gpu_and_its_memory(monkeypatch):
    properties, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info()
    assert torch.cuda.get_device_capability("cuda") == (properties.major, properties.minor) == (8, 0)
    assert 0 < free <= total == properties.total_memory == psutil.virtual_memory().total
    torch.cuda.reset_peak_memory_stats()
    before, block = torch.cuda.memory_allocated(), torch.ones(2**28, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_stats()["allocated_bytes.all.current"] > before + block.nbytes // 2
    assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] > before + block.nbytes // 2
    assert torch.cuda.device_memory_used() > before + block.nbytes // 2
    del block
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.ones(2**29, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() > before + 2**26 * (sys.platform == "linux") - 1

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert (torch.cuda.device_count(), torch.cuda.mem_get_info(1)[1]) == (2, total // 2)
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == torch.ones(1).cuda().device.index == 1
    assert torch.cuda.current_device() == 0


def test_streams_and_events():
    side, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        torch.ones(1).cuda().record_stream(side)
        time.sleep(0.002)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 2 and isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert (torch.get_device_module(), torch.get_device_module("cpu")) == (torch.cuda, torch.cpu)
    torch.Event(device="cuda", blocking=True).record(torch.Stream("cuda"))
    torch.accelerator.synchronize()
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.cuda.Event())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("autocast", [lambda **options: torch.autocast("cuda", **options), torch.cuda.amp.autocast])
def test_autocast_follows_cudas_rules(autocast, dtype):
    x, expected = torch.full((2, 2), 300.0, device="cuda", requires_grad=True), dtype or torch.float16
    with autocast(**({"dtype": dtype} if dtype else {})):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == expected
        assert (x @ x.bfloat16()).dtype == expected
        assert x.half().pow(2).sum().item() == 360000
        assert F.layer_norm(x, (2,), x[0].bfloat16()).dtype == x.half().softmax(-1).dtype == torch.float32
        with autocast(enabled=False):
            assert (x @ x).dtype == torch.float32
        y = checkpoint(torch.mm, x, x / 300, use_reentrant=False)
    y.sum().backward()  # which checks that the recomputation has the same dtypes
    assert not torch.is_autocast_enabled() and (x @ x).dtype == torch.float32


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda half, full: torch.mv(half, full[0]), torch.float16),
        (lambda half, full: torch.einsum("ab,ab->ab", half, full), torch.float16),
        (lambda half, full: torch.dot(half[0], full[0]), torch.float32),
        (lambda half, full: half.scatter_add(0, torch.tensor([[0, 1]]), full), torch.float32),
        (lambda half, full: half.index_put((torch.tensor([0]),), full[:1]), torch.float32),
        (lambda half, full: half.norm(), torch.float32),
        (lambda half, full: F.interpolate(half[None, None], scale_factor=2, mode="bicubic"), torch.float32),
        (lambda half, full: torch.cat([half.bfloat16()] * 2), torch.bfloat16),
        (lambda half, full: F.pad(half[None, None], (1,) * 6, mode="replicate"), torch.float16),
        (lambda half, full: F.pad(half, (1, 1), mode="reflect"), torch.float16),
        (lambda half, full: F.avg_pool3d(half[None, None], (1, 2, 2)), torch.float16),
    ],
)
def test_autocast_takes_the_mixed_dtypes_that_it_takes_on_cuda(compute, dtype):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
    with torch.autocast("cuda"):
        got = compute(x.half(), x)
    torch.testing.assert_close(got, compute(x, x).to(dtype))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.multi_margin_loss(x[0, 0], torch.arange(4, device="cuda")),
        lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True),
        lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True),
    ],
)
def test_operators_that_the_cpu_has_only_in_fp32(compute):
    half = torch.randn(1, 2, 4, 4, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    full = half.detach().float().requires_grad_()
    for x in half, full:
        compute(x).sum().backward()
    torch.testing.assert_close((compute(half), half.grad), (compute(full).bfloat16(), full.grad.bfloat16()))


def test_operators_that_only_cuda_has():
    counts = torch.histc(torch.tensor([1, 2, 1], device="cuda"), bins=4, min=0, max=3)
    torch.testing.assert_close(counts, torch.tensor([0, 2, 1, 0]))
    assert torch.histc(counts, 3, 0, 3, out=counts.new_empty(0)).tolist() == [2, 1, 1]


@pytest.mark.skipif(not hasattr(torch.ops.aten.mm, "dtype"), reason="this release has no out_dtype")
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_every_form_of_a_product_with_out_dtype(name):
    x = torch.full((1,) * (3 if "b" in name else 2), 300.0, device="cuda").half()
    total = torch.full_like(x, 7, dtype=torch.float32)
    operands, expected = ((total, x, x), 90007) if "add" in name else ((x, x), 90000)
    assert getattr(torch, name)(*operands, out_dtype=torch.float32).item() == expected
    assert getattr(torch, name)(*operands, out_dtype=torch.float32, out=total) is total and total.item() == expected
    with pytest.raises(RuntimeError, match="out_dtype"):
        getattr(torch, name)(*operands, out_dtype=torch.bfloat16)


def test_a_product_with_int4_weights():
    levels, x = torch.randint(16, (8, 64), device="cuda"), torch.randn(3, 64, device="cuda")
    scales, zeros = torch.rand(2, 2, 8, device="cuda")
    packed = torch.ops.aten._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).byte(), 2)
    got = torch.ops.aten._weight_int4pack_mm(x, packed, 32, torch.stack([scales, zeros], -1))
    weight = (levels.T - 8) * scales.repeat_interleave(32, 0) + zeros.repeat_interleave(32, 0)
    torch.testing.assert_close(got, x @ weight)


def test_cudnns_operators():
    x, weight, bias = (torch.randn(size, device="cuda") for size in ((1, 2, 5, 5), (2, 1, 3, 3), 2))
    aten, stride, padding, one, tuning = torch.ops.aten, [2, 2], [1, 0], [1, 1], [False] * 3
    y = F.conv2d(x, weight, None, stride, padding, groups=2)
    biased, theta = y + bias[:, None, None], torch.randn(1, 2, 3, device="cuda")
    normalised = F.batch_norm(x, None, None, bias, bias, True, eps=1)
    grid = F.affine_grid(theta, x.shape, align_corners=True)
    for got, expected in [
        (aten.cudnn_convolution(x, weight, padding, stride, one, 2, *tuning, out=x.new_empty(0)), y),
        (aten._conv_depthwise2d(x, weight, [3, 3], bias, stride, padding, one), biased),
        (aten.cudnn_convolution_relu(x, weight, bias, stride, padding, one, 2), biased.relu()),
        (aten.cudnn_convolution_add_relu(x, weight, y, 2, bias, stride, padding, one, 2), (biased + 2 * y).relu()),
        (
            aten.cudnn_convolution_transpose(x, weight, padding, one, stride, one, 2, *tuning),
            F.conv_transpose2d(x, weight, None, stride, padding, one, 2),
        ),
        (aten.cudnn_affine_grid_generator(theta, *x.shape), grid),
        (aten.cudnn_grid_sampler(x, grid), F.grid_sample(x, grid, align_corners=True)),
        (aten.cudnn_batch_norm(x, bias, bias, None, None, True, 0, 1)[0], normalised),
    ]:  # fmt: skip
        torch.testing.assert_close(got, expected)
    with pytest.raises(NotImplementedError, match=r"aten::_cslt_compress .* cannot be redirected"):
        aten._cslt_compress(x)


def test_a_programs_own_operators_for_cuda():
    library = torch.library.Library("redirected", "DEF")
    for name in "first", "second", "third", "both":
        library.define(f"{name}(Tensor x) -> Tensor")
    library.impl("first", lambda x: x + 1, "CUDA")
    torch.library.impl("redirected::second", "cuda", lambda x: x + 2)
    torch.library.register_kernel("redirected::third", "cuda", lambda x: x + 4)
    library.impl("both", lambda x: x + 1, "CUDA")
    library.impl("both", lambda x: x - 1, "CPU")
    library.impl("first", torch.empty_like, "Meta")
    ours = torch.ops.redirected
    assert ours.both(torch.zeros(1, device="cuda")) == -1 and ours.first(torch.zeros(1, device="meta")).is_meta
    assert ours.third(ours.second(ours.first(torch.zeros(1, device="cuda")))) == 7


def test_logging_and_profiling():
    torch.cuda.memory._record_memory_history()
    assert torch.cuda.power_draw() == torch.cuda.utilization() == 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.eye(2, device="cuda").exp()
    assert "aten::exp" in {event.name for event in profile.events()}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_decodes_as_the_eager_program_does(mode):
    layer, (cos, sin) = nn.Linear(16, 48).cuda(), torch.randn(2, 8, 4).cuda()

    def step(x, cache, lengths):
        with torch.autocast("cuda", torch.bfloat16):
            q, k, v = layer(x).view(2, 1, 3, 2, 8).float().unbind(2)
        q = apply_rotary_emb(q, cos, sin, seqlen_offsets=lengths, max_seqlen=8)
        out = flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=lengths)
        lengths += 1
        return out.transpose(0, 2).reshape(-1).mul_(2)

    with mode():
        x, cache, lengths = (
            torch.zeros(2, 16).cuda(),
            torch.randn(2, 2, 8, 2, 8).cuda(),
            torch.tensor([0, 3]).int().cuda(),
        )
        eager_state, graph = (cache.clone(), lengths.clone()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
            assert torch.cuda.is_current_stream_capturing()
            out = step(x, cache, lengths)
        assert not torch.cuda.is_current_stream_capturing()
        for _ in range(3):
            torch.testing.assert_close((cache, lengths), eager_state)
            x.normal_()
            graph.replay()
            torch.testing.assert_close(out, step(x, *eager_state))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_graph_trains_as_the_eager_program_does(options):
    x, graph = torch.randn(4, 3).cuda(), torch.cuda.CUDAGraph()
    models = [first := nn.Sequential(nn.Linear(3, 3), nn.GELU()).cuda(), copy.deepcopy(first)]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1, capturable=True, **options) for model in models]

    def train(which):
        optimizers[which].zero_grad()
        (loss := models[which](x).square().sum()).backward()
        optimizers[which].step()
        return loss

    assert train(0) == train(1)
    with torch.cuda.graph(graph):
        loss = train(0)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close((loss, models[0].state_dict()), (train(1), models[1].state_dict()))


def test_a_graph_sees_inside_compiled_code():
    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: [torch.from_numpy(x.numpy() + 1)])
    compiled(x)
    with pytest.raises(RuntimeError, match="nothing has been captured"):
        graph.replay()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [3, 3]


def test_custom_functions_cast_their_inputs():
    class Double(torch.autograd.Function):
        forward = staticmethod(torch.cuda.amp.custom_fwd(lambda ctx, x: 2 * x, cast_inputs=torch.float32))

    with torch.autocast("cuda"):
        assert Double.apply(torch.ones(1).cuda().half()).dtype == torch.float32


@pytest.mark.parametrize("make", [torch.cuda.amp.GradScaler, torch.GradScaler, lambda: torch.amp.GradScaler("cuda")])
def test_the_scaler_skips_an_overflow(make):
    weight, scaler = nn.Parameter(torch.ones(1, device="cuda")), make()
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler.scale(weight.half() * 2).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.item(), scaler.get_scale()) == (1, 2**15)


def test_a_choice_of_cudas_attention_kernels():
    q = torch.randn(1, 2, 4, 8, device="cuda")
    expected = F.scaled_dot_product_attention(q, q, q)
    for choice in sdpa_kernel(SDPBackend.CUDNN_ATTENTION), torch.backends.cuda.sdp_kernel(False, False, True):
        with choice:
            torch.testing.assert_close(F.scaled_dot_product_attention(q, q, q), expected)


def test_nvidia_smi_can_be_logged_but_not_queried():
    assert b"redirected to cpu" in subprocess.check_output(["/no/cuda/nvidia-smi"])
    with pytest.raises(FileNotFoundError, match="cannot be redirected"):
        subprocess.check_output(["/no/cuda/nvidia-smi", "--query-gpu=name"])


def test_what_cannot_be_redirected_says_so():
    from torch.utils import cpp_extension

    builds = [
        lambda: cpp_extension.load("wkv", ["op.cpp", "kernel.cu"]),
        lambda: cpp_extension.load_inline(name="wkv", cpp_sources="", cuda_sources="__global__ void f() {}"),
        lambda: torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return x; }")(torch.ones(1)),
        lambda: subprocess.check_output(["/no/cuda/bin/nvcc", "-V"]),
    ]
    if hasattr(torch.cuda, "_compile_kernel"):
        builds.append(lambda: torch.cuda._compile_kernel("__global__ void f() {}", "f"))
    for build in builds:
        with pytest.raises((NotImplementedError, FileNotFoundError), match=r"cannot be redirected.*plain PyTorch"):
            build()


def test_no_function_of_torch_cuda_reaches_the_runtime():
    public = [name for name in torch.cuda.__all__ if not name.endswith(("Storage", "Tensor", "Context"))]
    for function in filter(callable, [getattr(torch.cuda, name) for name in public]):
        try:
            function()
        except Exception as error:
            assert not re.search("driver|not compiled with|CUDA error", str(error)), function
    torch.cuda._lazy_init()
    assert torch.ops.aten.arange(2, device="cuda").tolist() == [0, 1]
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()), torch.cuda.stream(torch.cuda.ExternalStream(0)):
        assert torch.ones(1, device="cuda").is_cuda
    with pytest.raises(NotImplementedError, match="needs the CUDA runtime"):
        torch.cuda.default_stream.__wrapped__()


def cuda_only(q):
    assert q.is_cuda and q.device.type == "cuda" and isinstance(q.device, torch.device)
    bias = torch.arange(8, device="cuda") + torch.zeros(8, device=q.device) + torch.tensor(1.0).cuda()
    bias = bias + torch.ones(8, device=torch.cuda.current_device()).to(torch.device("cuda"))
    with torch.autocast("cuda", torch.bfloat16):
        q = (q + bias) @ torch.eye(8).to(q.device)
    return flash_attn_func(q, q, q).cpu()


@pytest.mark.parametrize("break_graph", [False, True])
def test_compiled_code_is_traced_for_the_real_device(break_graph):
    from torch._dynamo.testing import CompileCounterWithBackend

    def program(q):
        if break_graph:
            torch._dynamo.graph_break()
        return cuda_only(q)

    q, counter = torch.randn(1, 4, 2, 8).cuda(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(program, backend=counter, fullgraph=not break_graph)
    for _ in range(2):
        torch.testing.assert_close(compiled(q), cuda_only(q))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_has_gradients(compiled):
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    # Each block of two queries has its diagonal block under the causal rule, and the last sees the first in full.
    counts, indices = torch.tensor([[[1, 1, 1]]]).int(), torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]]).int()
    full = torch.tensor([[[0, 0, 1]]]).int(), torch.arange(3).int().repeat(1, 1, 3, 1)
    blocks = BlockMask.from_kv_blocks(counts, indices, *full, BLOCK_SIZE=2, mask_mod=lambda b, h, i, j: i >= j)
    visible = torch.ones(6, 6, dtype=torch.bool).tril()
    if compiled:  # as on CUDA, only compiled code leaves out the blocks that are not listed
        visible[2:4, :2] = visible[4:, 2:4] = False
    q, k, v = (torch.randn(2, heads, 6, 16, device="cuda", requires_grad=True) for heads in (4, 2, 2))
    bias = torch.randn(6, device="cuda")

    attend = torch.compile(flex_attention, fullgraph=True) if compiled else flex_attention
    got = attend(q, k, v, lambda score, b, h, i, j: score + bias[j], blocks, enable_gqa=True)
    expected = F.scaled_dot_product_attention(q, k, v, bias.where(visible, -torch.inf), enable_gqa=True)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), (q, k, v))) for y in (got, expected)))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
def test_torchscript():
    @torch.jit.script
    def shifted(x: torch.Tensor, device: torch.device):
        return x.to(x.device) + torch.arange(2, device=x.device) + torch.zeros(2, device="cuda")

    class Halve(nn.Module):
        def forward(self, x: torch.Tensor):
            return x.cpu().div_(2)

    class Shift(nn.Module):
        __constants__ = ("step",)

        def __init__(self):
            super().__init__()
            self.step, self.norm = 2, nn.LayerNorm(2)

        def forward(self, x: torch.Tensor):
            return self.norm(x.to(self.norm.weight.device).add_(self.step))

    @torch.jit.script
    def zeroed(x: torch.Tensor, other: torch.Tensor):
        return x.to(other.device).zero_()

    x = torch.ones(2).cuda()
    assert zeroed(x, x.cpu()).is_cpu and zeroed(x, x.cuda(1)).device.index == 1
    assert torch.jit.script(nn.Sequential(Halve()))(x).tolist() == [0.5, 0.5]
    assert shifted(x, torch.device("cuda")).tolist() == [1, 2]
    data = torch.ones(2)
    assert torch.jit.script(nn.TransformerEncoderLayer(2, 1, 2).cuda())(x[None]).is_cuda and x.tolist() == [1, 1]
    shifted = torch.jit.script(nn.Sequential(Shift(), nn.Identity()).cuda())(data)
    assert (shifted.is_cuda, shifted.tolist(), data.tolist()) == (True, [0, 0], [1, 1])

    class HalveByName(nn.Module):
        def forward(self, x: torch.Tensor):
            return x.to("cpu").div_(2)

    def loaded(module):
        return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()), "cuda")

    for module in nn.Sequential(Halve()), HalveByName():
        assert (loaded(module)(x).tolist(), x.tolist()) == ([0.5, 0.5], [1, 1])
    assert loaded(Shift())(x.clone()).is_cuda
    with pytest.raises(NotImplementedError, match="move the inputs"):
        loaded(Shift())(data)


@pytest.mark.parametrize("target", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("source", ["cpu", "cuda:0", "cuda:1"])
def test_the_operator_of_a_move(source, target):
    to, x, other = torch.ops.aten.to, torch.ones(2, device=source), torch.ones(2, device=target)
    for y in to(x, target), to.other(x, other), to.device(x, other.device, x.dtype), to.dtype_layout(x, device=target):
        assert (str(y.device), y.data_ptr() == x.data_ptr()) == (target, source == target)
    assert (str((y := to(x, other.half())).device), y.dtype) == (target, torch.float16)
