"""What a machine is, and what it can do at best."""

from workbench.machine.roofs import Ceilings

__all__ = ["Ceilings"]
