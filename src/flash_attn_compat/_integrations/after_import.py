"""Acting when someone else imports a module."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

Context = Callable[[ModuleType], AbstractContextManager[object]]


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action(module)` now if the module is imported already, or else as its import ends."""

    @contextmanager
    def act(module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    if module := sys.modules.get(name):
        action(module)
    else:
        around_import(name, act)


def around_import(name: str, context: Context) -> None:
    """Run the module's code inside `context(module)`, whenever it is imported from now on."""
    _watcher().contexts.setdefault(name, []).append(context)


def before_import(name: str, action: Callable[[], object]) -> None:
    """Call `action()` when the module is next looked for. Of several such actions, the last one counts."""
    _watcher().preludes[name] = action


def _watcher() -> "_Watcher":
    watcher = next((finder for finder in sys.meta_path if isinstance(finder, _Watcher)), None)
    if watcher is None:
        sys.meta_path.insert(0, watcher := _Watcher())
    return watcher


def find_behind(finder: object, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would find if it went on past this member of `sys.meta_path`."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    return next(filter(None, (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))), None)


class _Watcher:
    def __init__(self) -> None:
        self.contexts: dict[str, list[Context]] = {}
        self.preludes: dict[str, Callable[[], object]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if prelude := self.preludes.pop(name, None):
            prelude()
        spec = find_behind(self, name, path) if name in self.contexts else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_in_contexts(module: ModuleType) -> None:
                with ExitStack() as stack:
                    if module.__name__ == name:  # some loaders serve many modules
                        for context in reversed(self.contexts[name]):  # so that they end in the order of asking
                            stack.enter_context(context(module))
                    execute(module)

            spec.loader.exec_module = execute_in_contexts  # type: ignore[method-assign]
        return spec
