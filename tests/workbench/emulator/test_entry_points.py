"""The emulator through an experiment, the command and pytest."""

import subprocess
import sys

import pytest
import torch

import workbench as wb
from workbench.cli.main import main

KERNEL = """
import torch, triton, triton.language as tl

assert torch.cuda.is_available()

@triton.jit
def kernel(x_ptr, out_ptr, n, limit):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n, 0) * 2, index < limit)

def double(x, overrun=0):
    assert x.is_cuda
    out = torch.empty(len(x), device="cuda")
    kernel[(triton.cdiv(len(x), 64),)](x, out, len(x), len(x) + overrun)
    return out
"""


@pytest.fixture
def double(tmp_path):
    (tmp_path / "doubling.py").write_text(KERNEL)
    names = {"__name__": "__main__"}
    with wb.emulate():
        exec(compile(KERNEL, tmp_path / "doubling.py", "exec"), names)
    return names["double"]


def experiment(double, **options):
    return wb.Experiment(
        "double",
        cases=[{"n": 100}],
        inputs=lambda n: torch.randn(n, device="cuda"),
        variants={"right": double, "overrun": lambda x: double(x, 1), "torch": lambda x: x * 2},
        reference=lambda x: x.double() * torch.tensor(2, device=x.device),
        **options,
    )


@pytest.mark.parametrize("isolate", [False, True])
def test_an_experiment_with_a_target(double, isolate):
    frame = experiment(double, target="gfx942", inspect=True).run(isolate=isolate).frame
    assert frame.status.tolist() == ["untimed", "wrong", "untimed"]
    assert ":9: out_of_bounds in kernel" in frame.message[1]
    assert frame.seconds.isna().all()
    assert frame.load_bits[0] == 32


def test_an_experiment_inside_a_block_times_nothing(double):
    with wb.emulate():
        frame = experiment(double).run().frame
    assert frame.status.tolist() == ["untimed", "wrong", "untimed"]


def test_a_store_is_not_resumed_for_another_target(double, tmp_path):
    experiment(double, target="sm_90").run(store=tmp_path / "store")
    with pytest.raises(ValueError, match="target has changed"):
        experiment(double, target="gfx950").run(store=tmp_path / "store")
    with pytest.raises(ValueError, match="target = 'h100'"):
        experiment(double, target="h100")


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("double(x)", 0, "Emulated gfx950: 1 launch, no findings."),
        ("double(x, 1); sys.exit(0)", 1, "script.py:9: out_of_bounds"),
        ("sys.exit(3)", 3, "0 launches"),
        ("sys.exit('gave up')", 1, "gave up"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("named", [["script.py"], ["-m", "script"]])
def test_the_command(tmp_path, monkeypatch, capsys, named, ending, status, said):
    start = "import sys; print(__name__, sys.argv[1:]); x = torch.ones(9).cuda()"
    (tmp_path / "script.py").write_text(f"{KERNEL}\n{start}\n{ending}\n")
    monkeypatch.chdir(tmp_path)
    assert main(["emulate", "--target", "gfx950", *named, "--target", "-m", "-h"]) == status
    printed = capsys.readouterr()
    assert printed.out == "__main__ ['--target', '-m', '-h']\n"
    assert said in printed.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name a script"),
        (["absent.py"], "no file absent.py"),
        (["-m", "absent"], "no module absent"),
        (["--programs", "0", "-m", "this"], "--programs = 0"),
    ],
)
def test_wrong_commands(capsys, words, said):
    assert main(["emulate", *words]) == 2
    assert said in capsys.readouterr().err


def run_pytest(folder, *words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_finding_fails_its_test_alone(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.is_available()")
    tests = "".join(
        f"\ndef test_{n}():\n    assert double(torch.ones(9).cuda(), {n % 2}).sum() == 18\n"
        for n in range(3)
    )
    (tmp_path / "test_it.py").write_text(KERNEL + tests)
    printed = run_pytest(tmp_path, "--emulate", "sm_90").stdout
    assert "1 failed, 2 passed" in printed
    assert "FAILED test_it.py::test_1" in printed
    assert "test_it.py:9: out_of_bounds" in printed
    assert "target = 'h100'" in run_pytest(tmp_path, "--emulate", "h100").stderr


def test_the_plugin_imports_nothing_without_its_flag(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    ours = {name for name in sys.modules if name.startswith(('workbench', 'torch'))}\n"
        "    assert ours == {'workbench', 'workbench.pytest_plugin'}\n"
    )
    assert "1 passed" in run_pytest(tmp_path).stdout
