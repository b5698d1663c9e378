"""Triton's real compiler, loader and launcher, and our own launches, over libcuda.c. No kernel runs."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tests.vendors.triton.compiler import SHARED_KIB
from tests.vendors.triton.on_cpu import pretend

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
_TYPES = {"f32": ctypes.c_float, "32": ctypes.c_int32, "64": ctypes.c_int64}
_LOAD = CompiledKernel._init_handles
_loaded = {}  # by their handles


class Launch(NamedTuple):
    name: str
    grid: tuple
    arguments: list  # as the kernel would read them, by the types in its PTX
    function: int


@cache
def library():
    """The folder lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    path, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"
    subprocess.run(["cc", *options, source, "-o", path], check=True)
    return folder, ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


class MockDriver:
    def __init__(self, monkeypatch, gpu, shared_kib=None, records=True):
        folder, libcuda = library()
        self.launches = []
        self.callback = _CALLBACK(self._record) if records else None
        ctypes.c_void_p.in_dll(libcuda, "on_launch").value = ctypes.cast(self.callback, ctypes.c_void_p).value
        ctypes.c_int.in_dll(libcuda, "shared_bytes").value = (shared_kib or SHARED_KIB[gpu.arch]) * 1024
        monkeypatch.setenv("TRITON_LIBCUDA_PATH", folder.name)
        real, device = nvidia.CudaDriver(), hash((gpu, shared_kib)) % 2**30  # Triton keeps much by device
        real.get_current_device, real.get_current_stream = lambda: device, lambda device: 0
        real.get_device_capability = lambda device: divmod(gpu.capability, 10)
        monkeypatch.setattr(driver, "_active", real)
        pretend(monkeypatch, gpu)

        def load(kernel):
            _LOAD(kernel)
            _loaded[kernel.function] = kernel

        monkeypatch.setattr(CompiledKernel, "_init_handles", load)

    def _record(self, function, grid, pointers):
        ptx = _loaded[function].asm["ptx"]
        types = re.findall(r"\.param \.[usb]?(f?\d+)", ptx[ptx.index(".entry") :].partition(")")[0])
        values = [_TYPES[kind].from_address(pointers[index]).value for index, kind in enumerate(types)]
        self.launches.append(Launch(_loaded[function].name, tuple(grid[:3]), values, function))
