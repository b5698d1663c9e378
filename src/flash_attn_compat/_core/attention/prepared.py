"""What backends have made from the tensors that `sparse.prepare_blocks` returned."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

prepared: Any = WeakTensorKeyDictionary()


def kept_for(blocks: Tensor) -> dict[Any, Any]:
    """It is emptied when the tensor has been written to."""
    kept: dict[Any, Any] = prepared.get(blocks, {})
    if blocks in prepared and kept.get("version") != blocks._version:
        kept = prepared[blocks] = {"version": blocks._version}
    return kept
