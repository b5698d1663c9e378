import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat.ops import layer_norm, rms_norm
from flash_attn_compat.ops.triton import layer_norm as triton
from flash_attn_compat.ops.triton import layernorm as triton_2_4
from tests.support.formulas import assert_same, assert_same_under_transforms, leaves, norm

SHAPE, EPS, P = (2, 3, 8), 1e-2, 0.3
pytestmark = pytest.mark.usefixtures("any_size")
both_norms = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])


def cuda_name(rms, suffix=""):
    return getattr(rms_norm if rms else layer_norm, f"dropout_add_{'rms' if rms else 'layer'}_norm{suffix}")


@both_norms
def test_everything_at_once(rms):
    inputs = x, x1, residual, w, b, w1, b1 = leaves(SHAPE, SHAPE, SHAPE, 8, 8, 8, 8)
    rowscale = torch.rand(2, 3, dtype=torch.float64)
    options = {"eps": EPS, "dropout_p": P, "rowscale": rowscale, "prenorm": True, "zero_centered_weight": True}
    function, reference = (triton.layer_norm_fn, triton.layer_norm_ref)
    if rms:
        function, reference = triton.rms_norm_fn, triton.rms_norm_ref
    *results, kept, kept1 = function(x, w, b, residual, x1, w1, b1, **options, return_dropout_mask=True)
    assert 0 < kept.sum() < kept.numel() and not kept.equal(kept1)
    total = (x * rowscale[..., None] * kept + x1 * kept1) / (1 - P) + residual
    expected = norm(total, 1 + w, b, EPS, rms), norm(total, 1 + w1, b1, EPS, rms), total
    assert_same(results, expected, inputs)
    results = reference(x, w, b, residual, x1, w1, b1, **options, dropout_mask=kept, dropout_mask1=kept1)
    assert_same(results, expected, inputs)


@both_norms
def test_the_cuda_names(rms):
    inputs = x, residual, w, b, layerscale = leaves(SHAPE, SHAPE, 8, 8, 8)
    rowscale = torch.rand(2, 3, dtype=torch.float64)
    *results, kept = cuda_name(rms)(x, residual, w, b, P, EPS, rowscale, layerscale, True, False, True)
    total = x * rowscale[..., None] * layerscale * kept / (1 - P) + residual
    assert kept.dtype == torch.uint8
    assert_same(results, (norm(total, w, b, EPS, rms), total), inputs)

    inputs = x, x1, residual, w, b, w1, b1 = leaves(SHAPE, SHAPE, SHAPE, 8, 8, 8, 8)
    parallel = cuda_name(rms, "_parallel_residual")
    *results, kept, kept1 = parallel(*inputs, P, EPS, prenorm=True, return_dropout_mask=True)
    total = (x * kept + x1 * kept1) / (1 - P) + residual
    assert_same(results, (norm(total, w, b, EPS, rms), norm(total, w1, b1, EPS, rms), total), inputs)
    assert_close(parallel(x, None, None, w, b, None, None, 0.0, EPS), (norm(x, w, b, EPS, rms), None))


@both_norms
def test_subsets(rms):
    """x0 holds samples 0 and 2 of 3, and the result samples 1 and 2."""
    inputs = x, residual, w, b = leaves((2, 2, 8), (3, 2, 8), 8, 8)
    subsets = torch.tensor([[[1, 2], [0, 0], [3, 4]], [[0, 0], [1, 2], [3, 4]]], dtype=torch.int32)
    *results, kept = cuda_name(rms, "_subset")(*inputs, P, EPS, None, *subsets, 1.5, 4, True, False, True)
    total = residual.index_add(0, torch.tensor([0, 2]), 1.5 * x * kept / (1 - P))
    assert_same(results, (norm(total, w, b, EPS, rms)[1:], total), inputs)
    with pytest.raises(ValueError, match="out_subset holds 0 to 4; it must hold 0 to 3"):
        cuda_name(rms, "_subset")(*inputs, P, EPS, None, *subsets, 1.5, 3)


@both_norms
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("residual_dtype", "in_fp32", "stream_dtype"),
    [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (torch.float32, False, torch.float32),
        (torch.bfloat16, True, torch.bfloat16),
    ],
)
def test_mixed_dtypes(rms, weight_dtype, residual_dtype, in_fp32, stream_dtype):
    (x,), (w,) = leaves(SHAPE, dtype=torch.bfloat16), leaves(8, dtype=weight_dtype)
    residual = residual_dtype and torch.randn(SHAPE, dtype=residual_dtype)
    out, total = triton.layer_norm_fn(x, w, None, residual, prenorm=True, residual_in_fp32=in_fp32, is_rms_norm=rms)
    exact = x.double() + (0 if residual is None else residual)
    assert_close(total, exact.to(stream_dtype))
    assert_close(out, norm(exact, w, None, 1e-6, rms).bfloat16())
    assert [g.dtype for g in torch.autograd.grad(out.sum(), (x, w))] == [x.dtype, w.dtype]


@both_norms
def test_second_derivatives_and_transforms(rms):
    assert_same_under_transforms(
        lambda x, r, w, b: torch.stack(triton.layer_norm_fn(x, w, b, r, eps=EPS, prenorm=True, is_rms_norm=rms)),
        lambda x, r, w, b: torch.stack([norm(x + r, w, b, EPS, rms), x + r]),
        *leaves(SHAPE, SHAPE, 8, 8),
    )


@both_norms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_parameters_gradients_are_summed_in_fp32(rms, dtype):
    (x, dout), parameters = (1 + torch.randn(2, 1000, 8)).bfloat16(), leaves(8, 8, dtype=dtype)
    outs = triton.layer_norm_fn(x, *parameters, is_rms_norm=rms), norm(x, *parameters, 1e-6, rms)
    assert_close(*(torch.autograd.grad(out, parameters, dout) for out in outs), atol=1e-3, rtol=torch.finfo(dtype).eps)


@both_norms
@pytest.mark.parametrize("source", ["residual", "x1", "rowscale", "rowscale_const"])
def test_an_fp16_sum_does_not_overflow(rms, source):
    x, w = (60000 * torch.rand(SHAPE)).half().requires_grad_(), torch.ones(8).half()
    if source == "rowscale_const":
        out = cuda_name(rms, "_subset")(x, None, w, None, 0.0, 1e-6, rowscale_const=2.0)
    else:
        other = torch.full(SHAPE[:2], 2.0).half() if source == "rowscale" else x
        out = triton.layer_norm_fn(x, w, None, is_rms_norm=rms, **{source: other})
    assert_same(out, norm(x, w, None, 0, rms).half(), [x])


@both_norms
def test_the_backward_pass_works_from_the_unrounded_sum(rms):
    x, residual = (term.bfloat16().requires_grad_() for term in (torch.randn(SHAPE), torch.randn(SHAPE) + 200))
    (w,), dout = leaves(8, dtype=torch.float32), torch.randn(SHAPE).bfloat16()
    out, stream = triton.layer_norm_fn(x, w, None, residual, prenorm=True, is_rms_norm=rms)
    stream += 1
    outs = out, norm(x.double() + residual, w, None, 1e-6, rms)
    assert_close(*(torch.autograd.grad(out, (x, w), dout) for out in outs), atol=1e-3, rtol=2**-7)


@torch.no_grad()
def test_buffers_hold_their_own_results():
    (x, residual), w, buffer = torch.randn(2, *SHAPE).bfloat16(), torch.ones(8), torch.empty(3, 3, 8)
    triton.rms_norm_fn(x, w, None, residual, residual_out=buffer[1:])
    assert_close(buffer[1:], x.float() + residual)
    with pytest.raises(ValueError, match="out overlaps"):
        triton.rms_norm_fn(x, w, None, residual, out=buffer[:2], residual_out=buffer[1:])
    before = x.clone()
    assert_close(triton.rms_norm_fn(x, w, None, prenorm=True, out=x)[1], before)


def test_the_modules_drop_only_in_training():
    x, residual = torch.randn(2, *SHAPE)
    for module, rms in [
        (layer_norm.DropoutAddLayerNorm(8, p=P, eps=EPS), False),
        (rms_norm.DropoutAddRMSNorm(8, p=P, eps=EPS), True),
        (triton.RMSNorm(8, EPS, P), True),
        (triton.RMSNorm(8, EPS, P, zero_centered_weight=True), True),
    ]:
        expected = norm(x + residual, 1, None, EPS, rms).float()
        assert not torch.allclose(module(x, residual), expected)
        assert_close(module.eval()(x, residual), expected)
        assert list(module.state_dict()) == (["weight"] if rms else ["weight", "bias"])
    assert_close(rms_norm.RMSNorm(8, EPS)(x), norm(x, 1, None, EPS, True).float())
    assert_close(layer_norm.layer_norm(x, residual[0, 0], None, EPS), norm(x, residual[0, 0], None, EPS, False).float())


@pytest.mark.parametrize("grad", [False, True])
def test_the_results_may_overwrite_the_inputs(grad):
    inputs = x, residual, w = leaves(SHAPE, SHAPE, 8)
    buffers = x.clone(), residual.clone()
    with torch.set_grad_enabled(grad):
        results = triton.rms_norm_fn(
            buffers[0], w, None, buffers[1], eps=EPS, prenorm=True, out=buffers[0], residual_out=buffers[1]
        )
    expected = norm(x + residual, w, None, EPS, True), x + residual
    assert_close((buffers, results), (expected, expected))
    if grad:
        assert_same(results, expected, inputs)


def test_norm_then_linear_and_the_earlier_module():
    inputs = x, w, b, linear, linear_bias, residual = leaves(SHAPE, 8, 8, (5, 8), 5, SHAPE)
    normed = norm(x + residual, w, b, EPS, False)
    assert_same(
        triton.layer_norm_linear_fn(*inputs, EPS, True), (normed @ linear.T + linear_bias, x + residual), inputs
    )
    assert_close(triton_2_4.layer_norm_fn(x, w, b, residual, EPS, return_dropout_mask=True), (normed, None))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", torch.ones(7)),
        ("weight", torch.ones(8, device="meta")),
        ("bias", torch.ones(1)),
        ("residual", torch.ones(1, 3, 8)),
        ("x1", torch.ones(8)),
        ("weight1", torch.ones(1, 8)),
        ("bias1", torch.ones(8)),
        ("rowscale", torch.ones(2)),
        ("dropout_p", 1.5),
        ("residual_out", torch.ones(3, 8)),
        ("residual_out", torch.ones(SHAPE, requires_grad=True)),
        ("x", torch.ones(SHAPE, dtype=torch.int64)),
    ],
)
def test_bad_input_is_named_before_anything_is_written(name, value):
    out = torch.ones(SHAPE)
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        triton.layer_norm_fn(**{"x": torch.randn(SHAPE), "weight": torch.ones(8), "bias": None, name: value}, out=out)
    assert (out == 1).all()
