"""Programs that take different ways, and programs that wait for each other."""

import re

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from workbench.emulator import EmulationError

pytestmark = pytest.mark.usefixtures("cuda_by_default")
POLL = tl.constexpr(getattr(tl, "atomic_poll", None))


def line_of(kernel, text):
    lines = enumerate(kernel.raw_src, kernel.starting_line_number)
    return re.escape(f"{__file__}:{next(number for number, line in lines if text in line)}: ")


@triton.jit(noinline=True)
def collatz_step(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def wander(starts_ptr, out_ptr):
    program = tl.program_id(0)
    n = tl.load(starts_ptr + program)
    if n % 7 == 0:
        return
    total = tl.zeros((4,), tl.int64)
    while n != 1:
        n = collatz_step(n)
        for i in range(n % 5, 0, -2):
            if i == program % 3:
                total += tl.arange(0, 4) * i
            elif n > 100:
                total -= 1
    tl.store(out_ptr + program * 4 + tl.arange(0, 4), total)


def wander_plainly(program, n):
    if n % 7 == 0:
        return [99] * 4
    total = [0] * 4
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        for i in range(n % 5, 0, -2):
            if i == program % 3:
                total = [value + lane * i for lane, value in enumerate(total)]
            elif n > 100:
                total = [value - 1 for value in total]
    return total


def test_branches_loops_calls_and_returns_that_differ_between_programs():
    starts, out = torch.randint(1, 500, (300,)), torch.full((300, 4), 99)
    wander[(300,)](starts, out)
    assert out.tolist() == [wander_plainly(*pair) for pair in enumerate(starts.tolist())]


@triton.jit
def coordinates(out_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out_ptr + place, 100 * z + 10 * y + x + 1000 * tl.num_programs(2))


def test_a_grid_of_three_axes_and_an_empty_one():
    out = torch.zeros(2, 3, 4, dtype=torch.int32)
    coordinates[0, 3](out)
    assert not out.any()
    coordinates[lambda meta: [4, 3, 2, 1]](out)  # Triton ignores a fourth size.
    z, y, x = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert torch.equal(out, 2000 + 100 * z + 10 * y + x)


@pytest.mark.parametrize(
    ("grid", "error"), [((-1,), ValueError), ((2.0,), TypeError), (4, TypeError)]
)
def test_a_bad_grid(grid, error):
    with pytest.raises(error, match="grid = "):
        coordinates[grid](torch.zeros(4))


@triton.jit
def add_under_lock(x_ptr, total_ptr, lock_ptr, RELEASE: tl.constexpr = True):
    group, columns = tl.program_id(0) % 3, tl.arange(0, 256)
    x = tl.load(x_ptr + tl.program_id(0) * 256 + columns)
    while tl.atomic_cas(lock_ptr + group, 0, 1) == 1:
        pass
    totals = total_ptr + group * 256 + columns
    tl.store(totals, tl.load(totals) + x)
    tl.debug_barrier()
    if RELEASE:
        tl.atomic_xchg(lock_ptr + group, 0)


def test_a_lock_loses_no_update():
    x, total = torch.randint(0, 99, (600, 256)), torch.zeros(3, 256, dtype=torch.int64)
    add_under_lock[(600,)](x, total, torch.zeros(3, dtype=torch.int32))
    assert torch.equal(total, x.view(200, 3, 256).sum(0))


@triton.jit
def pass_backwards(sums_ptr, flags_ptr, HOW: tl.constexpr, BLOCK: tl.constexpr):
    """Each program waits for the next, which a large BLOCK puts in a later batch."""
    program, total = tl.program_id(0), tl.sum(tl.arange(0, BLOCK) == 0)
    if program + 1 < tl.num_programs(0):
        tries = 0
        if HOW == "counting":
            while tl.load(flags_ptr + program + 1, volatile=True) == 0:
                tries += 1
        elif HOW == "bounded":
            while (tl.atomic_add(flags_ptr + program + 1, 0) == 0) & (tries < 2**30):
                tries += 1
        else:
            POLL(flags_ptr + program + 1, 1)
        total += tl.load(sums_ptr + program + 1) + (tries < 0)
    tl.store(sums_ptr + program, total)
    tl.atomic_xchg(flags_ptr + program, 1)


@pytest.mark.parametrize("block", [2, 2**15])
@pytest.mark.parametrize("how", ["counting", "bounded", "poll"])
def test_a_program_may_wait_for_a_later_one(how, block):
    if how == "poll" and not hasattr(tl, "atomic_poll"):
        pytest.skip("tl.atomic_poll is newer than this Triton")
    sums, flags = torch.zeros(2, 20, dtype=torch.int32)
    pass_backwards[(20,)](sums, flags, how, block)
    assert sums.tolist() == list(range(20, 0, -1))


@triton.jit
def barriers(arrived_ptr, values_ptr, rounds):
    program, count = tl.program_id(0), tl.num_programs(0)
    for turn in range(rounds):
        neighbour = tl.load(values_ptr + turn * count + (program + 1) % count)
        tl.store(values_ptr + (turn + 1) * count + program, neighbour)
        tl.atomic_add(arrived_ptr, 1)
        while tl.atomic_add(arrived_ptr, 0) < (turn + 1) * count:
            pass


@pytest.mark.slow
def test_a_grid_wide_barrier_needs_every_program_to_be_resident():
    values = torch.arange(100).repeat(6, 1)
    barriers[(100,)](torch.zeros(1, dtype=torch.int32), values, 5)
    assert torch.equal(values[-1], torch.arange(100).roll(-5))

    with pytest.raises(EmulationError, match=line_of(barriers, "while") + ".*fill the GPU"):
        barriers[(5000,)](torch.zeros(1, dtype=torch.int32), torch.zeros(6, 5000), 5)


def test_a_lock_that_is_never_released():
    x, lock = torch.zeros(6, 256), torch.zeros(3, dtype=torch.int32)
    message = (
        line_of(add_under_lock, "while") + r"in add_under_lock, program \(3, 0, 0\) waits for ever"
    )
    with pytest.raises(EmulationError, match=message):
        add_under_lock[(6,)](x, x, lock, False)


@triton.jit
def stride_through(out_ptr, n, step, WHILE: tl.constexpr):
    if WHILE:
        i = 0
        while i < n:
            tl.atomic_add(out_ptr, 1)
            i += step
    else:
        for _ in range(0, n, step):
            tl.atomic_add(out_ptr, 1)


@pytest.mark.parametrize("loop", ["while", "for"])
def test_a_loop_that_stands_still(loop):
    with pytest.raises(EmulationError, match=line_of(stride_through, f"{loop} ") + ".*for ever"):
        stride_through[(2,)](torch.zeros(1, dtype=torch.int32), 5, 0, loop == "while")


def test_a_long_loop_is_not_taken_for_a_wait():
    out = torch.zeros(1, dtype=torch.int32)
    stride_through[(2,)](out, 24_000, 2, True)
    assert out.item() == 24_000


def test_a_sample_may_wait_for_programs_that_were_left_out():
    sums, flags = torch.zeros(2, 20, dtype=torch.int32)
    with (
        wb.emulate(programs=3) as gpu,
        pytest.warns(UserWarning, match="What follows is unchecked"),
    ):
        pass_backwards[(20,)](sums, flags, "counting", 2)
    assert (sums[-1], gpu.whole, gpu.launches.programs_run[0]) == (1, False, 1)


@triton.jit
def talk(x_ptr):
    x = tl.load(x_ptr + tl.program_id(0) * 2 + tl.arange(0, 2))
    tl.device_print('"x" 100%', x)
    tl.device_assert(x < 3, "x is too large")


def test_prints_and_assertions(capsys):
    x = torch.arange(4.0).bfloat16()
    talk[(2,)](x)  # As on a GPU, assertions need `debug`.
    assert capsys.readouterr().out.splitlines()[-1] == 'pid (1, 0, 0) idx (1) "x" 100%: 3.000000'
    message = line_of(talk, "assert") + r".*program \(1, 0, 0\), element \[1\]: x is too large"
    with pytest.raises(EmulationError, match=message):
        talk[(2,)](x, debug=True)


@triton.jit
def wait_oddly(flags_ptr, order_ptr, HOW: tl.constexpr):
    program = tl.program_id(0)
    if HOW == "for all before":
        ready = 0
        while ready < program:
            ready = 0
            for other in range(program):
                ready += tl.load(flags_ptr + other, volatile=True)
    elif HOW == "by adding":
        while tl.atomic_add(flags_ptr, 1) != 0:
            pass
    elif program > 0:
        while tl.atomic_add(flags_ptr, 0) == 0:
            if program == 1:
                tl.atomic_add(order_ptr + 1, 1)
    tl.atomic_add(order_ptr, 1)
    if HOW == "by adding":
        tl.atomic_xchg(flags_ptr, 0)
    else:
        tl.atomic_xchg(flags_ptr + program, 1)


@pytest.mark.parametrize("how", ["for all before", "by adding", "with a branch"])
def test_waits_that_branch_or_see_ever_new_values(how):
    flags, order = torch.zeros(2, 6, dtype=torch.int32)
    wait_oddly[(6,)](flags, order, how)
    assert order[0] == 6


@triton.jit
def end_through_memory(done_ptr, n):
    turns = 0
    while tl.load(done_ptr) == 0:
        turns += 1
        tl.store(done_ptr, tl.where(turns < n, 0, turns))


def test_a_loop_that_stores_its_own_end():
    done = torch.zeros(1, dtype=torch.int32)
    end_through_memory[(1,)](done, 12_000)
    assert done.item() == 12_000


@triton.jit
def count_up(out_ptr):
    tl.store(out_ptr + tl.program_id(0) * 8 + tl.arange(0, 8), tl.cumsum(tl.arange(0, 8)))


def test_a_combiner_that_asserts():
    out = torch.zeros(3, 8, dtype=torch.int32)
    count_up[(3,)](out, debug=True)  # Each addition then checks for overflow.
    assert (out == torch.arange(8).cumsum(0)).all()
