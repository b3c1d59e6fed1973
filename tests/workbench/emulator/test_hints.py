"""What a kernel tells the compiler about its values must be true of those that it uses."""

import pytest
import torch
import triton
import triton.language as tl

from tests.findings import assert_finds, found, zeros


@triton.jit
def rows(x_ptr, out_ptr, stride, HOW: tl.constexpr):
    start, columns = tl.program_id(0) * stride, tl.arange(0, 64)
    if HOW == "offset":
        start = tl.multiple_of(start, 16)
    pointers = x_ptr + start + columns
    if HOW == "pointers":
        pointers = tl.multiple_of(pointers, 16)
    tl.store(out_ptr + tl.program_id(0) * 64 + columns, tl.load(pointers))


@pytest.mark.parametrize(
    ("how", "name", "good"), [("offset", "start", 80), ("pointers", "pointers", 68)]
)
def test_a_false_multiple(how, name, good):
    """A pointer's multiple is in bytes."""

    def launch(stride):
        rows[(2,)](zeros(256), zeros(128), stride, how)

    finding = assert_finds(found(launch, 65), "false_hint", rows, f"multiple_of({name}", "out_ptr")
    assert "tl.multiple_of(…, 16) is false in " in finding.message
    assert ("program (1, 0, 0): 65 is not" in finding.message) == (how == "offset")
    assert not found(launch, good)


@triton.jit
def gather(index_ptr, x_ptr, out_ptr, n, HOW: tl.constexpr):
    elements = tl.arange(0, 16)
    index = tl.load(index_ptr + elements)
    if HOW == "contiguous":
        index = tl.max_contiguous(index, 4)
    if HOW == "constancy":
        index = tl.max_constancy(index, 4)
    tl.store(out_ptr + elements, tl.load(x_ptr + index), elements < n)


@pytest.mark.parametrize(("how", "step"), [("contiguous", 1), ("constancy", 0)])
def test_a_false_claim_about_neighbours(how, step):
    def launch(last, used):
        index = torch.tensor([7, 0, 2, 1], device="cuda")[:, None] + step * torch.arange(4).cuda()
        index[3, 3] += last
        gather[(1,)](index, zeros(32), zeros(16), used, how)

    finding = assert_finds(found(launch, 20, 16), "false_hint", gather, f"tl.max_{how}", "out_ptr")
    assert f"element [15] of program (0, 0, 0): {21 + 3 * step} " in finding.message
    assert not found(launch, 0, 16)
    assert not found(launch, 20, 15)  # What is thrown away does no harm.


@triton.jit
def tile(x_ptr, out_ptr, m, stride):
    """The idioms of GEMMs, whose last tile wraps round, and which claim more than they need."""
    rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, 16)
    wrapped = tl.max_contiguous(tl.multiple_of(rows % m, 16), 16)
    x = tl.load(tl.multiple_of(x_ptr + wrapped[:, None] * stride + columns, (16, 16)))
    tl.store(out_ptr + rows[:, None] * 16 + columns, x, rows[:, None] < m)


def test_the_usual_hints_of_a_gemm():
    def launch(stride):
        tile[(2,)](zeros(21, stride), zeros(21, 16), 21, stride)

    assert not found(launch, 20)
    assert_finds(found(launch, 18), "false_hint", tile, "x = ", "out_ptr")


@triton.jit
def assuming(out_ptr, least):
    tl.assume(tl.program_id(0) >= least)
    tl.store(out_ptr + tl.program_id(0), 1)


def test_a_false_assumption():
    finding = assert_finds(
        found(lambda: assuming[(4,)](zeros(4), 2)), "false_hint", assuming, "tl.assume"
    )
    assert finding.count == 2
    assert not found(lambda: assuming[(4,)](zeros(4), 0))


@triton.jit
def aligned(starts_ptr, x_ptr, out_ptr):
    rows = tl.arange(0, 4)
    starts = tl.multiple_of(tl.load(starts_ptr + rows), 16)
    pointers = tl.multiple_of(x_ptr + tl.program_id(0) * 128, 512)
    tl.store(out_ptr + rows, tl.load(pointers + starts))


@pytest.mark.parametrize("step", [16, 1])
def test_allocations_are_aligned_as_on_a_card_and_loaded_values_form_no_runs(step):
    findings = found(lambda: aligned[(1,)](step * torch.arange(4).cuda(), zeros(64), zeros(4)))
    assert [(x.kind, "[1]" in x.message) for x in findings] == [("false_hint", True)] * (step == 1)
