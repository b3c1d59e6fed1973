"""See whether `torch.compile` has given up on a function, which it does without an error."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

import torch


def functions_left_eager(call: Callable[[], object]) -> list[str]:
    """Name the compiled functions that `call` runs eagerly. It is only called if any may."""
    if not (full := _at_their_limit()):
        return []
    names: dict[str, None] = {}

    def watch(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and frame.f_code in full and _is_under_compile(frame):
            names[frame.f_code.co_name] = None  # Compiled, it would run other bytecode.

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(before)
    return list(names)


def _at_their_limit() -> set[CodeType]:
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) is None:
        return set()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
    codes = filter(None, (reference() for reference in frames.input_codes.seen))
    return {code for code in codes if len(entries(code)) >= torch._dynamo.config.recompile_limit}


def _is_under_compile(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") != "torch._dynamo.eval_frame":
        frame = frame.f_back
    return frame is not None
