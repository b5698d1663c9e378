"""The DLL that run.sh has built, and its objects. These tests run on Linux."""

import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[3] / "build" / "windows"
DLL = BUILD / "_kernels.pyd"
BUILDS = ["baseline", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"]  # in the order of linking


def output(*command):
    return subprocess.check_output(command, text=True)


def objects(build):
    found = list((BUILD / "CMakeFiles" / f"{build}.dir").rglob("*.obj"))
    assert found
    return found


def test_it_needs_only_python_and_windows():
    needed = re.findall(r"name: (\S+)", output("llvm-readobj", "--coff-imports", DLL).lower())
    assert {name for name in needed if not name.startswith("api-ms-win-")} == {"kernel32.dll", "python3.dll"}


@pytest.mark.parametrize("build", ["avx_vnni", "avx512_vnni"])
def test_the_int16_dot_product_stays_one_instruction(build):
    code = output("llvm-objdump", "--disassemble", *(path for path in objects(build) if "prefill" in path.name))
    assert "vpdpwssd" in code and "vpmaddwd" not in code


def functions(build):
    symbols = output("llvm-nm", "--defined-only", "--extern-only", *objects(build))
    return set(re.findall(r" [TW] (\S+)", symbols))


@pytest.mark.parametrize("build", BUILDS[1:])
def test_a_function_that_builds_share_is_the_baselines(build):
    """The linker keeps the first copy of a function, for all builds to call."""
    namespace = rf"(3fac|S\w?_){len(build)}{build}"  # as it is mangled
    assert {name for name in functions(build) if not re.search(namespace, name)} <= functions("baseline")
    link = output("ninja", "-C", BUILD, "-t", "commands", "-s", DLL.name)
    assert link.rindex("/baseline.dir/") < link.index(f"/{build}.dir/")


@pytest.mark.parametrize("build", ["_kernels", *BUILDS])
def test_no_instruction_is_newer_than_its_build(build):
    """Zig reads a compiler's options in its own way, and by default compiles for the processor that it runs on."""
    code = output("llvm-objdump", "--disassemble", "--no-show-raw-insn", *objects(build))
    used = set(re.findall(r"^ +\w+:\s+(\w+)", code, re.MULTILINE))
    never_tested_for = r"(adcx|adox|andn|bextr|bls[ir]|blsmsk|bzhi|lzcnt|movbe|mulx|pdep|pext|rorx|s[ah][lr]x)[wlq]"
    assert used and [name for name in used if re.fullmatch(never_tested_for, name)] == []
    assert any(name.startswith("v") for name in used) == (build not in ("_kernels", "baseline"))
    assert ("%zmm" in code) == build.startswith(("avx512", "amx"))
