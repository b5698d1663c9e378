"""What backends have made from the tensors that `sparse.prepare_blocks` returned."""

from typing import Any

from torch.utils.weak import WeakTensorKeyDictionary

prepared: Any = WeakTensorKeyDictionary()
