"""The kernels among other threads, and in a forked child."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.processes import python
from tests.softmax_cases import assert_softmax
from workbench.kernels.cpu.runtime import threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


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


def test_a_torch_without_openmp(work, monkeypatch):
    monkeypatch.setattr(threads, "openmp", lambda: None)
    assert work()


SMALL_THEN_LARGE = """
import os, torch, workbench as wb
torch.set_num_threads(8)
small, large, seen = torch.randn(32, 1024), torch.ones(1 << 20), []
for _ in range(10):
    assert torch.allclose(wb.softmax(small), small.softmax(-1))
    large.add_(1)
    seen.append(set(os.listdir("/proc/self/task")))
print(len(set.union(*seen) - seen[0]))
"""


@linux_only
def test_a_small_launch_leaves_torchs_team_standing():
    assert python("-c", SMALL_THEN_LARGE) == "0"


# Every tensor is large enough for torch to give it to the team, which the parent has started.
FORK = """
import os, pickle, signal, sys, torch, workbench as wb
torch.set_num_threads(2)
x = torch.randn(4000, 96).exp()
data = torch.randint(0, 256, (4000, 25), dtype=torch.uint8)

def answers():
    a, k48 = wb.mx.quantize(x), wb.mx.quantize(x[:, :48], 16)
    odd = wb.mx.MXTensor(data, None, shape=(4000, 49))
    swizzled = wb.mx.swizzle_scales(data, "nvidia")
    stored = wb.mx.MXTensor.from_column_major(data, None, (4000, 50), k_fastest=False)
    results = {
        "swizzled": wb.mx.unswizzle_scales(swizzled, "nvidia", data.shape),
        "column major": stored.data,
        "picked rows": a[list(range(4000))].data,
        "check": wb.mx.check(x[:, :50], a, a[:50]).errors,
        "softmax": wb.softmax(x),
        "strided quantize": k48.data,
        "odd dequantize": odd.dequantize(),
        "plain": wb.mx.gemm(a, a[:50]),
        "bias": wb.mx.gemm(a, a[:50], bias=1, activation="relu", out_dtype=torch.float16),
        "K = 48": wb.mx.gemm(k48, k48[:50]),
        "odd K": wb.mx.gemm(odd, odd[:50]),
        "strided": wb.mx.gemm(a[::2], a[:50]),
        "slow": wb.mx.gemm(a, a[:20], method="slow"),
    }
    assert torch.get_num_threads() == 2
    return {name: result.numpy().tobytes() for name, result in results.items()}

if sys.argv[1] == "after a call":
    answers()
else:
    assert "numba" not in sys.modules
reader, writer = os.pipe()
if not os.fork():
    signal.alarm(300)  # ends a hang
    with open(writer, "wb") as pipe:
        pickle.dump(answers(), pipe)
    os._exit(0)
os.close(writer)
theirs = pickle.load(open(reader, "rb"))
print([name for name, ours in answers().items() if theirs[name] != ours])
"""


@linux_only
@pytest.mark.parametrize("when", ["before any call", "after a call"])
def test_a_forked_child_gets_the_same_answers(when):
    assert python("-c", FORK, when) == "[]"
