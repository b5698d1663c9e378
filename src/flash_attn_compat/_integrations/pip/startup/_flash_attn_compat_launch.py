"""`run` starts a program through this script in a Python with a `._pth` file, which ignores `PYTHONPATH`."""

import os
import runpy
import sys
from multiprocessing import spawn

_START = f"import runpy; runpy.run_path({os.path.dirname(__file__) + '/_flash_attn_compat_start.py'!a})['start']()"


def _launch() -> None:
    command_line = spawn.get_command_line

    def worker_command_line(**arguments: object) -> list[str]:
        *python, code, flag = command_line(**arguments)
        return [*python, f"{_START}; {code}", flag]

    spawn.get_command_line = worker_command_line
    exec(_START, {})
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(sys.argv.pop(1), vars(main))
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _launch()
