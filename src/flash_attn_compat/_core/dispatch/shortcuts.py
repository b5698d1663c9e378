"""Questions of every call that the CPU extension answers faster than Python. It puts its own functions here.

These stand-ins give the answers after which the caller finds out for itself.
"""

from collections.abc import Callable, Hashable
from typing import Any

Description = tuple[Hashable, Hashable, bool]  # a call's form, its lengths, and whether a tensor needs gradients

# The twin of `Reader.describe`, for the usual call on a CPU. It takes the request, `Reader._axes` and the grad mode.
describe: Callable[[Any, Any, bool], Description | None] = lambda request, axes, recording: None  # noqa: E731
# Whether the environment may hold a variable. `os.environ` raises two exceptions to say that it does not.
may_be_set: Callable[[str], bool] = lambda variable: True  # noqa: E731
