"""Watch launches from inside: record their variables, and follow each inf and NaN to its line."""

from workbench.emulator.debugging.origins import Origin
from workbench.emulator.debugging.recording import Recorder, Value
from workbench.emulator.debugging.tracer import Tracer

__all__ = ["Origin", "Recorder", "Tracer", "Value"]
