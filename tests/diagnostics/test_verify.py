from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._core.dispatch.op import interceptors
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support.attention import CASES, MASK_CASES, prepare, random_case

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def attend(case, dtype=torch.float32, backend="vanilla", **more):
    call, kwargs = prepare(case, dtype, **more)
    return call.fn(**kwargs, backend=backend)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name", ["large-scores", "head-dim-1", "scale-zero", "no-batch", "no-keys", "sinks-empty-rows"]
)
@pytest.mark.parametrize("backend", [None, "torch"])
def test_right_answers_raise_no_alarm(backend, name, dtype):
    with fa.verify() as verifier:
        attend(CASES[name], dtype, backend)
    assert verifier.calls == 1


@pytest.mark.parametrize("seed", range(45))
def test_random_calls_keep_their_results(seed):
    case, dtype = random_case(seed), DTYPES[seed % 3]
    with fa.verify() as verifier:
        verified = attend(case, dtype, None)
    torch.testing.assert_close(verified, attend(case, dtype, None), rtol=0, atol=0)
    assert verifier.calls == 1 and not interceptors


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "index", "place"),
    [("gqa", (1, 9, 5), (1, 5, 9)), ("varlen-uneven", (47, 3), (3, 3, 2)), ("varlen-uneven", (126, 0), (None, 0, 126))],
)
def test_the_first_wrong_row_is_located(break_vanilla, name, index, place, dtype):
    break_vanilla(after=lambda result: (result.out[index].add_(0.1), result.out[-1, -1].add_(1)))
    with pytest.raises(fa.VerificationError, match="the output is off by 0") as caught, fa.verify():
        attend(CASES[name], dtype)
    assert (caught.value.sequence, caught.value.head, caught.value.row) == place
    assert not interceptors


@pytest.mark.parametrize("name", ["all-masks", "all-masks-varlen", "all-masks-cache", "attn-bias-empty-rows"])
def test_masks_and_biases_are_verified(break_vanilla, name):
    with fa.verify():
        attend(MASK_CASES[name], torch.bfloat16, "cpu")
    break_vanilla(after=lambda result: result.out.mul_(1.05))
    with pytest.raises(fa.VerificationError, match="the output is off"), fa.verify():
        attend(MASK_CASES[name], torch.bfloat16)


def test_the_tolerance_follows_the_dtype_unless_given(break_vanilla):
    break_vanilla(after=lambda result: result.out.mul_(1.002))
    with fa.verify():
        attend(CASES["plain"], torch.bfloat16)
        with fa.verify(tolerance=0.01):
            attend(CASES["plain"])
        with pytest.raises(fa.VerificationError):
            attend(CASES["plain"])


@pytest.mark.parametrize("magnitude", [1, 3000])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("no-")])
def test_an_error_of_five_percent_is_caught_in_every_kind_of_call(break_vanilla, name, magnitude):
    break_vanilla(after=lambda result: result.out.mul_(1.05))
    with pytest.raises(fa.VerificationError, match="the output is off"), fa.verify():
        attend(replace(CASES[name], magnitude=magnitude), torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("field", "index", "report"),
    [
        ("out", (0, 7, 1), "sequence 1, head 1, row 2: the output is off"),
        ("final_state", (1, 0), "sequence 1, head 0, row .: the final state is off"),
    ],
)
def test_the_delta_rule_is_verified_saved_and_replayed(field, index, report, dtype, monkeypatch, tmp_path, command):
    def run(backend):
        gates = -torch.rand(1, 80, 2) / 9, torch.rand(1, 80, 2)
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "cu_seqlens": torch.tensor([0, 5, 80])}
        chunk_gated_delta_rule(*torch.randn(3, 1, 80, 2, 16).to(dtype), *gates, **options, backend=backend)

    def wrong(request):
        result = forward(request)
        getattr(result, field)[index] *= 1.05 if field == "final_state" else 2
        return result

    forward = DELTA_RULE.reference.forward
    monkeypatch.setattr(DELTA_RULE.reference, "forward", wrong)
    with (
        pytest.raises(fa.VerificationError, match=f"gated delta rule call 2 .*\\n  at {report}"),
        fa.verify(tmp_path / "call"),
    ):
        run("cpu")
        run("vanilla")
    replayed = command("replay", tmp_path / "call")
    assert replayed.code == 1 and "cpu on cpu: agrees" in replayed.out and "vanilla on cpu: FAILS" in replayed.out


def test_a_wrong_lse_is_reported(break_vanilla):
    break_vanilla(after=lambda result: result.lse[1, 0, 7].add_(0.01))
    with pytest.raises(fa.VerificationError, match="sequence 1, head 0, row 7: the LSE"), fa.verify():
        attend(CASES["plain"])


class Layer(torch.nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, x):
        q = x.clone()
        if self.layer_idx == 2:
            q[1, 4, 1, 0] = torch.nan
        return fa.flash_attn_func(q, x, x, causal=True, backend="vanilla")


@pytest.mark.parametrize("training", [False, True])
def test_nan_in_a_model_is_traced_to_its_layer(training):
    model = torch.nn.Sequential(*map(Layer, range(4)))
    with (
        pytest.raises(fa.VerificationError, match="holds NaN; the reference is not finite either") as caught,
        fa.verify(),
    ):
        model(torch.randn(2, 6, 2, 8, requires_grad=training))
    error = caught.value
    assert (error.call, error.backend, error.sequence, error.head, error.row, error.path) == (
        3,
        "vanilla",
        1,
        1,
        4,
        None,
    )
    assert error.caller.startswith(__file__) and error.caller.endswith("in forward (Layer, layer 2)")


def test_nan_from_a_kernel_is_told_from_nan_in_the_inputs(break_vanilla):
    break_vanilla(after=lambda result: result.out[0, 0, 0, 0].fill_(torch.nan))
    with pytest.raises(fa.VerificationError, match="holds NaN; the reference is finite"), fa.verify():
        attend(CASES["decode-pages-16"])


def test_a_backend_that_hides_nan_is_reported(break_vanilla):
    break_vanilla(after=lambda result: result.out.nan_to_num_())
    with pytest.raises(fa.VerificationError, match="hides NaN"), fa.verify():
        Layer(2)(torch.randn(2, 6, 2, 8))


def test_a_backend_with_its_own_dropout_is_not_held_to_our_mask(monkeypatch):
    backend = ATTENTION.reference
    forward = backend.forward
    monkeypatch.setattr(
        backend, "forward", lambda r: forward(r._replace(seed=r.scores.seed + 1))._replace(seed=r.scores.seed + 1)
    )
    with fa.verify() as verifier:
        attend(replace(CASES["plain"], dropout=0.5))
    assert verifier.calls == 1


def test_other_threads_and_compiled_code_are_verified():
    x = torch.randn(1, 5, 1, 8)
    compiled = torch.compile(lambda x: fa.flash_attn_func(x, x, x), backend="eager", fullgraph=True)
    compiled(x)
    with fa.verify() as verifier, ThreadPoolExecutor(1) as pool:
        compiled(x)
        pool.submit(fa.flash_attn_func, x, x, x).result()
    assert verifier.calls == 2


@pytest.mark.parametrize("options", [{"tolerance": -1}, {"tolerance": "tight"}, {"save": "no/such/folder/call"}])
def test_bad_options_are_refused_on_entry(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"), fa.verify(**options):
        pytest.fail("the block ran")


def test_a_failure_to_save_does_not_hide_the_report(tmp_path, break_vanilla):
    break_vanilla(after=lambda result: result.out.add_(1))
    (folder := tmp_path / "gone").mkdir()
    with pytest.raises(fa.VerificationError, match="could not be saved") as caught, fa.verify(folder / "call"):
        folder.rmdir()
        attend(CASES["plain"])
    assert caught.value.path is None


def test_the_environment_turns_it_on(python, tmp_path):
    program = "import torch, flash_attn_compat as fa; x = torch.ones(1, 2, 1, 8); fa.flash_attn_func(x, x, x / 0)"
    run = python("-c", program, FLASH_ATTN_COMPAT_VERIFY=" On", FLASH_ATTN_COMPAT_VERIFY_SAVE=str(tmp_path))
    (saved,) = tmp_path.glob("call-*-1.safetensors")
    assert run.code == 1 and "caller: <string>:1 in <module>" in run.err and f"replay {saved}" in run.err
