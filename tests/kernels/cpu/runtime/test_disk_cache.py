"""The disk cache gives a process the code that it would have compiled, or nothing."""

import ast
import shutil

import pytest

from tests.processes import ROOT, python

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
NO_FOLDER = "import numba.core.caching as c; c.CacheImpl._locator_classes = []"


@pytest.mark.slowest
def test_the_disk_cache_serves_only_this_cpu_and_survives_damage(tmp_path):
    def first_call(**environment):
        program = FIRST_CALL.format(before="")
        return python("-c", program, NUMBA_CACHE_DIR=str(tmp_path), **environment)

    assert [first_call(), first_call()] == ["compiled", "loaded"]
    assert [first_call(NUMBA_CPU_NAME="generic"), first_call()] == ["compiled", "loaded"]
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert [first_call() for _ in range(3)] == ["compiled", "compiled", "loaded"]


def test_no_writable_cache_folder():
    assert python("-c", FIRST_CALL.format(before=NO_FOLDER)) == "compiled"


DIGESTS = """
import importlib, inspect, pkgutil
from workbench.kernels.cpu.runtime.digest import digest
digests = {}
for package in map(importlib.import_module, ("workbench.kernels.cpu", "workbench.emulator.native")):
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        for name, value in vars(importlib.import_module(found.name)).items():
            is_body = inspect.isfunction(value) and value.__code__.co_varnames[:1] == ("task",)
            if is_body or type(getattr(value, "_cache", None)).__name__ == "_SignatureCache":
                digests[found.name, name] = digest(value)
print(digests)
"""


def test_pytest_and_a_script_share_their_kernels():
    """Once the workbench is installed, pytest rewrites its modules in this process."""
    exec(DIGESTS, here := {})
    assert {"softmax_rows", "find_conflicts"} <= {name for _, name in here["digests"]}
    assert ast.literal_eval(python("-c", DIGESTS)) == here["digests"]


BODY = """
from workbench.formats.elements import ElementFormat
from workbench.kernels.cpu.simd import Pointer, inline, write
from .helper import offset

@inline
def largest(element):
    return element.largest

def fill(task: int, scratch: Pointer, out: Pointer, element: ElementFormat):
    write(out, 0, largest(element) + offset() + {})
"""
HELPER = """
from workbench.kernels.cpu.simd import compiled

OFFSET = 100

@compiled
def offset():
    return OFFSET
"""
CALL = """
import sys, pathlib, torch
from workbench import first, second
from workbench.formats.elements import E2M1
from workbench.kernels.cpu.runtime import kernel
from workbench.kernels.cpu.simd import Access
if sys.argv[1:]:
    pathlib.Path(first.__file__).write_text(sys.argv[1])
for module in (first, second):
    out, chosen = torch.zeros(1), kernel(module.fill, out=Access("float32"), element=E2M1)
    chosen.bind(tasks=1, threads=1)(out=out)
    print(int(out), "loaded" if chosen._code.cache_hits else "compiled")
"""
PLAIN = """
from workbench.kernels.cpu.runtime import cached_njit
from .helper import offset

@cached_njit()
def add(x):
    return x + offset()
"""
CALL_PLAIN = """
from workbench.plain import add
print(add(1), add(0.5), "loaded", len(add.stats.cache_hits))
"""


class Checkout:
    """A copy of the package, with two kernels of one name in modules of their own."""

    def __init__(self, root):
        self.root, self.package = root, root / "workbench"
        shutil.copytree(ROOT / "workbench", self.package, ignore=shutil.ignore_patterns("*.nb?"))
        for name, text in {
            "first": BODY.format(10),
            "second": BODY.format(20),
            "helper": HELPER,
            "plain": PLAIN,
        }.items():
            (self.package / f"{name}.py").write_text(text)

    def call(self, *arguments, program=CALL):
        environment = {"NUMBA_CACHE_DIR": str(self.root / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        return python("-c", program, *arguments, cwd=self.root, **environment).splitlines()

    def edit(self, name, old, new):
        file = self.package / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def cached_kernels(self):
        return len(list(self.root.glob("cache/**/*.nbc")))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_a_file_that_is_edited_between_import_and_call(checkout):
    assert checkout.call(BODY.format(30)) == ["116 compiled", "126 compiled"]
    assert checkout.call() == ["136 compiled", "126 loaded"]
    assert checkout.cached_kernels() == 2


@pytest.mark.slowest
def test_whatever_is_compiled_in_is_in_the_key(checkout):
    assert checkout.call() == ["116 compiled", "126 compiled"]
    checkout.edit("formats/elements.py", "float(ml_dtypes.finfo(self.dtype).max)", "7.0")
    assert checkout.call() == ["117 compiled", "127 compiled"]
    checkout.edit("helper.py", "100", "200")
    assert checkout.call() == ["217 compiled", "227 compiled"]
    checkout.edit("kernels/cpu/simd/memory.py", "full(element, value)", "full(element, -value)")
    assert checkout.call() == ["-217 compiled", "-227 compiled"]
    assert checkout.cached_kernels() == 2


@pytest.mark.slowest
def test_a_plain_numba_function_is_kept_as_safely(checkout):
    assert checkout.call(program=CALL_PLAIN) == ["101 100.5 loaded 0"]
    checkout.edit("helper.py", "100", "200")
    assert checkout.call(program=CALL_PLAIN) == ["201 200.5 loaded 0"]
    assert checkout.cached_kernels() == 2
    next(checkout.root.glob("cache/**/*.nbi")).write_bytes(b"damaged")
    assert checkout.call(program=CALL_PLAIN) == ["201 200.5 loaded 1"]
    assert checkout.call(program=CALL_PLAIN) == ["201 200.5 loaded 2"]
    assert checkout.call(program=NO_FOLDER + CALL_PLAIN) == ["201 200.5 loaded 0"]


WITH_OBJECTS = """
from functools import partial
from workbench.kernels.cpu.simd import Pointer, inline, write

class Box:
    def __init__(self, value):
        self.value = value

BOX, FIXED = Box(10), partial(int, 100)

@inline
def total(function):
    return function() + BOX.value + FIXED()

def fill(task: int, scratch: Pointer, out: Pointer, function: object):
    write(out, 0, total(function))
"""
CALL_WITH_OBJECTS = """
import torch
from workbench.objects import fill
from workbench.kernels.cpu.runtime import kernel
from workbench.kernels.cpu.simd import Access
for function in (lambda: 1, lambda: 2):
    out = torch.zeros(1)
    kernel(fill, out=Access("float32"), function=function).bind(tasks=1, threads=1)(out=out)
    print(int(out))
from workbench.kernels.cpu.runtime.digest import digest
print(digest(fill))
"""


@pytest.mark.slowest
def test_objects_that_have_no_telling_repr(checkout):
    (checkout.package / "objects.py").write_text(WITH_OBJECTS)
    *results, first = checkout.call(program=CALL_WITH_OBJECTS)
    assert results == ["111", "112"]
    checkout.edit("objects.py", "Box(10)", "Box(20)")
    second = checkout.call(program=CALL_WITH_OBJECTS)[-1]
    checkout.edit("objects.py", "int, 100", "int, 200")
    assert len({first, second, checkout.call(program=CALL_WITH_OBJECTS)[-1]}) == 3
