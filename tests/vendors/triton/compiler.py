"""Triton's own way from a launch to a binary, for a GPU that is not there."""

from collections import defaultdict
from typing import NamedTuple

from triton._C import libtriton
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

# The most shared memory that a thread block may ask for, from the vendors' manuals.
SHARED_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64, "gfx1100": 64}


class Driver(NamedTuple):
    """All that Triton asks of a driver before it loads a binary."""

    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


class Compiler:
    """Compiles what would have been launched, specialised on the real arguments."""

    def __init__(self, monkeypatch, gpu):
        backend, arch = ("cuda", gpu.capability) if gpu.capability else ("hip", gpu.arch)
        monkeypatch.setattr(driver, "_active", Driver(GPUTarget(backend, arch, gpu.warp_size)))
        self.compiled = []

    def __call__(self, kernel, grid, arguments, options):
        self.compile(kernel, grid, arguments, options)
        return lambda tensors: None

    def compile(self, kernel, grid, arguments, options):
        self.compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **options))


class Allocation(NamedTuple):
    name: str
    shared: int  # bytes
    tensor_memory: int  # columns


class Allocator(Compiler):
    """Stops compiling once memory is allocated, which takes a quarter of the time."""

    class Stop(Exception):
        pass

    def __init__(self, monkeypatch, gpu):
        super().__init__(monkeypatch, gpu)
        vendor = "nvidia" if gpu.capability else "amd"
        backend, modules = backends[vendor].compiler, []
        make_llir = backend.make_llir

        def remember_module(*arguments):
            arguments = arguments if gpu.capability else arguments[1:]  # AMD's is a static method
            modules.append(arguments[1 if gpu.capability else 0])
            return make_llir(*arguments)

        def stop(passes, *_):
            passes.run(modules[-1], "allocate")
            raise self.Stop(*(modules[-1].get_int_attr(name) or 0 for name in ("ttg.shared", "ttg.tensor_memory_size")))

        monkeypatch.setattr(backend, "make_llir", remember_module)
        monkeypatch.setattr(getattr(libtriton, vendor).passes.ttgpuir, "add_to_llvmir", stop)
        monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")

    def compile(self, kernel, grid, arguments, options):
        try:
            # Another option makes another key in Triton's cache, where a finished kernel may lie.
            kernel.run(*arguments, grid=grid, warmup=True, sanitize_overflow=False, **options)
        except self.Stop as stop:
            self.compiled.append(Allocation(kernel.__name__, *stop.args))


class Specializer(Compiler):
    """Compiles nothing, and gives the key under which Triton would keep each kernel."""

    def __init__(self, monkeypatch, gpu):
        super().__init__(monkeypatch, gpu)
        self.patch = monkeypatch.setattr

    def compile(self, kernel, grid, arguments, options):
        self.patch(kernel, "device_caches", defaultdict(kernel.create_binder))
        self.patch(kernel, "_do_compile", lambda key, *_: self.compiled.append((kernel.__name__, key)))
        kernel.run(*arguments, grid=grid, warmup=True, **options)
