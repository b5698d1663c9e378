"""Flash attention in transformers 4.36 to 4.53, where a class method checks the dtype and the device."""

import sys
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from ...bert_padding import unpad_input, unpad_input_legacy
from .versions import private, release


def serve_flash_attention(modeling_utils: ModuleType, generation: int) -> None:
    model, name = modeling_utils.PreTrainedModel, f"_check_and_enable_flash_attn_{generation}"
    check = private(model, name).__func__

    @wraps(check)
    def check_the_model_alone(
        cls: type, config: Any, torch_dtype: Any = None, device_map: Any = None, check_device_map: bool = True,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if release() < (4, 51):
            _unpad_to_four_values()
        return check(cls, config, torch.bfloat16, None, False, *args, **kwargs)

    setattr(model, name, classmethod(check_the_model_alone))


def _unpad_to_four_values() -> None:
    """These releases were written for flash-attn before 2.7. Other code in the process may expect five."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get("unpad_input") is unpad_input:
            vars(module)["unpad_input"] = unpad_input_legacy
