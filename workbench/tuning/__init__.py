"""Find the fastest configuration that is right. `experiment` does all the measuring."""

from workbench.tuning.api import tune

__all__ = ["tune"]
