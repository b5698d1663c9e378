import pytest
import torch

from flash_attn_compat import explain
from flash_attn_compat._backends.npu import delta_rule as npu
from tests.support.delta_rule.cases import CASES, TOLERANCE, Case, prepare, random_case, run
from tests.vendors.npu.simulation import fla_npu
from tests.vendors.npu.simulation.machine import MACHINE

ALL = [*CASES, *map(random_case, range(12))]
NAMED = {case.name: case for case in CASES}
CHUNK, RECURRENT = "npu_chunk_gated_delta_rule", "npu_recurrent_gated_delta_rule"


def on_device(case, dtype=torch.bfloat16, grad=False):
    kwargs = {name: x.to("npu") if torch.is_tensor(x) else x for name, x in prepare(case, dtype).items()}
    kwargs["v"].requires_grad_(grad)
    return kwargs


def served(case, dtype, grad=False, tolerance=None):
    assert explain(case.function, **on_device(case, dtype, grad)).backend == "npu"
    run(case, "npu", dtype, "npu", grad, tolerance)


@pytest.mark.parametrize("chip", ["910B", "950"])
@pytest.mark.parametrize("case", ALL, ids=str)
def test_inference(boot, case, chip):
    boot(chip, chain=False)
    served(case, torch.bfloat16)
    lengths = case.lengths or [case.seqlen] * case.batch
    short = chip != "950" and max(lengths, default=0) <= 8
    assert MACHINE.operators == [RECURRENT if short else CHUNK] * (sum(lengths) > 0)


@pytest.mark.parametrize("case", ALL, ids=str)
def test_chain_without_rounding_between_its_operators(monkeypatch, case):
    """The real chain stores ten tensors in 16 bits. Without that, ours must be as exact as one fp16 result."""
    monkeypatch.setattr(fla_npu, "HALF", [torch.float32])
    monkeypatch.setattr(npu.BACKEND, "dtypes", (torch.float32,))
    served(case, torch.float32, grad=True, tolerance=TOLERANCE[torch.float16])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["qwen_train", "qwen_prefill", "varlen_empty", "decay_resets"])
def test_training(name, dtype):
    served(NAMED[name], dtype, grad=True)
    assert MACHINE.operators.count("chunk_fwd_o") == MACHINE.operators.count("chunk_bwd_dqkwg") == 1


def test_the_chain_stands_in_for_missing_operators(boot):
    boot(release="2.7.1")
    served(Case("wide", head_dim_v=160, initial_state=True), torch.bfloat16)
    served(NAMED["qwen_decode"], torch.bfloat16)
    assert MACHINE.operators.count("chunk_fwd_o") == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_slow_decay_is_not_rounded_away(dtype):
    """Each step takes less from the state than 16 bits can show."""
    case = Case("", batch=1, seqlen=1, heads_k=1, heads=1, max_beta=0.0, initial_state=True, recurrent=True)
    kwargs = on_device(case, dtype) | {"g": torch.full((1, 1, 1), -1e-4).to("npu"), "output_final_state": True}
    want = kwargs["initial_state"].cpu() * torch.tensor(-20e-4).exp()
    for _ in range(20):
        kwargs["initial_state"] = case.function(**kwargs, backend="npu")[1]
    torch.testing.assert_close(kwargs["initial_state"].cpu(), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("name", "host_reads"), [("qwen_decode", 0), ("qwen_prefill", 0), ("varlen_empty", 1)])
def test_host_reads(name, host_reads):
    kwargs = on_device(NAMED[name])
    MACHINE.forget()
    NAMED[name].function(**kwargs, output_final_state=True)
    assert (MACHINE.host_reads, MACHINE.blocking_uploads, MACHINE.aicpu) == (host_reads, 0, [])


def test_offsets_from_the_host_are_not_downloaded():
    case, kwargs = NAMED["varlen_empty"], on_device(NAMED["varlen_empty"], grad=True)
    want, on_host = case.function(**kwargs)[0], kwargs["cu_seqlens"].cpu()
    MACHINE.forget()
    out, _ = case.function(**kwargs, cu_seqlens_cpu=on_host)
    out.backward(torch.ones_like(out))
    assert MACHINE.host_reads == MACHINE.blocking_uploads == 0
    assert torch.equal(out.cpu(), want.cpu())


@pytest.mark.parametrize(
    ("case", "options", "stack", "reason"),
    [
        (Case(""), {"grad": True}, {"chain": False}, "no backward pass; flash-linear-attention-npu, which could"),
        (Case(""), {"dtype": torch.float16}, {"chain": False}, "only bfloat16"),
        (Case(""), {"dtype": torch.float32}, {}, "torch.float32 is not supported"),
        (Case(""), {}, {"chain": False, "release": "2.10.0"}, "needs torch_npu 2.13"),
        (Case(""), {"dtype": torch.float16}, {"chip": "310P"}, "the 310P has no operator"),
        (Case("", head_dim=129), {}, {}, "64 heads of 128 channels; flash-linear-attention-npu takes at most 128"),
    ],
)
def test_reason(boot, case, options, stack, reason):
    boot(**stack)
    route = explain(case.function, **on_device(case, **options))
    assert route.backend == "vanilla" and reason in "; ".join(route.declined["npu"])


@pytest.mark.parametrize("grad", [False, True])
def test_bad_offsets_raise_before_any_operator(grad):
    kwargs = on_device(NAMED["varlen"], grad=grad)
    kwargs["cu_seqlens"][2] = 1
    with pytest.raises(ValueError, match="offsets must not decrease"):
        NAMED["varlen"].function(**kwargs)
    assert not MACHINE.calls
