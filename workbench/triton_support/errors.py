"""A kernel that does not compile raises Triton's own error. Only `wb.inspect` makes it ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from workbench.triton_support.targets import CompileError, Target

UNSUITED = (CompileTimeAssertionFailure, PTXASError)
"""A tuner takes these for a configuration that does not suit, and goes on."""

_MESSAGE = "_workbench_message"


@contextmanager
def compiling(name: str, target: Target) -> Iterator[None]:
    """Add to the compiler's error which kernel and target it was, and the causes that it hides."""
    try:
        yield
    except Exception as error:
        message = f"{name} does not compile for {target.name}: {_reasons(error)}"
        error.add_note(message.replace(str(error).strip(), "", 1).replace(" \n", " "))
        setattr(error, _MESSAGE, message)
        raise


@contextmanager
def as_compile_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not hasattr(error, _MESSAGE):
            raise
        raise CompileError(getattr(error, _MESSAGE)) from error


def _reasons(error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    reasons = ""
    for cause in causes:
        if (reason := str(cause).strip()) not in reasons:
            reasons = f"{reasons}\n{reason}".lstrip()
    if "PassManager" in reasons:
        reasons += "\nOne of Triton's passes failed, and wrote why to standard error."
    return reasons
