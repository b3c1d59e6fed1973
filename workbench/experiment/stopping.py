"""Handle Ctrl-C, and a notebook's Stop button."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Stopped(KeyboardInterrupt):
    """This ends a notebook's Run All. `results` holds the cases that had finished."""

    def __init__(self, message: str, results: Any) -> None:
        super().__init__(message)
        self.results = results

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def interrupts_remembered() -> Iterator[Callable[..., None]]:
    """Yield a function that raises KeyboardInterrupt if Ctrl-C has been pressed.

    A compiler's callbacks swallow the first, and its error handling turns it into other errors.
    """
    came, before = threading.Event(), signal.getsignal(signal.SIGINT)

    def raise_again(*_: object) -> None:
        if came.is_set():
            raise KeyboardInterrupt

    def remember(number: int, frame: FrameType | None) -> None:
        came.set()
        signal.default_int_handler(number, frame)

    is_main = threading.current_thread() is threading.main_thread()
    if takes_over := is_main and before is signal.default_int_handler:
        signal.signal(signal.SIGINT, remember)
    try:
        yield raise_again
    finally:
        if takes_over:
            signal.signal(signal.SIGINT, before)
