import pytest

from workbench.experiment.timing import calibration_loop


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """These tests read whole messages, to which a busy machine would add its flag."""
    monkeypatch.setattr(calibration_loop.CalibrationLoop, "starved", False)
