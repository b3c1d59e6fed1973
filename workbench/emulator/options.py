"""How a virtual GPU behaves. Every way into the emulator is a choice of these."""

from dataclasses import dataclass

from workbench.triton_support.targets import DEFAULT_TARGET, Target

UNTIMED = "ran in the emulator"
CONFIGS = ("first", "all")


@dataclass(frozen=True)
class Options:
    target: Target = DEFAULT_TARGET
    configs: str = "first"
    """Which of an autotuned kernel's configurations are run."""
    programs: int | None = None
    """Of a larger launch, only this many programs run."""
    waive: tuple[str, ...] = ()
    """These kinds of finding are left out."""
    fakes_cuda: bool = True
    """Whether code sees the target as its GPU. If not, only launches on CPU tensors are taken."""
    poisons: bool = True
    """Whether new tensors are poisoned, so that reading them unwritten is found."""
