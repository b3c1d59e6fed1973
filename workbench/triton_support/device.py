"""The device that takes this thread's Triton launches in place of a GPU. It imports no Triton."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from workbench.triton_support.targets import Target

if TYPE_CHECKING:
    from workbench.triton_support.launch import Launch, Tuning


class Device:
    """By itself it only answers the compiler's questions. The emulator's GPU runs launches too."""

    traces = False
    """True under `wb.inspect`, where our operations take their Triton path on any tensor."""

    def __init__(self, target: Target, *, is_visible: bool = True) -> None:
        self.target = target
        self.is_visible = is_visible
        """Whether Triton's driver describes it. If not, it takes only launches on CPU tensors."""
        self.cuda: Any = None
        """The state of the fake `torch.cuda` that describes it, if there is one."""

    def submit(self, launch: "Launch") -> None:
        raise NotImplementedError

    def tune(self, tuning: "Tuning") -> "Launch":
        """Choose a configuration of an autotuned kernel, and submit its launch."""
        raise NotImplementedError

    def note_query(self) -> None:
        """Is called whenever code asks what GPU this is."""


current_device: ContextVar[Device | None] = ContextVar("device", default=None)


def visible_device() -> Device | None:
    """The device that Triton's driver describes in this thread, in place of a real one."""
    return device if (device := current_device.get()) and device.is_visible else None


def is_tracing() -> bool:
    return (device := current_device.get()) is not None and device.traces
