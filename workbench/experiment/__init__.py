"""Check variants of a kernel against a reference, time them side by side, and keep the results."""

from workbench.experiment.cases import grid
from workbench.experiment.comparison import compare
from workbench.experiment.definition import Variant
from workbench.experiment.results import Results, load
from workbench.experiment.sweep import Experiment

__all__ = ["Experiment", "Results", "Variant", "compare", "grid", "load"]
