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


@pytest.fixture
def cuda_by_default(gpu):
    """The test's new tensors are on the emulated GPU, unless they name a device."""
    with torch.device("cuda"):
        yield
