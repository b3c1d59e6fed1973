"""The kernels away from their usual home: other CPUs, other threads, a fork, no cache folder."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.softmax_cases import assert_softmax
from workbench.kernels.cpu.runtime import threads

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_kernel_tests_on_a_generic_cpu_with_one_thread():
    files = [HERE / name for name in ("softmax", "codec", "gemm_mxfp4")]
    # There the fast GEMM is the portable one.
    wanted = "not portable and not slow and not 512_bit and not torchao"
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", wanted]
    assert " passed" in python(
        "-m", "pytest", *options, *files, NUMBA_CPU_NAME="generic", OMP_NUM_THREADS="1"
    )


@pytest.fixture
def work():
    """Large enough for every kernel to use its threads."""
    x = torch.randn(300, 1024)
    a = wb.mx.quantize(x)
    softmax, product = wb.softmax(x), wb.mx.gemm(a, a).numpy()
    assert_softmax(softmax, x)

    def gives_the_same(_=None):
        again = wb.mx.quantize(x)
        same_softmax = (wb.softmax(x).numpy() == softmax.numpy()).all()
        return same_softmax and (wb.mx.gemm(again, again).numpy() == product).all()

    return gives_the_same


def test_several_python_threads_at_once(work):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(12)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_answer(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(not work())))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_torch_without_openmp(work, monkeypatch):
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert work()


FIRST_CALL = """
import sys, torch
sys.modules["triton"] = None
torch.set_num_threads(1)
import workbench as wb
assert "numba" not in sys.modules
import numba.core.event
{before}
x = torch.randn(64, 1024)
with numba.core.event.install_recorder("numba:run_pass") as passes:
    assert torch.allclose(wb.softmax(x), x.softmax(-1))
assert torch.get_num_threads() == 1
print("compiled" if passes.buffer else "loaded")
"""


def test_the_disk_cache_serves_only_this_cpu_and_survives_damage(tmp_path):
    def first_call(**environment):
        program = FIRST_CALL.format(before="")
        return python("-c", program, NUMBA_CACHE_DIR=str(tmp_path), **environment).strip()

    assert [first_call(), first_call()] == ["compiled", "loaded"]
    assert first_call(NUMBA_CPU_NAME="generic") == "compiled"
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert first_call() == "compiled"


def test_no_writable_cache_folder():
    before = "import numba.core.caching as c; c.CacheImpl._locator_classes = []"
    assert python("-c", FIRST_CALL.format(before=before)).strip() == "compiled"
