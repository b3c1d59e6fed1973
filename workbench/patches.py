"""Patches that stand only while some thread needs them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class SharedPatches:
    """The first thread in applies them, and the last one out takes them off."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._undo = apply, ExitStack()
        self._users, self._lock = 0, threading.Lock()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                with ExitStack() as undo:
                    self._apply(undo)
                    self._undo = undo.pop_all()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until `undo` closes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


Patch = Callable[[ExitStack, Any], None]


def when_imported(
    undo: ExitStack,
    patches: dict[str, Patch],
    importing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Patch modules that take too long to import for that alone: now, or once they are imported.

    Such an import happens in the context `importing()`.
    """
    finder = _PatchingFinder(undo.enter_context(ExitStack()), patches, importing)
    sys.meta_path.insert(0, finder)
    undo.callback(sys.meta_path.remove, finder)
    for name in [name for name in patches if name in sys.modules]:
        patches[name](undo, sys.modules[name])


@dataclass(eq=False)
class _PatchingFinder:
    undo: ExitStack
    patches: dict[str, Patch]
    importing: Callable[[], AbstractContextManager[None]]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                del loader.exec_module
                with self.importing():
                    execute(module)
                self.patches[name](self.undo, module)

            loader.exec_module = execute_and_patch
        return spec
