"""What the user's code has raised, and what that means for the run."""

import errno
import os
import traceback
from pathlib import Path

import torch

MESSAGE_CHARACTERS = 2000


class DeviceLostError(RuntimeError):
    """A kernel has poisoned the GPU's context: nothing more can run in this process."""


def require_device(error: BaseException) -> None:
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise DeviceLostError(f"The GPU's context is lost: {explain(error)}") from error


def is_out_of_memory(error: BaseException | None) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, with the system's words in it.
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or os.strerror(errno.ENOMEM) in str(error)


def explain(error: BaseException) -> str:
    """The error in a line or a few, with the place in the user's code that it came from."""
    text = f"{type(error).__name__}: {error}"[:MESSAGE_CHARACTERS]
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if not file.is_relative_to(Path(__file__).parent) and file.name != "contextlib.py":
            return f"{text} (in {frame.name}, line {frame.lineno})"
    return text
