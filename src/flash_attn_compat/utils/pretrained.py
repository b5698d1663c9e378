"""Reading a Hugging Face checkpoint without building its model."""

from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

__all__ = ["state_dict_from_pretrained"]

_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.safetensors", "model.safetensors.index.json")


def state_dict_from_pretrained(
    model_name: str, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The weights in a folder or a repository on the Hub, whole or sharded. Needs transformers."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    find = partial(cached_file, model_name, _raise_exceptions_for_missing_entries=False)
    path = next(filter(None, map(find, _FILES)), None)
    if path is None:
        raise OSError(f"model_name is {model_name!r}, which holds none of {', '.join(_FILES)}")
    state: dict[str, Tensor] = {}
    for shard in get_checkpoint_shard_files(model_name, path)[0] if path.endswith(".json") else [path]:
        tensors = load_file(shard) if shard.endswith(".safetensors") else torch.load(shard, "cpu", weights_only=True)
        state |= {name: tensor.to(device=device, dtype=dtype) for name, tensor in tensors.items()}
    return state
