"""`replay`: run a saved call again. It exits with 1 if a backend fails here too, and 2 if nothing could run."""

import argparse
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from ..._core.dispatch.fields import flat
from ..._core.precision import matmul_precision
from ..diagnostics import saved_call
from ..diagnostics.comparison import first_mismatch, moved, reference
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a call that verify mode saved")
    options.add_backend(parser)
    parser.add_argument("--device", type=options.device, default="cpu", help="where to run it; by default, the CPU")
    parser.add_argument("--tolerance", type=float, help="as for verify; by default it follows the dtype")


def main(args: argparse.Namespace) -> int:
    try:
        call = saved_call.load(args.file)
    except saved_call.UnreadableCall as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    with matmul_precision(call.matmul_precision):
        return _replay(call, args)


def _replay(call: saved_call.SavedCall, args: argparse.Namespace) -> int:
    op, request, saved, origin, precision = call
    print("Saved from", *(f"  {name}: {value}" for name, value in origin.items()), sep="\n")
    print("Call", *_arguments(op, request), f"  matmul precision: {precision}", sep="\n", flush=True)

    want = reference(request)

    def judge(name: str, result: Any) -> bool:
        mismatch = first_mismatch(request, moved(result, "cpu"), want, args.tolerance)
        own_mask = getattr(result, "seed", None) is not None
        agrees = "is finite; its dropout mask is its own, and cannot be compared" if own_mask else "agrees"
        print(f"  {name}: {agrees if mismatch is None else f'FAILS at {mismatch}'}", flush=True)
        return mismatch is None

    print(f"Against float64 {op.title}")
    judge("the saved result", saved)
    verdicts, on_device = [], moved(request, args.device)
    for name in args.backend or [backend.name for backend in op.backends if backend.serves(args.device.type)]:
        pinned = on_device._replace(backend=name)
        if reasons := op.route(pinned).declined.get(name):
            print(f"  {name} declines: {'; '.join(reasons)}")
        else:
            verdicts.append(judge(f"{name} on {args.device}", op.plan(pinned).kernel.forward(pinned)))
    return 2 if not verdicts else 0 if all(verdicts) else 1


def _arguments(op: Any, request: Any) -> list[str]:
    lines = []
    for field, value in flat(request).items():
        if isinstance(value, Tensor):
            bad = int((~value.double().isfinite()).sum()) if value.is_floating_point() else 0
            note = f", with {bad} values that are not finite" if bad else ""
            lines.append(f"  {request.label(field)}: {tuple(value.shape)} {value.dtype}{note}")
        elif value != op.fields[field].default:
            lines.append(f"  {field}: {value}")
    return lines
