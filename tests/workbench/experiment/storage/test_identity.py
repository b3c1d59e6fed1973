import functools
import sys

import pytest

from workbench.experiment.storage.identity import digest


def defined(source):
    namespace = {"__name__": "__main__"}
    exec("import functools, numba, torch\n" + source, namespace)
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
        "W = torch.randn({})\nf = lambda x: x * W",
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
def test_running_a_function_does_not_change_its_digest(source):
    function = defined(source)
    before = digest(function)
    function(1)
    assert digest(function) == before


def test_an_edit_in_the_users_own_module_is_seen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = set()
    for factor in (1, 2):
        (tmp_path / "my_kernels.py").write_text(f"def kernel(x): return x * {factor}")
        digests.add(digest(defined("import my_kernels\nf = lambda x: my_kernels.kernel(x)")))
        del sys.modules["my_kernels"]
    assert len(digests) == 2


def test_a_module_that_a_function_imports_when_it_runs_counts(tmp_path, monkeypatch):
    (tmp_path / "late_kernels.py").write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)
    function = defined("def f(x):\n from late_kernels import FACTOR\n return x * FACTOR")
    before = digest(function)
    function(1)
    assert digest(function) == before
    (tmp_path / "late_kernels.py").write_text("FACTOR = 2")
    assert digest(function) != before


def test_the_arguments_of_our_own_operations_count():
    from workbench import grid

    assert digest(functools.partial(grid, n=[1])) != digest(functools.partial(grid, n=[2]))
