"""Notice that Numba compiles, as a kernel factory without a cache makes it do in every call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def if_numba_compiles(then: Callable[[], None]) -> Iterator[None]:
    if (events := sys.modules.get("numba.core.event")) is None:
        yield
        return
    with events.install_recorder("numba:compile") as recorder:
        yield
    if recorder.buffer:
        then()
