"""torch's global settings that change what a kernel computes. Workers take them over."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch's f32 matmul precision": (
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    ),
}


def current() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SETTINGS.items():
        with suppress(RuntimeError):  # A precision that was set by backend has no one value.
            values[name] = read()
    return values


@contextmanager
def applied(values: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, before in current().items():
            if values.get(name, before) != before:
                _, write = _SETTINGS[name]
                undo.callback(write, before)
                write(values[name])
        yield
