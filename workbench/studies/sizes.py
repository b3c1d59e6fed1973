"""What a notebook's `size` and `results_dir` parameters mean."""

from pathlib import Path
from typing import Any, TypeVar

from workbench.arguments import require_choice
from workbench.experiment import Experiment, Results

Choice = TypeVar("Choice")


def by_size(size: str, small: Choice, default: Choice, full: Choice | None = None) -> Choice:
    choices = {"small": small, "default": default, "full": default if full is None else full}
    require_choice("size", size, choices)
    return choices[size]


def measure(experiment: Experiment, size: str, results_dir: str | None, **options: Any) -> Results:
    """Run with a time budget that suits `size`, and keep the results if there is a folder."""
    usual: dict[str, Any] = {
        "rounds": by_size(size, 3, None),
        "budget": by_size(size, 0.2, 1.5, 5.0),
    }
    results = experiment.run(**usual | options)
    if results_dir is not None:
        results.save(Path(results_dir) / experiment.name.replace(",", "").replace(" ", "_"))
    return results
