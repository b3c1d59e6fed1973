"""Libraries ask what the GPU is once, and keep the answer.

An answer in a `functools.cache` is dropped when the block ends. An answer in a module's constant
cannot be dropped, so a launch from a library that was imported for another GPU gets a warning.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from types import FrameType

from workbench.emulator.fake_cuda.context import FakeCuda, active_cuda
from workbench.triton_support.targets import Target

_QUERIES = {
    *("get_device_capability", "get_device_name", "get_device_properties"),
    *("get_current_target", "hip"),
}
_CALLERS_SEARCHED = 12

_imported_for: dict[str, Target | None] = {}
_innermost: ContextVar[Target | None] = ContextVar("target", default=None)
"""The target of the open block, even while the gate has suspended that block."""


@contextmanager
def noting_imports(target: Target) -> Iterator[None]:
    _note_imports(_innermost.get())
    token = _innermost.set(target)
    try:
        yield
    finally:
        _innermost.reset(token)
        _note_imports(target)


def _note_imports(target: Target | None) -> None:
    _imported_for.update(dict.fromkeys(sys.modules.keys() - _imported_for.keys(), target))


def note_query() -> None:
    """Find the cached functions among the callers, and clear them when the block ends."""
    if (cuda := active_cuda()) is None:
        return
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_CALLERS_SEARCHED):
        if frame is None:
            return
        caller = frame.f_globals.get(frame.f_code.co_name)
        if (clear := getattr(caller, "cache_clear", None)) and id(caller) not in cuda.caches:
            cuda.caches[id(caller)] = clear
            cuda.undo.callback(clear)
        frame = frame.f_back


def warn_if_imported_for_another_gpu(cuda: FakeCuda, module: str) -> None:
    package, target = module.partition(".")[0], cuda.target
    if package in cuda.checked_packages or package in ("__main__", "torch"):
        return
    cuda.checked_packages.add(package)
    for name, then in list(_imported_for.items()):
        if then is None and not cuda.places_tensors:
            continue  # It saw the real GPU.
        if then != target and name.partition(".")[0] == package and _asks_when_imported(name):
            warnings.warn(
                f"{name} asks what the GPU is when it is imported, and was imported "
                f"{f'for {then.name}' if then else 'without one'}, so {package} may not take the "
                f"branches that it takes on {target.name}. Restart Python, and import it under "
                f"`with wb.emulate({target.name!r}):`.",
                stacklevel=2,
            )
            return


@cache
def _asks_when_imported(name: str) -> bool:
    with suppress(AttributeError, ImportError, KeyError, OSError, SyntaxError):
        code = sys.modules[name].__loader__.get_code(name)  # type: ignore[union-attr]
        return not _QUERIES.isdisjoint(code.co_names)
    return False
