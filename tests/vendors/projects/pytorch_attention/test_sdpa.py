"""Models, and PyTorch's own samples, under `run --sdpa`. Every call is served here, however small."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

from flash_attn_compat import explain
from flash_attn_compat._integrations.pytorch import operators

(SDPA,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


@contextmanager
def served(is_served):
    with mock.patch.object(operators, "_pays", lambda *tensors: is_served):
        yield


def assert_like_stock(run, tolerance=1e-4):
    with served(False):
        expected = run()
    with served(True):
        assert explain(run).backend == "cpu"
        assert_close(run(), expected, atol=tolerance, rtol=tolerance)


def with_gradients(model, run):
    def both():
        out = run()
        return out, torch.autograd.grad(
            out.sin().mean(), [x for x in model.parameters() if x.requires_grad], allow_unused=True
        )

    return both


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2**-9), (torch.bfloat16, 2**-6)]
)
def test_pytorchs_samples(dtype, tolerance):
    """Dropout draws another mask, so only shapes can match there.

    In 16 bits only outputs are compared, because PyTorch's unfused kernel keeps fp32 weights for its backward pass.
    """
    for sample in SDPA.sample_inputs("cpu", dtype, requires_grad=dtype == torch.float32):

        def run(sample=sample):
            out = SDPA(sample.input, *sample.args, **sample.kwargs)
            return out, *(torch.autograd.grad(out.sum(), (sample.input, *sample.args)) if out.requires_grad else ())

        with served(False):
            expected = run()
        with served(True):
            assert explain(run).backend == "cpu"
            got = run()
        assert got[0].stride() == expected[0].stride()
        for x, y in zip(got, expected, strict=True):
            allowed = torch.inf if sample.kwargs["dropout_p"] else tolerance * y.abs().max().item()
            assert_close(x, y, atol=allowed, rtol=0)


def test_a_diffusers_unet():
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
    )  # fmt: skip
    x, text, mask = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16), torch.arange(7) < torch.tensor([[7], [3]])
    assert_like_stock(with_gradients(unet, lambda: unet(x, 5, text, encoder_attention_mask=mask).sample))


def test_whisper():
    sizes = {
        f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in (("layers", 2), ("attention_heads", 2))
    }
    config = transformers.WhisperConfig(d_model=32, max_source_positions=20, init_std=0.2, **sizes)
    model, audio, text = transformers.WhisperModel(config).eval(), torch.randn(2, 80, 40), torch.randint(99, (2, 6))
    assert_like_stock(with_gradients(model, lambda: model(audio, decoder_input_ids=text).last_hidden_state))


@pytest.mark.parametrize("compiled", [False, True])
def test_dinov2(compiled):
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    model, image = transformers.Dinov2Model(config).eval(), torch.randn(2, 3, 56, 56)
    if not compiled:
        return assert_like_stock(with_gradients(model, lambda: model(image).last_hidden_state))
    layer, x = torch.compile(model.encoder.layer[0], fullgraph=True), torch.randn(2, 17, 32)  # Inductor asserts strides
    assert_like_stock(with_gradients(layer, lambda: layer(x)))
