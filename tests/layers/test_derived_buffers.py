"""Buffers that no checkpoint holds are right however the model is loaded, moved or cast."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import PretrainedConfig, PreTrainedModel

from flash_attn_compat.layers.rotary import RotaryEmbedding, apply_rotary_emb_qkv_
from flash_attn_compat.modules.mha import MHA

OPTIONS = {"rotary_emb_dim": 8, "rotary_emb_scale_base": 64, "use_alibi": True, "use_flash_attn": True}


class Config(PretrainedConfig):
    model_type = "derived_buffers"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.mixer = MHA(96, 12, **OPTIONS)
        self.placed = RotaryEmbedding(8, device="cpu")
        self.placed.inv_freq = self.placed.inv_freq / 3
        self.post_init()


@pytest.fixture(autouse=True)
def uninitialised_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_same_module(actual, expected):
    assert_close(*(dict(module.named_buffers(remove_duplicate=False)) for module in (actual, expected)), rtol=0, atol=0)
    x = torch.randn(1, 9, 96)
    assert_close(actual(x), expected(x))


def on_meta():
    with torch.device("meta"):
        return MHA(96, 12, **OPTIONS)


@pytest.mark.parametrize(
    ("prepare", "assign"),
    [
        pytest.param(lambda _: on_meta().to_empty(device="cpu"), False, id="to_empty"),
        pytest.param(lambda _: on_meta(), True, id="assign"),
        pytest.param(lambda _: MHA(96, 12, **OPTIONS, device="meta"), True, id="device=meta"),
        pytest.param(lambda module: module.to_empty(device="cpu"), False, id="to_empty from the cpu"),
        pytest.param(lambda module: module.to("meta").to_empty(device="cpu"), False, id="by way of meta"),
        pytest.param(lambda module: module.bfloat16().float(), False, id="cast and back"),
    ],
)
def test_loading(prepare, assign):
    expected = MHA(96, 12, **OPTIONS)
    actual = prepare(copy.deepcopy(expected))
    actual.load_state_dict(expected.state_dict(), assign=assign)
    assert_same_module(actual, expected)


def test_from_pretrained(tmp_path):
    expected = Model(Config())
    expected.save_pretrained(tmp_path)
    actual = Model.from_pretrained(tmp_path)
    assert_same_module(actual.mixer, expected.mixer)
    assert_close(actual.placed.inv_freq, expected.placed.inv_freq)


def test_a_buffer_that_stays_on_meta_or_is_rounded_in_place():
    x, rounded = torch.randn(1, 300, 3, 1, 8), RotaryEmbedding(8)
    rounded.inv_freq.data = rounded.inv_freq.bfloat16()
    for module in RotaryEmbedding(8, device="meta"), rounded:
        assert_close(module(x.clone()), RotaryEmbedding(8)(x.clone()))


def test_the_callers_frequencies_are_kept():
    mine, assigned, loaded = torch.rand(4), RotaryEmbedding(8), RotaryEmbedding(8, device="meta")
    assigned.inv_freq = mine
    loaded.register_buffer("inv_freq", loaded.inv_freq)  # which puts it in the checkpoint
    loaded.load_state_dict({"inv_freq": mine}, assign=True)
    assert_close((assigned.half().inv_freq, loaded.inv_freq), (mine, mine))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frequencies_assigned_to_a_model_on_meta_are_kept(dtype):
    mine, x, expected = torch.rand(4).to(dtype), torch.randn(1, 9, 3, 1, 8), RotaryEmbedding(8)
    module = on_meta().rotary_emb
    module.inv_freq = expected.inv_freq = mine
    assert_close(module.to("meta").to_empty(device="cpu").inv_freq, mine)
    angles = torch.arange(9)[:, None] * mine.float()
    assert_close(expected(x.clone()), apply_rotary_emb_qkv_(x, angles.cos(), angles.sin()))


def test_frequencies_computed_on_meta_are_refused_until_they_are_assigned():
    module, x = RotaryEmbedding(8, device="meta"), torch.randn(1, 9, 3, 1, 8)
    module.inv_freq = module.inv_freq / 3
    with pytest.raises(ValueError, match="inv_freq was assigned on the meta device"):
        module.to_empty(device="cpu")(x)
    module.inv_freq = torch.zeros(4)
    assert_close(module(x.clone()), x)


def test_a_checkpoint_in_half_precision_does_not_round_the_angles():
    x, module = torch.randn(1, 300, 3, 1, 8), RotaryEmbedding(8)
    module.register_buffer("inv_freq", module.inv_freq)
    module.bfloat16().load_state_dict({"inv_freq": module.inv_freq.bfloat16()})
    assert_close(module(x.clone()), RotaryEmbedding(8)(x.clone()))


def test_the_positional_order_before_2_8():
    earlier, today = RotaryEmbedding(8, 50.0, True, 4.0, False, "meta"), RotaryEmbedding(8, 50.0, True, 4.0, "meta")
    for module in earlier, today:
        assert (module.base, module.interleaved, module.scale_base, module.inv_freq.is_meta) == (50, True, 4, True)
    assert (earlier.pos_idx_in_fp32, today.pos_idx_in_fp32) == (False, True)
    assert not RotaryEmbedding(8, 50.0, True, None, False, device="cpu").pos_idx_in_fp32


def test_positions_in_half_precision_on_request():
    module = RotaryEmbedding(8, pos_idx_in_fp32=False).bfloat16()
    module._update_cos_sin_cache(300, dtype=torch.bfloat16)
    assert_close(module._cos_cached, torch.outer(torch.arange(300).bfloat16(), module.inv_freq).cos())
