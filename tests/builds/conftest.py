import subprocess
from functools import cache
from pathlib import Path

import pytest

from flash_attn_compat.backends import cpu

from .driver import Driver

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "drivers"

# -Og unrolls no loops, which would multiply the checks to be compiled.
# The checks left out here are slow to compile, and a wild pointer still meets the address sanitizer.
SANITIZE = (
    "-Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS "
    "-fno-sanitize=null,vptr,object-size,pointer-overflow,nonnull-attribute -fno-sanitize-address-use-after-scope"
)
# Each build's options for CMake, and the command that its driver runs under.
CONFIGURATIONS = {
    "address": ([f"-DCMAKE_CXX_FLAGS={SANITIZE}"], []),
    # GCC's runtime for this one can fail to start under address randomisation.
    "thread": (["-DCMAKE_CXX_FLAGS=-Og -g1 -fsanitize=thread", "-DFAC_X86=OFF"], ["setarch", "-R"]),
    "aarch64": (
        ["-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_BUILD_TYPE=Release"],
        ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
    ),
}
TARGETS = [
    *(f"address-{name}" for name in ("avx512", "avx2", "baseline")),
    "thread-baseline",
    "aarch64-baseline",
]
# Each of these adds 16-bit products to a build above, and hands it all other calls.
EXTENSIONS = [f"address-{name}" for name in ("amx", "avx512_bf16", "avx512_vnni", "avx_vnni")]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=30, help="how many random calls of each kind a build gets")


@cache
def build(name):
    options, prefix = CONFIGURATIONS[name]
    subprocess.run(["cmake", "-S", HERE, "-B", BUILDS / name, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", BUILDS / name], check=True)
    return [*prefix, BUILDS / name / "driver"]


@pytest.fixture(params=TARGETS)
def driver(request, monkeypatch):
    """Sends the cpu backend's calls to one instruction set of one build. A sanitizer's report fails the test."""
    name, instruction_set = request.param.split("-")
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")
    driver = Driver(*build(name))
    monkeypatch.setattr(cpu.extension, "kernels", driver)
    with cpu.use_instruction_set(instruction_set):
        driver.calls = 0  # the self-check does not count
        yield driver
    assert driver.calls, "no call reached the driver"
    if driver.process.returncode is None:
        driver.close()
