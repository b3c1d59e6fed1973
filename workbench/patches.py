"""Patches that stand only while some thread needs them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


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
