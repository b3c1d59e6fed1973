"""`pytest --emulate TARGET`. pytest loads this in every run, so it imports nothing until then."""

import os
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("workbench").addoption
    add(
        "--emulate",
        metavar="TARGET",
        help="run under wb.emulate(TARGET), such as sm_90; an error finding fails its test",
    )
    add(
        "--emulate-configs",
        choices=("cover", "first", "all"),
        help="which of an autotuned kernel's configurations run (default: cover)",
    )
    add(
        "--emulate-programs",
        type=int,
        metavar="N",
        help="run N programs of each larger launch, for the checks alone",
    )
    add(
        "--emulate-budget",
        type=float,
        metavar="SECONDS",
        help="skip a test that needs longer, or more memory than --emulate-memory",
    )
    add(
        "--emulate-memory",
        type=float,
        metavar="GIB",
        help="the memory in a budget (default: an equal share of 3/4 of the machine's)",
    )
    add(
        "--emulate-baseline",
        type=Path,
        metavar="FILE",
        help="findings that are listed in this file do not fail",
    )
    add(
        "--emulate-update-baseline",
        action="store_true",
        default=None,
        help="write this run's findings to the baseline",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "emulate_waive(*kinds): findings that --emulate leaves out")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, since a conftest may ask whether there is a GPU."""
    options = vars(early_config.known_args_namespace)
    if any(name.startswith("emulate") and x is not None for name, x in options.items()):
        # torch then asks for huge pages, which saves most of the time of filling a large tensor.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        from workbench.pytest_plugin.starting import start

        start(early_config)
