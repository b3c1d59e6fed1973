"""What every config must meet, since a kernel checks nothing."""

from typing import Any

from .simd import HOST_FEATURES, HOST_ISAS


def check_config(config: Any) -> None:
    """Its sizes are positive, and this CPU has its instruction set: LLVM aborts on another."""
    for name, value in vars(config).items():
        if isinstance(value, int) and value < 1:
            raise ValueError(f"{name} = {value} is not a size; use 1 or more.")
    if not HOST_FEATURES.issuperset(config.isa.features):
        names = ", ".join(isa.name for isa in HOST_ISAS)
        raise ValueError(f"isa = {config.isa.name} is not on this CPU; use {names}.")
