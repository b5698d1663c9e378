"""Turning the redirection on: `run`, `install()` and child processes."""

import os
import sys
from pathlib import Path

import pytest
import torch

from flash_attn_compat import install
from flash_attn_compat._integrations import cuda_redirect, options
from flash_attn_compat._integrations.cuda_redirect.gpu import Gpu
from flash_attn_compat._tools.cli import run
from tests.support.programs import python, write

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="nothing is redirected where CUDA is real")
RUN = "-m", "flash_attn_compat", "run"


def test_what_a_program_sees():
    tests = [Path(__file__).with_name(name) for name in ("redirected.py", "sides.py", "indices.py")]
    result = python(*RUN, "--redirect-cuda=cpu", "-m", "pytest", "-q", "--show-capture=no", *tests)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a process for each name would take too long")
def test_a_private_name_of_pytorchs_may_disappear(tmp_path):
    program = """
        import os, pkgutil, sys, torch, flash_attn_compat

        for names in sys.argv[1:]:
            if not os.fork():
                for owner, _, name in (name.rpartition(".") for name in names.split()):
                    delattr(pkgutil.resolve_name(f"torch{owner}"), name)
                flash_attn_compat.install(redirect_cuda="cpu")
                os._exit(not (torch.nn.Linear(1, 1).cuda()(torch.ones(1, device="cuda")).is_cuda))
            assert os.wait()[1] == 0, names
    """
    names = (
        "._disable_dynamo ._TorchCompileInductorWrapper .jit._builtins._find_builtin .utils._device.DeviceContext"
        " .utils._python_dispatch.TorchDispatchMode ._C._nn._parse_to .nn.parameter.UninitializedTensorMixin",
        "._C._current_autograd_node .utils._device._device_constructors ._C._len_torch_function_stack",
        "._C._dispatch_keys ._C._dispatch_get_all_op_names ._C._dispatch_has_kernel_for_dispatch_key",
    )
    result = python(write(tmp_path, "main.py", program), *names)
    assert result.returncode == 0 and "is not redirected with this release" in result.stderr, result.stderr


def test_install_reaches_children_and_speaks_once(tmp_path):
    program = """
        import multiprocessing

        def sees_cuda(_):
            import torch
            return torch.ones(1, device="cuda").is_cuda and torch.cuda.get_device_capability()

        if __name__ == "__main__":
            import torch, flash_attn_compat
            zeros, earlier = torch.zeros, torch.ones(1)
            flash_attn_compat.install()
            assert torch.zeros is zeros and "device" not in vars(torch.Tensor) and not torch.cuda.is_available()
            flash_attn_compat.install(redirect_cuda="cpu")
            flash_attn_compat.install(redirect_cuda=True, fa3=True)
            flash_attn_compat.install()
            assert earlier.cuda().zero_().is_cuda and earlier.item() == 1
            for method in {"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.map(sees_cuda, [0]) == [sees_cuda(0)] == [(9, 0)]
    """
    result = python(write(tmp_path, "main.py", program))
    assert (result.returncode, result.stderr.count("what is put on cuda goes to cpu")) == (0, 1), result.stderr


def test_a_ranks_index_has_no_mark_and_a_second_needs_the_cpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cpu, mps = Gpu(), Gpu()
    cpu.is_split, mps.real = True, torch.device("mps")
    with torch.random.fork_rng([]):
        assert cpu.place("cuda:0") is not cpu.real and cpu.place("cuda:1") is cpu.real
    assert mps.place(1) is mps.real and mps.shown(torch.device("mps:0")) == torch.device("cuda:1")
    with pytest.raises(NotImplementedError, match=r"cuda:0 cannot be redirected to mps.*--redirect-cuda=cpu"):
        mps.place("cuda:0")


@pytest.mark.parametrize(
    ("present", "wanted", "chosen"),
    [
        ("cpu", True, "cpu"),
        ("cpu mps:0", True, "mps"),
        ("cpu xpu:0 xpu:1", "xpu:1", "xpu:1"),
        ("cpu xpu:0", " CPU", "cpu"),
        ("cpu cuda:0", True, None),
        ("cpu cuda:0", "cpu", None),
        ("cpu", False, None),
    ],
)
def test_the_choice_of_device(monkeypatch, present, wanted, chosen):
    monkeypatch.setattr(
        "flash_attn_compat._integrations.devices.devices", lambda: [torch.device(name) for name in present.split()]
    )
    assert cuda_redirect.choose(wanted) == chosen


@pytest.mark.parametrize("name", ["tpu", "cuda", "npu:99"])
def test_a_device_that_is_missing(sandbox, capsys, name):
    for option in [f"--redirect-cuda={name}"], ["--redirect-cuda", name]:
        with pytest.raises(SystemExit, match="2"):
            run.main([*option, "x.py"])
        assert f"'{name}'; this machine has cpu" in capsys.readouterr().err
    finders = list(sys.meta_path)
    with pytest.raises(ValueError, match="this machine has cpu"):
        install(redirect_cuda=name)
    assert sys.meta_path == finders and not os.environ[options.ENVIRONMENT_VARIABLE]


def test_a_bad_or_second_choice(monkeypatch):
    with pytest.raises(TypeError, match="redirect_cuda"):
        install(redirect_cuda=0)
    monkeypatch.setattr(cuda_redirect, "_target", "mps")
    with pytest.raises(ValueError, match="already goes to mps"):
        install(redirect_cuda="cpu")
