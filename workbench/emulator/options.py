"""How a virtual GPU behaves. Every way into the emulator is a choice of these."""

from dataclasses import dataclass

from workbench.triton_support.targets import DEFAULT_TARGET, Target

UNTIMED = "ran in the emulator"
CONFIGS = ("cover", "first", "all")


@dataclass(frozen=True)
class Options:
    target: Target = DEFAULT_TARGET
    configs: str = "cover"
    """Which of an autotuned kernel's configurations are run."""
    programs: int | None = None
    """Of a larger launch, only this many programs run."""
    waive: tuple[str, ...] = ()
    """These kinds of finding are left out."""
    seed: int = 0
    """It decides the other order in which a launch is run, where the order could matter."""
    alternative: int | None = None
    """A launch has alternatives: its other configurations, and another order. With None the GPU
    tries them itself, and compares their results with the first. A caller that has a reference
    judges them instead. It calls its function once for each number from 0, and every launch then
    runs that alternative alone."""
    shuffles: bool = False
    """Whether programs, and the elements of a reduction, are taken in the other order."""
    models_adders: bool = True
    """Whether products lose what the target's tensor cores lose. If not, they are IEEE's."""
    counts: bool = True
    """Whether bytes and sectors are counted."""
    prints: bool = True
    """Whether `tl.device_print` is heeded. Trials and probes are silent."""
    fakes_cuda: bool = True
    """Whether code sees the target as its GPU. If not, only launches on CPU tensors are taken."""
    poisons: bool = True
    """Whether new tensors are poisoned, so that reading them unwritten is found."""
