"""What a card would not compile or launch fails here too."""

from contextvars import copy_context

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

import workbench as wb
from tests.findings import assert_finds, found, zeros
from tests.tiles import jit
from workbench.emulator import EmulationError

GATHER = "tl.make_tensor_descriptor(x, [8, 32], [32, 1], [1, 32]).gather(tl.arange(0, 8), 0).sum()"


@pytest.mark.parametrize(
    ("target", "value", "error"),
    [
        ("sm_80", "tl.extra.cuda.gdc_wait() or 1.0", PTXASError),
        ("sm_90", GATHER, PTXASError),
        ("sm_90", "tl.load(x).to(tl.float8e4nv, fp_downcast_rounding='rtz')", RuntimeError),
        ("sm_90", "tl.load(x).to(tl.float64).to(tl.float8e4nv)", RuntimeError),
        ("sm_90", "tl.arange(0, 3).sum()", triton.CompilationError),
    ],
)
def test_tritons_own_error(target, value, error):
    kernel = jit(f"@triton.jit\ndef kernel(x):\n    tl.store(x, {value})\n")
    with pytest.raises(error) as raised:
        found(lambda: kernel[(1,)](zeros(256)), target=target)
    assert raised.value.__notes__[0].startswith(f"kernel does not compile for {target}")


def test_a_compiled_kernel_is_kept_on_disk_with_its_own_file_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    hits, files = [], []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **x: hits.append(x["cache_hit"])
    )
    for name in ("one.py", "one.py", "two.py"):
        (file := tmp_path / name).write_text(
            "@triton.jit\ndef kernel(x):\n    tl.store(x + 1, 1)\n"
        )
        names = {"triton": triton, "tl": tl, "__name__": "kernels"}
        exec(compile(file.read_text(), file, "exec"), names)
        files += [x.file for x in found(lambda kernel: kernel[(1,)](zeros(1)), names["kernel"])]
    assert hits == [False, True, False]
    assert files == [str(tmp_path / name) for name in ("one.py", "one.py", "two.py")]


@triton.jit
def meet(arrived_ptr, x_ptr):
    """Its product needs so much shared memory that a multiprocessor holds one program."""
    rows, columns = tl.arange(0, 256)[:, None], tl.arange(0, 256)
    if tl.program_id(0) < 0:
        x = tl.load(x_ptr + rows * 256 + columns)
        tl.store(x_ptr + rows * 256 + columns, tl.dot(x, x))
    tl.atomic_add(arrived_ptr, 1)
    while tl.atomic_add(arrived_ptr, 0) < tl.num_programs(0):
        pass


def test_a_barrier_among_more_programs_than_fit():
    def launch(programs, **options):
        x = zeros(256, 256, dtype=torch.int8)
        meet[(programs,)](zeros(1, dtype=torch.int32), x, num_warps=16, **options)

    assert not found(launch, 132)
    with pytest.raises(EmulationError, match=r"waits for ever.*fill the GPU"):
        found(launch, 133)
    with wb.emulate() as gpu, pytest.raises(EmulationError):
        launch(133, launch_cooperative_grid=True)
    assert "cooperative grid of 133 is past the 132" in gpu.findings[0].message


@triton.jit
def write_tile(out_ptr, row):
    target = tl.make_tensor_descriptor(out_ptr, [12, 8], [8, 1], [8, 8])
    target.store([row, 0], target.load([row, 0]) + 1)


@pytest.mark.parametrize("row", [-8, -4, 0, 8, 16])
def test_a_descriptor_stores_at_no_negative_offset(row):
    def launch():
        triton.set_allocator(lambda size, *_: zeros(size, dtype=torch.int8))
        write_tile[(1,)](zeros(12, 8), row)

    findings = copy_context().run(found, launch)  # The allocator is a context variable.
    if row < 0:
        assert_finds(findings, "undefined", write_tile, "target.store", "out_ptr")
    else:
        assert not findings
