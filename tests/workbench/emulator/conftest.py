from contextlib import nullcontext

import pytest
import torch

import workbench as wb

pytest.importorskip("triton")


@pytest.fixture
def gpu():
    """The test runs on an emulated H100, and must leave no finding behind."""
    with wb.emulate("sm_90") as emulation:
        yield emulation
    emulation.assert_ok()


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.needs_gpu)])
def any_gpu(request):
    """The test runs on an emulated GPU, where it must leave no finding, and on a real one."""
    with wb.emulate() if request.param == "emulated" else nullcontext() as emulation:
        yield
    if emulation:
        emulation.assert_ok()


@pytest.fixture
def cuda_by_default(gpu):
    """The test's new tensors are on the emulated GPU, unless they name a device."""
    with torch.device("cuda"):
        yield
