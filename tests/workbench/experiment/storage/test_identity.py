import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiments import QUICK, doubling
from workbench.experiment.storage.identity import Digester


def digest(value):
    return Digester().digest(value)


def defined(source):
    namespace = {"__name__": "__main__"}
    exec("import dataclasses, enum, functools, numba, torch\n" + source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda x: x * {}",
        "f = lambda x, k={}: x * k",
        "K = {}\nf = lambda x: x * K",
        "K = dict(block={})\ndef f(x): x[0] = K['block']",
        "def g(x): return x * {}\nf = lambda x: [g(y) for y in x]",
        "f = (lambda k: lambda x: x * k)({})",
        "f = functools.partial(torch.softmax, dim={})",
        "f = torch.nn.Softmax({})",
        "g = numba.njit(lambda x: x * {})\nf = lambda x: g(x)",
        "f = numba.njit(lambda x: x, fastmath={} == 1)",
        "class C:\n def __call__(self, x): return x * {}\nf = C()",
        "class C:\n def run(self, x): return x * self.k\nc = C(); c.k = {}; f = c.run",
        "class C:\n BLOCK = {}\nf = lambda x: x * C.BLOCK",
        "class C:\n k = property(lambda self: {})\nc = C()\nf = lambda x: x * c.k",
        "def f(x): return f(x - {})",
        "W = torch.full((2000,), {})\nf = lambda x: x * W",
        "class C:\n _block = {}\nf = lambda x: x * C._block",
        "class E(enum.Enum):\n A = {}\nf = lambda x, e=E.A: x * e.value",
        "@dataclasses.dataclass(slots=True)\nclass C:\n k: int\nc = C({})\nf = lambda x: x * c.k",
        "class M(torch.nn.Module):\n def forward(self, x): return x * {}\n"
        "f = torch.nn.Sequential(M())",
        "f = torch.no_grad()(lambda x: x * {})",
        "f = functools.lru_cache(lambda x: x * {})",
        "f = numba.vectorize(lambda x: x * {})",
        "f = numba.njit('f{}(f4)'.replace('1', '4').replace('2', '8'))(lambda x: x)",
        "T = type(int.__dict__)(dict(k=lambda x: x * {}))\nf = lambda x: T['k'](x)",
        "import contextvars\nV = contextvars.ContextVar('v')\nV.set({})\nf = lambda x: x * V.get()",
        "W = torch.ones(2)\nW.scale = {}\nf = lambda x: x * W.scale",
        "K = dict(block={})\ndef f(x):\n K.update(last=x)\n return K['block']",
        "class F(torch.autograd.Function):\n forward = staticmethod(lambda c, x: x * {})\n"
        "f = F.apply",
    ],
)
def test_an_edit_changes_the_digest_and_nothing_else_does(source):
    first, again, edited = (digest(defined(source.format(k))) for k in (1, 1, 2))
    assert first == again != edited
    assert digest(defined("\n# moved down\n" + source.format(1))) == first


@pytest.mark.parametrize(
    "source",
    [
        "seen = []\ndef f(x): seen.append(x)",
        "cache = {}\ndef f(x): cache[x] = x",
        "calls = 0\ndef f(x):\n global calls\n calls += 1",
        "class C:\n def __call__(self, x): self.last = x\nf = C()",
        "class C:\n calls = 0\n def __call__(self, x): C.calls += 1\nf = C()",
        "def f(x): import colorsys",
        "out = torch.zeros(1)\nf = lambda x: out.add_(x)",
        "f = numba.njit(lambda x: x)",
    ],
)
def test_what_a_run_itself_changes_is_no_edit(source, tmp_path):
    function = defined(source)
    experiment = doubling({"a": lambda x: (function(1), x + x)[1]})
    first = experiment.run(store=tmp_path, **QUICK)
    assert experiment.run(store=tmp_path, **QUICK).frame.equals(first.frame)


SCRIPT = """
import importlib, json, sys, warnings
import torch, triton, workbench as wb
import my_kernels
from my_kernels import triton_kernel
warnings.simplefilter("ignore")

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * FACTOR

def helper(x):
    return x * FACTOR

@torch.jit.script
def scripted(x):
    return helper(x)

def late(x):
    from late.kernels import double
    return double(x)

def launch(x):
    triton_kernel[(1,)](x)
    return x

variants = {
    "module": lambda x: my_kernels.double(x),
    "custom_op": twice,
    "torch.ops": lambda x: torch.ops.mine.twice(x),
    "jit.script": scripted,
    "compile": torch.compile(helper, backend="eager"),
    "late import": late,
    "import by name": lambda x: importlib.import_module("named").double(x),
    "triton": launch,
}
for name, function in variants.items():
    experiment = wb.Experiment(
        name, cases=wb.grid(n=CASES), inputs=lambda n: torch.randn(n), variants={"a": function},
        reference=lambda x: 2 * x,
    )
    try:
        experiment.run(store=f"runs/{name}", rounds=1, budget=0, ceilings=False)
        print(name, "ran", sep=": ")
    except ValueError as error:
        print(name, str(error).partition("continue: ")[2], sep=": ")
"""
KERNELS = """
import triton, triton.language as tl
def double(x): return x * 2
@triton.autotune([triton.Config({})], [])
@triton.jit
def triton_kernel(p):
    tl.store(p + tl.arange(0, 8), 2 * tl.load(p + tl.arange(0, 8)))
"""


@pytest.mark.slowest
def test_a_new_process_resumes_until_a_kernel_is_edited_wherever_it_lies(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "late").mkdir()
    files = {"my_kernels.py": KERNELS, "late/inner.py": "FACTOR = 2", "late/__init__.py": ""}
    files["late/kernels.py"] = "from .inner import FACTOR\ndef double(x): return x * FACTOR"
    files["named.py"] = "def double(x): return x * 2"

    def outcomes(factor="2", cases="[8]", edited=""):
        files["script.py"] = SCRIPT.replace("FACTOR", factor).replace("CASES", cases)
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace("2", "2.0") if name in edited else text)
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[4])}
        command = [sys.executable, "-B", "script.py"]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return dict(line.split(": ", 1) for line in printed.splitlines())

    assert set(outcomes().values()) == {"ran"}
    assert [name for name, why in outcomes(cases="[8, 16]").items() if why != "ran"] == []
    found = outcomes("2.0", edited=("my_kernels.py", "late/inner.py", "named.py"))
    assert [name for name, why in found.items() if "variant 'a' has changed" not in why] == [
        "late import",
        "import by name",
    ]
    assert "the module late.inner has changed" in found["late import"]
    assert "the module named has changed" in found["import by name"]


def test_a_file_that_the_code_names_and_a_module_as_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    function = defined("def f(x):\n import stale\n return stale.k(x), 'kernel.so'")
    (tmp_path / "stale.py").write_text("k = lambda x: x * 2")
    function(1)
    (tmp_path / "stale.py").write_text("k = lambda x: x * 3")
    digests = [digest(function)]
    del sys.modules["stale"]
    function(1)
    digests.append(digest(function))
    (tmp_path / "kernel.so").write_text("built again")
    assert len({*digests, digest(function)}) == 3
    del sys.modules["stale"]


@pytest.mark.slow
def test_what_is_too_large_to_read_counts_as_changed():
    vast = [[] for _ in range(100_000)]
    assert digest(vast) != digest(vast)
    doubling = functools.reduce(lambda below, _: (below, below), range(60), ())
    assert digest(doubling) != digest(doubling)
    assert digest(sys.modules) == digest(sys.modules)


def test_the_arguments_of_our_own_operations_count():
    from workbench import grid

    assert digest(functools.partial(grid, n=[1])) != digest(functools.partial(grid, n=[2]))
