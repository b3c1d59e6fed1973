"""What the user's code has raised, and what that means for the run."""

import dis
import errno
import os
import traceback
from pathlib import Path

import torch

from workbench.verdict import Cause, Status, Verdict

MESSAGE_CHARACTERS = 2000
_PACKAGE = Path(__file__).parents[1]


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


def verdict_on(error: BaseException) -> Verdict:
    """Return the verdict on a variant that has raised `error`."""
    cause = None
    if type(error).__name__ == "OutOfResources":  # Triton's, which may not be installed.
        cause = Cause.CANNOT_LAUNCH
    elif isinstance(error, TypeError) and _is_refused_call(error):
        cause = Cause.BAD_CALL
    return Verdict(Status.ERROR, explain(error), cause)


def _is_refused_call(error: TypeError) -> bool:
    """Return True if a call in our own code raised it, before the user's function could start."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not Path(last.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "CALL_FUNCTION_EX"


def explain(error: BaseException) -> str:
    """Describe the error, with the place in the user's code that it came from."""
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    text = "\n".join(line[: MESSAGE_CHARACTERS // len(lines)] for line in lines)
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if not file.is_relative_to(Path(__file__).parent) and file.name != "contextlib.py":
            return f"{text} (in {frame.name}, line {frame.lineno})"
    return text
