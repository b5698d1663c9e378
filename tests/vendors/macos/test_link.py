"""The extension that run.sh has linked for Arm Macs."""

import re
import subprocess
from pathlib import Path

import nanobind

BUILD = Path(__file__).parents[3] / "build" / "macos"


def inspect(*command):
    (extension,) = BUILD.glob("_kernels.*-darwin.so")
    return subprocess.check_output([*command, extension], text=True)


def test_it_is_for_arm_and_exports_the_function_that_python_calls():
    assert "Format: Mach-O arm64" in inspect("llvm-readobj")
    assert "_PyInit__kernels" in inspect("llvm-objdump", "--macho", "--exports-trie").split()


def test_it_needs_only_python_and_the_system():
    assert re.findall(r"^\t(\S+)", inspect("llvm-objdump", "--macho", "--dylibs-used"), re.MULTILINE)[1:] == [
        "/usr/lib/libSystem.B.dylib"
    ]
    undefined = inspect("llvm-nm", "--undefined-only", "-m").splitlines()
    left = {re.search(r"external (\S+)", line)[1] for line in undefined if "(from libSystem)" not in line}
    pythons = Path(nanobind.cmake_dir(), "darwin-ld-cpython.sym").read_text().split()
    assert left and left - set(pythons) == set()


def test_it_holds_every_arm_build():
    names = re.findall(r"fac::(\w+)::kernels$", inspect("llvm-nm", "--demangle", "--defined-only"), re.MULTILINE)
    assert sorted(names) == ["baseline", "neon_bf16", "neon_dot"]
