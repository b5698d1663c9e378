"""Builds stand-ins for CANN's libraries, so that the real torch_npu loads. Usage: stubs.py FOLDER

Device memory is host memory. Kernels compute nothing, and only note their name.
"""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

LIBRARIES = Path(metadata.distribution("torch-npu").locate_file("torch_npu/lib"))
HERE = Path(__file__).parent
# torch_npu looks these up by name, so they are not among its undefined symbols.
LOOKED_UP = """aclSetCompileopt aclrtSetDeviceSatMode aclrtSetOpWaitTimeout aclrtSetOpExecuteTimeOut
aclrtSynchronizeDevice aclrtSynchronizeStreamWithTimeout aclrtDestroyStreamForce aclrtSetStreamFailureMode
aclrtCtxSetSysParamOpt aclrtSetSysParamOpt aclrtSetStreamOverflowSwitch"""
OBJECTS = ("Tensor", "Scalar", "IntArray", "FloatArray", "BoolArray", "TensorList", "ScalarList")


def build(folder, name, source):
    command = ["gcc", "-shared", "-fPIC", "-w", "-o", folder / f"lib{name}.so", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    runtime = (HERE / "runtime.c").read_text()
    undefined = subprocess.check_output(["nm", "-Du", *LIBRARIES.glob("*.so")], text=True)
    wanted = {*re.findall(r" ((?:acl|rt|Msprof|Hccl|_ZNK?2ge)\w+)", undefined), *LOOKED_UP.split()}
    idle = sorted(wanted - set(re.findall(r"(\w+)\(", runtime)))
    build(folder, "ascendcl", runtime + "".join(f"int {name}() {{ return 0; }}\n" for name in idle))

    binary = (LIBRARIES / "libtorch_npu.so").read_bytes()
    kernels = {name.decode().removesuffix("GetWorkspaceSize") for name in re.findall(rb"aclnn[A-Z]\w+", binary)}
    lines = ["const char *last_kernel;"]
    lines += [f"void *aclCreate{x}() {{ return &last_kernel; }} int aclDestroy{x}() {{ return 0; }}" for x in OBJECTS]
    for name in sorted(kernels):
        lines += [f'int {name}() {{ last_kernel = "{name}"; return 0; }} int {name}GetWorkspaceSize() {{ return 0; }}']
    build(folder, "opapi", "\n".join(lines))

    for alias, name in ("acl_op_compiler", "ascendcl"), ("hccl", "ascendcl"), ("nnopbase", "opapi"):
        (folder / f"lib{alias}.so").unlink(missing_ok=True)
        (folder / f"lib{alias}.so").symlink_to(f"lib{name}.so")
    for name in "ge_runner", "graph", "acl_tdt_channel":
        build(folder, name, "")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
