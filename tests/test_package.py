"""What importing the package does, and that an install holds all of it."""

import subprocess
import sys
from pathlib import Path

import workbench as wb
from tests.processes import python

ROOT = Path(__file__).parents[1]

WITHOUT_EXTRAS = """
import sys
import workbench as wb
assert not {"torch", "numba", "pandas", "matplotlib"} & set(sys.modules), "importing is lazy"

absent = "triton IPython ipywidgets papermill nbconvert nbformat gguf distributed torchao"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
from workbench.cli.main import main

x = torch.randn(32, 64)
results = wb.Experiment(
    "bare",
    cases=[{}],
    inputs=lambda: (x,),
    variants={"ours": wb.softmax, "triton": lambda x: wb.softmax(x, backend="triton")},
    reference=lambda x: x.double().softmax(-1),
).run(rounds=3, ceilings=False)
assert list(results.frame.status) == ["ok", "error"], results
assert "Triton" in results.frame.message[1]
assert wb.inspect(wb.softmax, x, target="cpu")[0].load_bits >= 128
a = wb.mx.quantize(x)
assert wb.mx.check(wb.mx.gemm(a, a), a, a).ok
assert wb.lanes.shape_cast((8,), (2, 4), (2, 2)).exact is None
assert main(["report"]) == 2
"""


def test_a_bare_checkout_works_without_triton_or_notebook_packages():
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


ON_A_GPU_HOST = """
import sys, pytest
absent = "IPython ipywidgets papermill nbconvert nbformat jupyter_client gguf gfloat torchao"
sys.modules.update(dict.fromkeys(absent.split()))
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q"]))
"""


def test_the_gpu_tests_are_collected_without_notebook_or_format_packages():
    listed = python("-c", ON_A_GPU_HOST)
    for name in ("gpu/test_softmax.py", "gpu/test_mx_gemm.py", "test_cuda.py", "dot_bit_for_bit"):
        assert name in listed
    assert "test_against_torch" not in listed


def test_every_public_name_resolves():
    for package in (wb, wb.mx, wb.lanes):
        assert all(hasattr(package, name) for name in package.__all__)
