"""Choose which of an autotuned kernel's configurations are run."""

from collections.abc import Iterator
from typing import Any

from workbench.emulator.executor.kernel import prepared
from workbench.triton_support.errors import UNSUITED
from workbench.triton_support.launch import Launch, Tuning


def launchable(tuning: Tuning, which: str) -> Iterator[Launch]:
    """Yield the first configuration that can launch, and then the others that `which` asks for.

    "cover" goes on until each value of each key that changes the kernel's code has been had. It
    always takes the configuration with the most new values, so it needs few.
    """
    remaining, has_loops = list(tuning.configs), False
    tried: set[tuple[str, str]] | None = None

    def new_values(config: Any) -> int:
        return (
            1 if tried is None or which == "all" else len(tuning.choices(config, has_loops) - tried)
        )

    while remaining and new_values(config := max(remaining, key=new_values)):
        remaining = [other for other in remaining if other is not config]
        try:
            launch = tuning.prepare(config)
            if launch.obstacles():
                continue
        except UNSUITED:
            continue
        yield launch
        if which == "first":
            return
        has_loops |= bool(prepared(launch.kernel).module.named("scf.for"))
        tried = (tried or set()) | tuning.choices(config, has_loops)
