"""torch's global settings that change what a kernel computes, or how fast.

Workers take them over, and what a variant sets holds for that variant alone.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

# A setting that also changes other settings comes before them.
_BACKENDS = (
    *("cudnn.allow_tf32", "fp32_precision", "cudnn.fp32_precision", "mkldnn.fp32_precision"),
    *(f"{owner}.fp32_precision" for owner in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn.{operation}.fp32_precision" for operation in ("matmul", "conv", "rnn")),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
)
_SUBNORMAL = [5e-324]  # In a list, or Python would multiply it while compiling.


def _backend(path: str) -> _Setting:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch.backends)
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _current_gpu() -> int:
    if not (torch.cuda.is_initialized() and torch.cuda.is_available()):
        raise RuntimeError("Asking would start CUDA.")
    return torch.cuda.current_device()


def _choose_gpu(index: int) -> None:
    if index < torch.cuda.device_count():  # A cluster's worker may see only its own.
        torch.cuda.set_device(index)


_SETTINGS: dict[str, _Setting] = {
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's default device": (
        lambda: str(torch.get_default_device()),
        lambda device: torch.set_default_device(None if device == "cpu" else device),
    ),
    "torch's current GPU": (_current_gpu, _choose_gpu),
    "torch's grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch's f32 matmul precision": (
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    ),
    **{f"torch.backends.{path}": _backend(path) for path in _BACKENDS},
    **{
        f"torch's {kind} attention": (
            getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"torch's autocast on {device}": (
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        )
        for device in ("cpu", "cuda")
    },
    **{
        f"torch's autocast dtype on {device}": (
            functools.partial(torch.get_autocast_dtype, device),
            functools.partial(torch.set_autocast_dtype, device),
        )
        for device in ("cpu", "cuda")
    },
    "torch's anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "torch's fast path for attention modules": (
        torch.backends.mha.get_fastpath_enabled,
        torch.backends.mha.set_fastpath_enabled,
    ),
    "torch's deterministic algorithms": (
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
    ),
    "torch's flushing of subnormals": (lambda: _SUBNORMAL[0] * 2 == 0, torch.set_flush_denormal),
}


def current() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SETTINGS.items():
        with suppress(RuntimeError):  # A precision that was set by backend has no one value.
            values[name] = read()
    return values


def _apply(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        read, write = _SETTINGS[name]
        with suppress(RuntimeError):
            if read() == value:
                continue
        write(value)


@contextmanager
def restored() -> Iterator[None]:
    before = current()
    try:
        yield
    finally:
        _apply(before)


@contextmanager
def applied(values: Mapping[str, Any]) -> Iterator[None]:
    with restored():
        _apply(values)
        yield


class Private:
    """This keeps the settings as one variant has left them, apart from everyone else's."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with applied(self.values):
            try:
                yield
            finally:
                self.values = current()
