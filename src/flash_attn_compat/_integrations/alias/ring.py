"""ring-flash-attn and its copy in yunchang assume 16-bit inputs, because flash-attn accepts no others. We do.

Their backward passes start each sum with `buffer.to(torch.float32)`, which for fp32 inputs is the buffer itself, and
the next step overwrites it. Some also round the gradient of q to bf16. We correct those lines as the modules load.
"""

import inspect
from types import ModuleType

from ..after_import import after_import

_PACKAGES = ("ring_flash_attn", "yunchang.ring")
_MODULES = (
    "ring_flash_attn", "ring_flash_attn_varlen", "stripe_flash_attn",
    "zigzag_ring_flash_attn", "zigzag_ring_flash_attn_varlen",
)  # fmt: skip
_CORRECTIONS = {
    "_buffer.to(torch.float32)": "_buffer.to(torch.promote_types(q.dtype, torch.float32), copy=True)",
    "dq.to(torch.bfloat16)": "dq.to(q.dtype)",
}


def correct_ring_attention() -> None:
    for package in _PACKAGES:
        for module in _MODULES:
            after_import(f"{package}.{module}", _correct)


def _correct(module: ModuleType) -> None:
    if backward := getattr(module, f"{module.__name__.rpartition('.')[2]}_backward", None):
        lines, first = inspect.getsourcelines(backward)
        source = "\n" * (first - 1) + "".join(lines)  # tracebacks keep their line numbers
        for wrong, right in _CORRECTIONS.items():
            source = source.replace(wrong, right)
        exec(compile(source, inspect.getfile(backward), "exec"), vars(module))
