"""Check the flags, open the emulated GPU, and register the plugins that they ask for."""

import math
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace

import pytest

from workbench.emulator.emulation import Emulation, checked_options
from workbench.pytest_plugin.baseline import Baseline
from workbench.pytest_plugin.budget import Budget
from workbench.pytest_plugin.judging import Judge
from workbench.pytest_plugin.summary import Summary

_NEEDS = {
    "emulate_update_baseline": "emulate_baseline",
    "emulate_memory": "emulate_budget",
    **{f"emulate_{name}": "emulate" for name in ("configs", "programs", "budget", "baseline")},
}


def start(config: pytest.Config) -> None:
    options, stack = config.known_args_namespace, ExitStack()
    _check(options)
    config.add_cleanup(stack.close)
    path = options.emulate_baseline and config.invocation_params.dir / options.emulate_baseline
    try:
        baseline = Baseline(path, config.rootpath, bool(options.emulate_update_baseline))
        configs = options.emulate_configs or "cover"
        chosen = checked_options(options.emulate, configs, options.emulate_programs)
        gpu = stack.enter_context(Emulation(replace(chosen, counts=False)))
    except (ImportError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"--emulate: {error}") from None
    judge = Judge(gpu, baseline)
    config.pluginmanager.register(judge, "workbench-judge")
    config.pluginmanager.register(Summary(judge), "workbench-summary")
    if options.emulate_budget:
        budget = Budget(judge, options.emulate_budget, options.emulate_memory)
        config.pluginmanager.register(budget, "workbench-budget")


def _check(options: Namespace) -> None:
    for name, needed in _NEEDS.items():
        if getattr(options, name) is not None and getattr(options, needed) is None:
            raise pytest.UsageError(f"{_flag(name)} needs {_flag(needed)}.")
    for name in ("emulate_budget", "emulate_memory"):
        if (limit := getattr(options, name)) is not None and not 0 < limit < math.inf:
            raise pytest.UsageError(f"{_flag(name)} {limit:g} is no limit; pass a positive number.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
