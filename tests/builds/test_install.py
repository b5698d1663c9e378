"""Each way to install, into a new environment outside the checkout. pip isolates every build, so none sees torch."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from flash_attn_compat._backends import cpu

ROOT = Path(__file__).parents[2]
MAIN_JOB = Path(__file__).with_name("main_job.py")
# `make` has built every instruction set here, for .venv. The routes below differ only in how they get the source.
OBJECTS = ROOT / "build" / "extension" / "CMakeFiles"
QUICK = ["-Ccmake.define.FAC_INSTRUCTION_SETS=baseline", "-Ccmake.build-type=Debug"]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.run(command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a git repository, uncommitted changes included."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in "init", "add --all", "-c user.name=test -c user.email= commit --no-gpg-sign --message=copy":
        run("git", *command.split(), cwd=copy)
    return copy


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", *QUICK, sdist, cwd=sdist.parent)
    return next(sdist.parent.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    """Returns a function that installs, and then returns the environment's Python."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"

    def install(*arguments, **variables):
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-cache-dir"]
        run(*pip, *arguments, cwd=tmp_path, **variables)
        # Borrow the dependencies. A folder named in a .pth file has its own .pth files, and so our checkout, ignored.
        packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
        (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
        return python

    return install


def main_job(python):
    report = json.loads(run(python, MAIN_JOB, cwd=python.parent))
    assert Path(report["file"]).is_relative_to(python.parents[1])
    return report["backend"], report["instruction_sets"]


def test_the_wheel(wheel, install):
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "LICENSE", "sitecustomize.py"} <= names and "kernels.cpp" not in names
    python = install(wheel)
    assert main_job(python) == ("cpu", ["baseline"])
    (extension,) = python.parents[1].rglob("_kernels*.so")
    needed = [line for line in run("objdump", "-p", extension, cwd=ROOT).splitlines() if "NEEDED" in line]
    assert needed and not any(name in line for line in needed for name in ("torch", "c10", "omp"))


def test_no_build_shares_a_function_with_another():
    """Of a weak symbol, the linker keeps one copy for all. It could be the one with the newest instructions."""
    builds = [path.parents[2] for path in OBJECTS.glob("*.dir/csrc/runtime/kernels.cpp.o")]
    assert {"baseline", "avx2", "avx512", "amx"} <= {build.stem for build in builds}
    for build in builds:
        symbols = run("nm", "--demangle", "--defined-only", *build.rglob("*.o"), cwd=ROOT).splitlines()
        functions = [line for line in symbols if line.split()[1:2] in (["T"], ["W"])]
        assert functions and [line for line in functions if f"fac::{build.stem}::" not in line] == []


def test_the_full_build_on_a_processor_without_avx2(tmp_path):
    """Nehalem lacks AVX too. Where the environment fixes OpenBLAS's kernels, importing NumPy may need AVX."""
    processor = "SandyBridge" if os.environ.get("OPENBLAS_CORETYPE") else "Nehalem"
    assert "avx2" in cpu.instruction_sets()
    report = json.loads(run("qemu-x86_64", "-cpu", processor, sys.executable, MAIN_JOB, cwd=tmp_path))
    assert (report["backend"], report["instruction_sets"]) == ("cpu", ["baseline"])


def test_the_sdist_has_every_instruction_sets_source(sdist, repository):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert set(run("git", "ls-files", "csrc", "cmake", cwd=repository).splitlines()) <= names


def test_the_sdist_with_clang(sdist, install):
    assert main_job(install(sdist, *QUICK, CXX="clang++")) == ("cpu", ["baseline"])


def test_a_git_url(repository, install):
    assert main_job(install(f"git+{repository.as_uri()}", *QUICK)) == ("cpu", ["baseline"])


def test_without_a_compiler(sdist, install, tmp_path):
    """With nothing on the PATH, there is no CMake or make either."""
    python = install(sdist, PATH=str(tmp_path), CXX="")
    assert main_job(python) == ("torch", [])
    info = " ".join(run(python, "-m", "flash_attn_compat", "info", cwd=tmp_path).split())
    assert "C++ extension is missing" in info and "install GCC or Clang" in info
