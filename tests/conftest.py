import gc
import os
import re
import signal

import matplotlib
import pytest
import torch
from hypothesis import settings

gc.set_threshold(100_000)  # At the default, collecting takes a seventh of the time of compiling.
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, as would the children of the tests that send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """A GPU host may lack what the other tests import."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        text = collection_path.read_text("utf-8")
        return not re.search(r"mark\.(needs_)?gpu|any_gpu", text) or None
    return None


def pytest_itemcollected(item):
    if item.get_closest_marker("needs_gpu"):
        item.add_marker("gpu")
    if item.get_closest_marker("slowest") and not os.environ.get("WORKBENCH_SLOW_TESTS"):
        item.add_marker(
            pytest.mark.skip("among the slowest; set WORKBENCH_SLOW_TESTS=1, as CI does")
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def private_ceilings(tmp_path_factory):
    """Ceilings that were measured beside other tests must not reach the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_a_core():
    """Tests run side by side, which must not put `busy machine` on their rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.experiment.timing.calibration_loop._seconds_waited", float)
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_weights():
    """A layer of distilgpt2, and its description."""
    from workbench.studies import quantize_model as study

    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(study.MODEL, "model.safetensors"), timeout=10)
    except Exception as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    return study.read_weights()
