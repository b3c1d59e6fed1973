"""What a machine is, and what it can do at best."""

from workbench.machine.ceiling_cache import measured_ceilings
from workbench.machine.fingerprint import Machine, local_machines, this_machine
from workbench.machine.roofs import Ceilings

__all__ = ["Ceilings", "Machine", "local_machines", "measured_ceilings", "this_machine"]
