from contextlib import contextmanager
from dataclasses import replace

import pytest

from workbench.kernels.cpu import defaults
from workbench.ops.numba_softmax import forget_plans


@pytest.fixture(scope="session")
def configured():
    """`with configured("SOFTMAX", isa=...)` changes a default config for the public functions."""

    @contextmanager
    def change(name, **changes):
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(defaults, name, replace(getattr(defaults, name), **changes))
                forget_plans()
                yield
        finally:
            forget_plans()

    return change
