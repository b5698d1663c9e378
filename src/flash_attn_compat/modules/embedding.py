"""Token embeddings plus learned position embeddings, which a `max_position_embeddings` of 0 leaves out."""

import torch
from torch import Tensor, nn

from .._core.checks import check_shape, check_tensor
from .._core.mirror.left_out import TENSOR_PARALLEL, left_out
from ..layers._fp32_sums import call

__all__ = [
    "BertEmbeddings",
    "ColumnParallelEmbedding",
    "GPT2Embeddings",
    "ParallelGPT2Embeddings",
    "VocabParallelEmbedding",
]


class _Embeddings(nn.Module):
    word_embeddings: nn.Embedding

    def _make_positions(
        self, count: int, dim: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        self.max_position_embeddings = count
        if count > 0:
            self.position_embeddings = nn.Embedding(count, dim, device=device, dtype=dtype)

    def _words(self, input_ids: Tensor) -> Tensor:
        check_tensor("input_ids", input_ids)
        check_shape("input_ids", input_ids, batch=None, seqlen=None)
        return call(self.word_embeddings, input_ids)

    def _add_positions(self, x: Tensor, position_ids: Tensor | None) -> Tensor:
        if self.max_position_embeddings <= 0:
            return x
        if position_ids is None:
            if x.shape[1] > self.max_position_embeddings:
                raise ValueError(
                    f"input_ids has {x.shape[1]} tokens; max_position_embeddings is {self.max_position_embeddings}"
                )
            position_ids = torch.arange(x.shape[1], device=x.device)
        return x + call(self.position_embeddings, position_ids)


class GPT2Embeddings(_Embeddings):
    """With `word_embed_proj_dim`, tokens are embedded at that size and then projected, as in OPT-350m."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        padding_idx: int | None = None,
        word_embed_proj_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        word_dim = word_embed_proj_dim or embed_dim
        self.word_embeddings = nn.Embedding(vocab_size, word_dim, padding_idx, device=device, dtype=dtype)
        self.project_in = nn.Linear(word_dim, embed_dim, False, device, dtype) if word_embed_proj_dim else None
        self._make_positions(max_position_embeddings, embed_dim, device, dtype)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x = self._words(input_ids)
        return self._add_positions(x if self.project_in is None else self.project_in(x), position_ids)


class BertEmbeddings(_Embeddings):
    """Adds an embedding of each token's type, 0 by default, unless `type_vocab_size` is 0."""

    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(vocab_size, embed_dim, padding_idx, device=device, dtype=dtype)
        self._make_positions(max_position_embeddings, embed_dim, device, dtype)
        self.type_vocab_size = type_vocab_size
        if type_vocab_size > 0:
            self.token_type_embeddings = nn.Embedding(type_vocab_size, embed_dim, device=device, dtype=dtype)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        x = self._add_positions(self._words(input_ids), position_ids)
        if self.type_vocab_size <= 0:
            return x
        return x + call(
            self.token_type_embeddings, input_ids.new_zeros(1) if token_type_ids is None else token_type_ids
        )


VocabParallelEmbedding = left_out("VocabParallelEmbedding", TENSOR_PARALLEL)
ColumnParallelEmbedding = left_out("ColumnParallelEmbedding", TENSOR_PARALLEL)
ParallelGPT2Embeddings = left_out("ParallelGPT2Embeddings", TENSOR_PARALLEL)
