import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat.modules.mha import MHA, get_alibi_slopes
from flash_attn_compat.utils.generation import InferenceParams
from tests.support.attention.oracle import attention, visible
from tests.support.formulas import assert_same, leaves, selectively_checkpointed

FLASH = {"use_flash_attn": True}
DECODERS = [
    {},
    {"num_heads_kv": 1, "rotary_emb_dim": 4, "rotary_emb_interleaved": True},
    FLASH | {"rotary_emb_dim": 8, "rotary_emb_scale_base": 16},
    FLASH | {"num_heads_kv": 1, "use_alibi": True, "window_size": (2, 0), "softmax_scale": 0.3},
]


def mha(**options):
    return MHA(24, 3, **options, dtype=torch.float64)


@pytest.mark.parametrize("heads_k", [3, 1])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_ragged_sequences_against_the_definition(heads_k, checkpointing):
    module = mha(**FLASH, num_heads_kv=heads_k, use_alibi=True, window_size=(2, 1), checkpointing=checkpointing)
    (x,), slopes, expected = leaves((9, 24)), torch.tensor([2**-4, 2**-8, 2**-2]), []
    for qkv in module.Wqkv(x).unflatten(1, (-1, 8)).split([3, 6]):
        mask = visible(len(qkv), len(qkv), window=(2, 1))
        expected.append(attention(*qkv.split([3, heads_k, heads_k], 1), mask, slopes=slopes)[0])
    actual = module(x, cu_seqlens=torch.tensor([0, 3, 9], dtype=torch.int32), max_seqlen=6)
    assert_same(actual, module.out_proj(torch.cat(expected).flatten(1)), [x, *module.parameters()])


@pytest.mark.parametrize("options", DECODERS, ids=str)
@torch.no_grad()
def test_decoding_matches_the_whole_sequence(options):
    module, x = mha(causal=True, layer_idx=0, **options), torch.randn(2, 8, 24, dtype=torch.float64)
    state, pieces = InferenceParams(max_seqlen=8, max_batch_size=3, batch_size_offset=1), []
    for piece in x.split([4, 1, 3], 1):
        pieces.append(module(piece, inference_params=state))
        state.seqlen_offset += piece.shape[1]
    assert_close(torch.cat(pieces, 1), module(x))
    with pytest.raises(ValueError, match="inference_params has a max_seqlen of 8; this call needs 9"):
        module(x[:, :1], inference_params=state)


@pytest.mark.parametrize("options", DECODERS, ids=str)
@torch.no_grad()
def test_decoding_at_different_lengths(options):
    module, x = mha(causal=True, layer_idx=0, **options), torch.randn(2, 8, 24, dtype=torch.float64)
    state = InferenceParams(8, 2, key_value_memory_dict={0: module.allocate_inference_cache(2, 8)})
    module(x[:, :6], inference_params=state)
    state.seqlen_offset, state.lengths_per_sample = 6, torch.tensor([3, 6], dtype=torch.int32)
    next_tokens = [0, 1], [3, 6]
    assert_close(module(x[next_tokens][:, None], inference_params=state)[:, 0], module(x)[next_tokens])


@pytest.mark.parametrize("options", [{}, {"num_heads_kv": 1}, {"cross_attn": True}], ids=str)
def test_the_convolution_is_causal(options):
    module, x = mha(causal=True, dwconv=True, **options), torch.randn(2, 6, 24, dtype=torch.float64)
    assert_close(module(x)[:, :4], module(x[:, :4]))


@pytest.mark.parametrize("heads_k", [3, 1])
@pytest.mark.parametrize("frozen", [False, True])
def test_selective_checkpointing_rotates_once(heads_k, frozen):
    module, x = mha(num_heads_kv=heads_k, rotary_emb_dim=8), torch.randn(2, 6, 24, dtype=torch.float64)
    module.Wqkv.requires_grad_(not frozen)
    weight = module.out_proj.weight if frozen else module.Wqkv.weight
    assert_close(*(torch.autograd.grad(out.sum(), weight) for out in (selectively_checkpointed(module, x), module(x))))


@pytest.mark.parametrize("heads_k", [3, 1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", [torch.nan, 1e6])
def test_padding_never_reaches_the_other_tokens(heads_k, causal, padding):
    module, x = mha(num_heads_kv=heads_k, causal=causal), torch.randn(2, 6, 24, dtype=torch.float64)
    x[:, 4:] = padding
    actual = module(x, key_padding_mask=torch.arange(6).expand(2, 6) < 4)
    assert_close(actual[:, :4], module(x[:, :4]))


def test_causal_cross_attention_ends_at_the_last_kept_key():
    module, (x, x_kv) = mha(cross_attn=True, causal=True), torch.randn(2, 1, 6, 24, dtype=torch.float64)
    assert_close(module(x[:, :3], x_kv, torch.arange(6)[None] < 4), module(x[:, :3], x_kv[:, :4]))


def test_dropout_only_in_training():
    x = torch.randn(2, 6, 24, dtype=torch.float64)
    for options, arguments in (FLASH, {}), ({}, {}), ({}, {"key_padding_mask": torch.ones(2, 6)}):
        module = mha(dropout=0.5, **options)
        assert not module(x, **arguments).equal(module(x, **arguments))
        assert module.eval()(x, **arguments).equal(module(x, **arguments))


def test_alibi_slopes():
    assert get_alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


@pytest.mark.parametrize(
    ("options", "arguments", "name"),
    [
        ({"num_heads_kv": 2}, {}, "num_heads_kv"),
        ({"use_alibi": True}, {}, "use_alibi"),
        ({"window_size": (1, 0)}, {}, "window_size"),
        ({"rotary_emb_dim": 16}, {}, "rotary_emb_dim"),
        ({"rotary_emb_dim": 8, "cross_attn": True}, {}, "rotary_emb_dim"),
        ({}, {"x": torch.ones(6, 24)}, "x"),
        ({}, {"x": torch.ones(2, 6, 23)}, "x"),
        ({"cross_attn": True}, {"x_kv": torch.ones(2, 6, 23)}, "x_kv"),
        ({}, {"x_kv": torch.ones(2, 6, 24)}, "x_kv"),
        ({}, {"key_padding_mask": torch.ones(2, 5)}, "key_padding_mask"),
        (FLASH, {"key_padding_mask": torch.ones(2, 6)}, "key_padding_mask"),
        (FLASH, {"x": torch.ones(6, 24), "cu_seqlens": torch.tensor([0, 6])}, "max_seqlen"),
        ({}, {"inference_params": InferenceParams(8, 2)}, "layer_idx"),
        ({"layer_idx": 0}, {"inference_params": InferenceParams(8, 1)}, "inference_params"),
        ({"layer_idx": 0}, {"inference_params": InferenceParams(8, 2), "causal": True}, "causal"),
    ],
)
def test_bad_input_is_named(options, arguments, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        MHA(24, 3, **options)(**{"x": torch.ones(2, 6, 24)} | arguments)
