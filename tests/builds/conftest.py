import fcntl
import subprocess
from functools import cache
from pathlib import Path

import pytest

from flash_attn_compat._backends import cpu

from .driver import Driver

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "drivers"

# -Og unrolls no loops, which would multiply the checks to be compiled.
# The checks left out here are slow to compile, and a wild pointer still meets the address sanitizer.
SANITIZE = (
    "-Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS "
    "-fno-sanitize=null,vptr,object-size,pointer-overflow,nonnull-attribute -fno-sanitize-address-use-after-scope"
)
# Each build's options for CMake.
CONFIGURATIONS = {
    "address": [f"-DCMAKE_CXX_FLAGS={SANITIZE}"],
    "thread": ["-DCMAKE_CXX_FLAGS=-Og -g1 -fsanitize=thread", "-DFAC_X86=OFF"],
    "aarch64": ["-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", "-DCMAKE_BUILD_TYPE=Release"],
}
# The oldest that qemu has for each instruction set. Any newer instruction stops the driver.
ARM_PROCESSORS = {"baseline": "cortex-a57", "neon_dot": "neoverse-n1", "neon_bf16": "max,sve=off"}
TARGETS = [
    *(f"address-{name}" for name in ("avx512", "avx2", "baseline")),
    "thread-baseline",
    "aarch64-baseline",
]
# Each of these adds 16-bit products to a build above, and passes all other calls to that one.
EXTENSIONS = [*(f"address-{name}" for name in ("amx", "avx512_bf16", "avx512_vnni", "avx_vnni")), "aarch64-neon_bf16"]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=30, help="how many random calls of each kind a build gets")
    parser.addoption("--full-size", action="store_true", help="give every build the large cases at their full size")


@cache
def build(name):
    BUILDS.mkdir(parents=True, exist_ok=True)
    with (BUILDS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another of pytest's workers may want the same build
        subprocess.run(["cmake", "-S", HERE, "-B", BUILDS / name, "-G", "Ninja", *CONFIGURATIONS[name]], check=True)
        subprocess.run(["cmake", "--build", BUILDS / name], check=True)
    return BUILDS / name / "driver"


def start_on_arm(processor):
    return Driver("qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", build("aarch64"), "--detect")


def start(name, instruction_set):
    if name == "aarch64":
        return start_on_arm(ARM_PROCESSORS[instruction_set])
    # GCC's runtime for the thread sanitizer can fail to start under address randomisation.
    return Driver("setarch", "-R", build(name)) if name == "thread" else Driver(build(name))


@pytest.fixture(params=TARGETS)
def driver(request, monkeypatch):
    """Sends the cpu backend's calls to one instruction set of one build. A sanitizer's report fails the test."""
    name, instruction_set = request.param.split("-")
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")
    driver = start(name, instruction_set)
    monkeypatch.setattr(cpu.extension, "kernels", driver)
    with cpu.use_instruction_set(instruction_set):
        driver.calls = 0  # the self-check does not count
        yield driver
    assert driver.calls, "no call reached the driver"
    if driver.process.returncode is None:
        driver.close()
