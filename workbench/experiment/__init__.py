"""Check variants of a kernel against a reference, time them side by side, and keep the results."""

from workbench.experiment.analysis.comparison import compare
from workbench.experiment.analysis.results import Results, load
from workbench.experiment.asserting import assert_matches
from workbench.experiment.cases import grid
from workbench.experiment.definition import Variant
from workbench.experiment.sweep import Experiment

__all__ = ["Experiment", "Results", "Variant", "assert_matches", "compare", "grid", "load"]
