"""Triton's interpreter, with what it lacks: bf16, NVIDIA's tanh, and a check of every address that a kernel touches."""

import dataclasses
import os

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from flash_attn_compat._backends.triton.script import Pointer, substituted

assert os.environ.get("TRITON_INTERPRET") == "1", "set TRITON_INTERPRET=1 before Triton is imported"


class Memory:
    """The elements of one launch's tensors. A gap between the elements of a strided view belongs to none."""

    def __init__(self, arguments):
        self.addresses = np.unique(np.concatenate([_addresses(x) for x in _tensors(arguments)]))
        self.writes = np.zeros(len(self.addresses), dtype=int)
        self.read = np.zeros(len(self.addresses), dtype=bool)

    def locate(self, pointers, mask):
        wanted = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        places = np.searchsorted(self.addresses, wanted).clip(max=len(self.addresses) - 1)
        assert np.array_equal(self.addresses[places], wanted), "a kernel reached outside its tensors"
        return places


class Interpreter:
    def __init__(self, monkeypatch):
        self.memory = None
        self.allows_races = False  # offsets that decrease make sequences overlap
        self.launched, self.called, self.products = [], set(), 0
        builder, load, store = interpreter.interpreter_builder, *_ACCESSES

        def checked_load(pointers, mask, *others):
            self.memory.read[self.memory.locate(pointers, mask)] = True
            return load(builder, pointers, mask, *others)

        def checked_store(pointers, values, mask, *others):
            np.add.at(self.memory.writes, self.memory.locate(pointers, mask), 1)
            return store(builder, pointers, values, mask, *others)

        def counted_dot(a, b, total, *_):
            self.products += a.data.size * b.data.shape[-1]
            a, b = (_widened(x).data.astype(np.float32) for x in (a, b))
            return TensorHandle(a @ b + total.data, tl.float32)

        monkeypatch.setattr(builder, "create_masked_load", checked_load)
        monkeypatch.setattr(builder, "create_masked_store", checked_store)
        monkeypatch.setattr(builder, "cast_impl", _cast)
        monkeypatch.setattr(builder, "create_dot", counted_dot)
        monkeypatch.setattr(tl, "inline_asm_elementwise", _rough_tanh)
        # It gives a comparison the type of its operands, and makes a loop's counter a Python int.
        monkeypatch.setattr(builder, "binary_op", _binary_op)
        monkeypatch.setattr(tl.constexpr, "__rmod__", lambda divisor, x: x % divisor.value, raising=False)
        # The next two only save time. The overflow check computes a result that is never asserted.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", self._caller())

    def __call__(self, kernel, grid, arguments, options):
        def launch(tensors):
            self.run(kernel, grid, substituted(arguments, Pointer, lambda x: tensors[x.index].view(x.dtype)), options)

        return launch

    def run(self, kernel, grid, arguments, options):
        self.memory, self.patched = Memory(arguments), set()
        self.launched.append((kernel.__name__, grid))
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **options)
        # Programs run in no order on a GPU. They cannot race if each element has one writer, and then no reader.
        racing = self.memory.writes + self.memory.read > 1
        assert self.allows_races or not racing.any(), "an element was written twice, or both written and read"

    def _caller(self):
        """The interpreter patches the language anew at every call of a function. Once for each launch is enough."""

        def call(function, *arguments, **options):
            if (package := function.fn.__module__.split(".")[0]) not in self.patched:
                self.patched.add(package)
                interpreter._patch_lang(function.fn)
            self.called.add(function.fn.__name__)
            return function.rewrite()(*arguments, **options)

        return call


_ACCESSES = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _addresses(x):
    offsets = np.zeros((), dtype=np.int64)
    for size, stride in zip(x.shape, x.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return x.data_ptr() + offsets.ravel() * x.itemsize


def _widened(x):
    """The interpreter holds bf16 as bits, and computes with them as integers."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _binary_op(a, b, function):
    result = InterpreterBuilder.binary_op(interpreter.interpreter_builder, a, b, function)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _cast(x, dtype):
    x = _widened(x)
    if dtype.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(interpreter.interpreter_builder, x, dtype)
    return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _rough_tanh(code, constraints, arguments, dtype, **_):
    """NVIDIA promises a relative error of 2**-11, so this has one."""
    assert code.startswith("tanh.approx.f32")
    (x,) = arguments
    return tl.tensor(TensorHandle(np.tanh(x.handle.data).astype(np.float16).astype(np.float32), dtype), x.type)
