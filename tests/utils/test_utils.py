import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from flash_attn_compat.modules.embedding import GPT2Embeddings
from flash_attn_compat.modules.mha import MHA
from flash_attn_compat.utils import benchmark, generation
from flash_attn_compat.utils.pretrained import state_dict_from_pretrained


class Model(torch.nn.Module, generation.GenerationMixin):
    def __init__(self):
        super().__init__()
        self.embed, self.mixer = GPT2Embeddings(16, 20, 12), MHA(16, 2, causal=True, layer_idx=0)

    def forward(self, input_ids, position_ids=None, inference_params=None, num_last_tokens=0):
        logits = self.mixer(self.embed(input_ids, position_ids), inference_params=inference_params)
        return SimpleNamespace(logits=logits[:, -num_last_tokens:])


def test_generation_matches_the_whole_sequence():
    model, prompt = Model(), torch.randint(16, (1, 4))
    output = model.generate(prompt, 10, return_dict_in_generate=True, output_scores=True, cg=True)
    logits = model(output.sequences).logits[:, 3:-1]
    assert_close(torch.stack(output.scores, 1), logits)
    assert output.sequences.equal(torch.cat([prompt, logits.argmax(-1)], 1))
    assert model.generate(prompt, 10, eos_token_id=int(output.sequences[0, 4])).shape == (1, 5)
    teacher = torch.cat([prompt, prompt], 1)
    assert model.generate(prompt, 10, teacher_outputs=teacher)[:, :8].equal(teacher)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, {2}),
        ({"top_k": 0}, {0, 1, 2, 3}),
        ({"top_k": 3}, {0, 2, 3}),
        ({"top_k": 0, "top_p": 0.6}, {0, 2}),
        ({"top_k": 9, "temperature": 0.01}, {2}),
    ],
)
def test_sampling(options, tokens):
    logits = torch.tensor([0.3, 0.1, 0.4, 0.2]).log().expand(300, 4)
    assert set(generation.sample(logits, **options).tolist()) == tokens


def test_inference_params_under_their_earlier_names():
    state = generation.InferenceParams(max_sequence_len=8, max_batch_size=2, fused_ft_kernel=True)
    state.sequence_len_offset += 3
    assert (state.max_seqlen, state.max_sequence_len, state.seqlen_offset) == (8, 8, 3)


def test_reading_checkpoints(tmp_path):
    state = {"a": torch.randn(2), "b": torch.randn(3)}
    with pytest.raises(OSError, match="model_name is"):
        state_dict_from_pretrained(str(tmp_path))
    for name, tensor in state.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in state}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_close(state_dict_from_pretrained(str(tmp_path), dtype=torch.half), {k: v.half() for k, v in state.items()})
    torch.save({"c": state["a"]}, tmp_path / "pytorch_model.bin")
    assert_close(state_dict_from_pretrained(str(tmp_path)), {"c": state["a"]})


def test_benchmarks_run_both_passes():
    x = torch.ones(3, requires_grad=True)
    timings = benchmark.benchmark_all(torch.mul, x, other=2, grad=torch.ones(3), repeats=3, verbose=False)
    assert [measurement.number_per_run for _, measurement in timings] == [3, 3, 3]
    assert x.grad.tolist() == [2, 2, 2]


def test_a_low_temperature_does_not_overflow_fp16_logits():
    assert generation.sample(torch.tensor([[1.0, 30000.0]]).half(), top_k=0, temperature=0.1).tolist() == [1]
