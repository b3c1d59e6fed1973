"""Find the fastest configuration that is right. All is measured through `experiment`."""

from workbench.tuning.api import tune

__all__ = ["tune"]
