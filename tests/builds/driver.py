"""Stands in for the extension module, and passes each call to a driver.cpp process."""

import ctypes
import struct
import subprocess
import tempfile

import torch

from flash_attn_compat._core.dispatch.fields import flat

# In the order of tensor.h's Dtype.
DTYPES = [getattr(torch, name) for name in "float32 float16 bfloat16 float64 int8 uint8 int32 int64".split()]  # noqa: SIM905


class Driver:
    """It uses four threads whatever PyTorch does, so that the tests meet the parallel schedules on any machine."""

    def __init__(self, *command, threads=4):
        self.threads, self.calls = threads, 0
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log)
        self.names = self._line().split()

    def instruction_sets(self):
        return self.names

    def builds_agree(self, instruction_set, _):
        """With the baseline."""
        return self._call("self_check", instruction_set, {}, {})

    def forward(self, instruction_set, _, request, precision, out, lse, entry="forward"):
        inputs = {**flat(request), "precision": precision}
        written = () if request.new.k_new is None else ("k", "v", "k_scale", "v_scale")
        return self._call(entry, instruction_set, inputs, {"out": out, "lse": lse} | {x: inputs[x] for x in written})

    def append(self, instruction_set, threads, request, precision, rotated):
        return self.forward(instruction_set, threads, request, precision, rotated, None, "append")

    def rotate(self, instruction_set, _, q, cos, sin, interleaved, out):
        inputs = {"q": q, "rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        self._call("rotate", instruction_set, inputs, {"out": out})

    def backward(self, instruction_set, _, request, precision, out, lse, dout, dq, dk, dv, dbias):
        inputs = {**flat(request), "precision": precision, "out": out, "lse": lse, "dout": dout}
        return self._call("backward", instruction_set, inputs, {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias})

    def delta_rule(self, instruction_set, _, request, offsets, out, final_state):
        inputs = {**request._asdict(), "offsets": [[offset] for offset in offsets]}
        self._call("delta_rule", instruction_set, inputs, {"out": out, "final_state": final_state})

    def delta_rule_backward(self, instruction_set, _, request, offsets, dout, dfinal_state, gradients):
        inputs = {**request._asdict(), "offsets": [[offset] for offset in offsets]}
        inputs |= {"dout": dout, "dfinal_state": dfinal_state}
        self._call("delta_rule_backward", instruction_set, inputs, gradients._asdict())

    def close(self):
        """Leaks are reported at exit."""
        self.process.communicate()
        with self.log:
            self.log.seek(0)
            report = self.log.read()
        assert self.process.returncode == 0 and not report, f"exit status {self.process.returncode}\n{report}"

    def _call(self, entry, instruction_set, inputs, outputs):
        self.calls += 1
        fields = {name: _as_tensor(x) for name, x in (inputs | outputs).items() if not isinstance(x, str | None)}
        write = self.process.stdin.write
        write(struct.pack("32s32s2q", entry.encode(), instruction_set.encode(), self.threads, len(fields)))
        for name, x in fields.items():
            shape = (1,) * (4 - x.dim()) + x.shape
            strides = [s * x.itemsize * (n != 1) for n, s in zip(shape, (0,) * (4 - x.dim()) + x.stride(), strict=True)]
            dtype = DTYPES.index(x.dtype if x.dtype in DTYPES else x.view(torch.uint8).dtype)
            write(struct.pack("32s10q", name.encode(), dtype, *shape, *strides, len(_memory(x))))
            write(_memory(x))
        self.process.stdin.flush()
        returned = {name: self.process.stdout.read(len(_memory(x))) for name, x in fields.items()}
        error = self._line()
        assert error in ("", "false"), error
        for name, data in returned.items():
            if name in outputs:
                _memory(fields[name]).raw = data
            assert _memory(fields[name]).raw == data, f"the kernel wrote to {name}"
        return not error

    def _line(self):
        line = self.process.stdout.readline()
        if not line:
            self.close()
        return line.decode().strip()


def _as_tensor(value):
    if torch.is_tensor(value):
        return value
    if isinstance(value, list | tuple):
        return torch.tensor(value, dtype=torch.int64) if value else torch.empty(0, 0, dtype=torch.int64)
    return torch.tensor(value, dtype=torch.float64)


def _memory(x):
    """From x's first element to its last."""
    span = 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
