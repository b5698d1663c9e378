"""Token-by-token generation with a KV cache."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.mirror.earlier_releases import renamed_fields
from .._core.mirror.left_out import left_out

__all__ = [
    "GenerationMixin",
    "InferenceParams",
    "allocate_inference_cache",
    "decode",
    "modify_logits_for_top_k_filtering",
    "modify_logits_for_top_p_filtering",
    "sample",
]


@renamed_fields(max_sequence_len="max_seqlen", sequence_len_offset="seqlen_offset")  # before flash-attn 2.2.2
@dataclass
class InferenceParams:
    """Each layer's KV cache, by `layer_idx`, and how full the caches are. The caller advances the lengths."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None
    fused_ft_kernel: bool = field(default=False, kw_only=True, repr=False)  # chose a kernel before 2.2.2, and is unused

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def allocate_inference_cache(
    max_batch_size: int,
    max_seqlen: int,
    nheads: int,
    headdim: int,
    layers: int | Sequence[int],
    device: torch.device | str,
    dtype: torch.dtype = torch.float16,
) -> dict[int, Tensor]:
    """A `key_value_memory_dict` for this many layers, or for these."""
    return {
        layer: torch.empty(max_batch_size, max_seqlen, 2, nheads, headdim, device=device, dtype=dtype)
        for layer in (range(layers) if isinstance(layers, int) else layers)
    }


def modify_logits_for_top_k_filtering(logits: Tensor, top_k: int) -> None:
    """Set the logits below each row's `top_k` largest to -inf, in place."""
    logits.masked_fill_(logits < logits.topk(top_k).values[..., -1:], -torch.inf)


def modify_logits_for_top_p_filtering(logits: Tensor, top_p: float) -> None:
    """Keep the fewest tokens whose probabilities reach `top_p`, and set the other logits to -inf, in place."""
    if 0 < top_p < 1:
        probabilities, order = logits.float().softmax(-1).sort(descending=True)
        needless = probabilities.cumsum(-1) - probabilities >= top_p
        logits.masked_fill_(needless.scatter(-1, order, needless), -torch.inf)


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """A token for each row of logits (batch, vocab_size). 0 turns `top_k` or `top_p` off."""
    if top_k == 1:
        return logits.argmax(-1)
    if top_p > 1:
        raise ValueError(f"top_p is {top_p}; it must be from 0 to 1")
    logits, tokens = logits.topk(top_k) if 0 < top_k < logits.shape[-1] else (logits, None)
    logits = logits.float() / temperature
    modify_logits_for_top_p_filtering(logits, top_p)
    chosen = logits.softmax(-1).multinomial(1)
    return (chosen if tokens is None else tokens.gather(-1, chosen))[:, 0]


@dataclass
class DecoderOnlyOutput:
    sequences: Tensor
    scores: tuple[Tensor, ...] | None


def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    tensor_parallel: int = 1,
    cg: bool = False,
    enable_timing: bool = False,
) -> DecoderOnlyOutput:
    """Extend input_ids (batch, seqlen) to `max_length`, or until every row gives `eos_token_id` at once.

    As far as `teacher_outputs` (batch, length) reaches, its tokens replace the sampled ones. `cg` and
    `tensor_parallel` set up CUDA graphs upstream, change no result, and are ignored.
    """
    state = InferenceParams(max_length, len(input_ids))
    tokens, start = [input_ids], time.perf_counter()
    scores: list[Tensor] = []
    with torch.inference_mode():
        while True:
            positions = torch.full_like(tokens[-1], state.seqlen_offset, dtype=torch.long) if scores else None
            output = model(tokens[-1], position_ids=positions, inference_params=state, num_last_tokens=1)
            scores.append(output.logits[:, -1, :vocab_size])
            state.seqlen_offset += tokens[-1].shape[1]
            if teacher_outputs is not None and state.seqlen_offset < teacher_outputs.shape[1]:
                token = teacher_outputs[:, state.seqlen_offset]
            else:
                token = sample(scores[-1], top_k, top_p, temperature)
            tokens.append(token[:, None])
            if state.seqlen_offset + 1 >= max_length or (eos_token_id is not None and (token == eos_token_id).all()):
                break
    if enable_timing:
        token.cpu()  # waits for the device
        print(f"Generation took {1000 * (time.perf_counter() - start):.0f} ms")
    return DecoderOnlyOutput(torch.cat(tokens, dim=1), tuple(scores))


class GenerationMixin:
    """Gives `generate` to a model whose forward takes `position_ids`, `inference_params` and `num_last_tokens`."""

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define allocate_inference_cache")

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        output = decode(input_ids, self, max_length, top_k, top_p, temperature, **kwargs)
        if not return_dict_in_generate:
            return output.sequences
        return output if output_scores else DecoderOnlyOutput(output.sequences, None)


_GRAPHS = "it manages CUDA graphs; decode runs without them"
DecodingCGCache = left_out("DecodingCGCache", _GRAPHS)
update_graph_cache = left_out("update_graph_cache", _GRAPHS)
capture_graph = left_out("capture_graph", _GRAPHS)
decode_speculative = left_out("decode_speculative", "use decode, which samples from the same distribution")
sample_speculative = left_out("sample_speculative", "use sample")
