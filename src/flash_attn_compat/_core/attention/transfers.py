"""Moving lengths and tables between host and device. A download waits for the device, so a call makes at most one.

A host copy is kept only for a tensor object that was made for one call. Callers may refill their own at any time.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..dispatch.fields import flat, mapped, replaced
from ..dispatch.tensors import has_streams, is_capturing
from .request import Request
from .sequences import INDEX_FIELDS

_FIELDS = (*INDEX_FIELDS, "block_table", "cu_seqlens_k_new", "rotary_seqlens")
_HOST_COPIES = WeakIdKeyDictionary()


def remember(x: Tensor, values: Tensor) -> Tensor:
    """Returns x, and keeps its values for as long as it lives."""
    _HOST_COPIES[x] = values
    return x


def has_host_copy(x: Tensor | None) -> bool:
    return x is not None and not x.is_cpu and x in _HOST_COPIES


def host_copy(x: Tensor) -> Tensor:
    """The host copy of x, or x itself if it has none."""
    return _HOST_COPIES[x] if has_host_copy(x) else x


def downloaded(request: Request, also: tuple[str, ...] = ()) -> Request:
    """With a host copy of each index tensor, and of the fields in `also`.

    A caller who gives the lengths on the host does so to avoid this wait. The block table alone, which is read only to
    be checked, then stays on the device.
    """
    values = flat(request)
    unread = {field: x for field in (*_FIELDS, *also) if (x := values[field]) is not None and not host_copy(x).is_cpu}
    if not unread or (list(unread) == ["block_table"] and has_host_copy(request.layout.seqused_k)):
        return request
    _refuse_capture(request.q.device, f"reads {' and '.join(map(request.label, unread))} on the host")
    dtype = torch.int64 if any(x.dtype == torch.int64 for x in unread.values()) else torch.int32
    joined = torch.cat([x.flatten().to(dtype) for x in unread.values()]).cpu()
    pieces = zip(unread.items(), joined.split([x.numel() for x in unread.values()]), strict=True)
    return replaced(request, **{field: remember(x.detach(), read.view(x.shape)) for (field, x), read in pieces})


def on_host(request: Request) -> Request:
    """The same request, with each index tensor replaced by its host copy if it has one."""
    if request.q.is_cpu:
        return request
    return mapped(request, lambda field, x: host_copy(x) if field in _FIELDS else x)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, with no wait on a device that has streams. Only a copy from pinned memory can be queued."""
    if not has_streams(device):
        return x.to(device)
    _refuse_capture(device, "uploads indices")  # a replay would read memory that has been freed
    return x.contiguous().pin_memory().to(device, non_blocking=True)


def _refuse_capture(device: torch.device, action: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"this call {action}, which a graph cannot capture; run it outside the graph")
