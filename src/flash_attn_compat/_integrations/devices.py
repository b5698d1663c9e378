"""This machine's devices. It imports nothing else of ours, because a redirected program waits for it."""

import torch

_ACCELERATORS = ("cuda", "xpu", "mps", "npu")


def devices() -> list[torch.device]:
    found = [torch.device("cpu")]
    for kind in _ACCELERATORS:
        module = getattr(torch, kind, None)  # torch.npu exists once torch has loaded torch_npu
        if module is not None and module.is_available():
            found += [torch.device(kind, index) for index in range(module.device_count())]
    return found
