"""Stand-ins for the names of flash-attn that we do not implement."""

from typing import Any, NoReturn

TENSOR_PARALLEL = "tensor parallelism is out of scope, so build the model without a process group"


def left_out(name: str, reason: str, package: str = "flash-attn") -> Any:
    """A class that can be imported, subclassed and passed to `isinstance`, and that raises when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"flash_attn_compat does not implement {package}'s {name}: {reason}")

    entries = dict.fromkeys(("apply", "from_pretrained"), staticmethod(refuse))
    # By `is_unsupported`, the alias knows to serve a real flash-attn's object instead.
    return type(name, (), {"__new__": refuse, **entries, "is_unsupported": True})
