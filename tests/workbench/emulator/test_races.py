"""Races between programs, and between the warps of one."""

import pytest
import torch
import triton
import triton.language as tl
from packaging.version import Version

import workbench as wb
from tests.findings import assert_finds, found, line_of, zeros
from workbench.codegen import interpret_cpu_launches
from workbench.emulator import EmulationError

without_the_compilers_barrier = pytest.mark.skipif(
    Version(triton.__version__).release >= (3, 9), reason="it puts a barrier before each release"
)


@triton.jit
def share(x_ptr, out_ptr, HOW: tl.constexpr, BLOCK: tl.constexpr):
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    mine, last = program * BLOCK + lanes, tl.num_programs(0) - 1
    if HOW == "add and store":
        tl.store(out_ptr + lanes, tl.load(out_ptr + lanes) + 1)
    elif HOW == "read a neighbour":
        tl.store(x_ptr + mine, tl.load(x_ptr + (mine + BLOCK) % ((last + 1) * BLOCK)) + 1)
    elif HOW == "first and last":
        tl.store(out_ptr, program + 1, (program == 0) | (program == last))
    elif HOW == "clear and add":
        if program == 0:
            tl.store(out_ptr + lanes, 0)
        tl.atomic_add(out_ptr + lanes, 1)
    elif HOW == "wide and narrow":
        tl.store(x_ptr + program, 1.0)
        tl.store(x_ptr.to(tl.pointer_type(tl.int8)) + 4 * (last - program) + 3, 7)
    elif HOW == "atomics":
        tl.atomic_add(out_ptr + lanes, 1)
    elif HOW == "same bytes":
        tl.store(out_ptr + lanes, lanes + 1)
        tl.store(x_ptr + mine, tl.load(out_ptr + lanes))
    elif HOW == "in place":
        tl.store(x_ptr + mine, tl.load(x_ptr + mine) + tl.load(out_ptr + lanes) + 1)


@pytest.mark.parametrize(("programs", "block"), [(4, 8), (20, 2**16)])  # One batch, and several.
@pytest.mark.parametrize(
    "how",
    ["add and store", "read a neighbour", "first and last", "clear and add", "wide and narrow"],
)
def test_races(how, programs, block):
    findings = found(lambda: share[(programs,)](zeros(programs, block), zeros(block), how, block))
    assert {finding.kind for finding in findings} == {"race"}


@pytest.mark.parametrize(("programs", "block"), [(4, 8), (20, 2**16)])
@pytest.mark.parametrize("how", ["atomics", "same bytes", "in place"])
def test_what_is_no_race(how, programs, block):
    assert not found(lambda: share[(programs,)](zeros(programs, block), zeros(block), how, block))


def test_a_race_between_two_of_a_million_programs_names_both():
    findings = found(lambda: share[(2**20,)](zeros(1), zeros(1), "first and last", 2))
    finding = assert_finds(findings, "race", share, "program == last", "out_ptr")
    assert finding.message.startswith(
        "program (1048575, 0, 0) stores to out_ptr[0], which program (0, 0, 0) has "
        f"stored to at line {finding.line}"
    )


@triton.jit
def last_one_sums(parts_ptr, arrived_ptr, out_ptr, ORDER: tl.constexpr, EARLY: tl.constexpr):
    program, count = tl.program_id(0), tl.num_programs(0)
    if not EARLY:
        tl.store(parts_ptr + program, program + 1.0)
    ticket = tl.atomic_add(arrived_ptr, 1, sem=ORDER)
    if EARLY:
        tl.store(parts_ptr + program, program + 1.0)
    if ticket == count - 1:
        tl.store(out_ptr, tl.sum(tl.load(parts_ptr + tl.arange(0, 256))))
        tl.store(arrived_ptr, 0)


@pytest.mark.parametrize(
    ("order", "early", "races"),
    [
        ("acq_rel", False, False),
        ("relaxed", False, True),
        ("release", False, True),
        ("acq_rel", True, True),
    ],
)
def test_a_counter_orders_only_what_comes_before_its_release(order, early, races):
    def launch():
        last_one_sums[(256,)](zeros(256), zeros(1, dtype=torch.int32), zeros(1), order, early)

    assert {finding.kind for finding in found(launch)} == ({"race"} if races else set())


@triton.jit
def locked(locks_ptr, total_ptr, locks):
    lock = locks_ptr + tl.program_id(0) % locks
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total_ptr, tl.load(total_ptr) + 1)
    tl.atomic_xchg(lock, 0)


def test_two_locks_for_one_cell():
    def launch(locks):
        locked[(8,)](zeros(2, dtype=torch.int32), zeros(1), locks)

    assert not found(launch, 1)
    assert {finding.kind for finding in found(launch, 2).errors} == {"race"}


def test_waivers_elsewhere():
    def launch(device="cpu"):
        share[(2,)](
            torch.zeros(16, device=device), torch.zeros(8, device=device), "add and store", 8
        )

    assert not found(launch, "cuda", waive=["race"])
    with interpret_cpu_launches(waive="race"):
        launch()
    with pytest.raises(EmulationError, match="race in share"), interpret_cpu_launches():
        launch()
    with pytest.raises(ValueError, match=r"waive = 'races'.*race"):
        wb.emulate(waive="races")


@triton.jit
def exchange(x_ptr, scratch_ptr, out_ptr, HOW: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    x = tl.load(x_ptr + index)
    tl.store(scratch_ptr + index, x)
    total = 0.0
    if HOW == "barrier" or (HOW == "untaken barrier" and tl.load(x_ptr) < 0):
        tl.debug_barrier()
    elif HOW == "reduction" or (HOW == "reduction in a branch" and tl.load(x_ptr) > 0):
        total = tl.sum(x)
    elif HOW == "reduction in a skipped loop":
        for _ in range(tl.load(x_ptr).to(tl.int32) - 1):
            total += tl.sum(x * total + x)
    y = tl.load(scratch_ptr + (index if HOW == "own" else SIZE - 1 - index))
    tl.store(out_ptr + index, y + total)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("how", "warps", "races"),
    [
        ("nothing", 2, True),
        ("untaken barrier", 2, True),
        ("nothing", 1, False),  # A warp's threads take each instruction together.
        ("barrier", 2, False),
        ("reduction", 2, False),  # The compiler's own barrier.
        ("reduction in a branch", 2, False),
        ("reduction in a skipped loop", 2, True),
        ("own", 2, False),
    ],
)
def test_warps_that_exchange_through_memory(target, how, warps, races):
    def launch():
        x = torch.arange(1.0, 129, device="cuda")
        exchange[(1,)](x, zeros(128), zeros(128), how, 128, num_warps=warps)

    findings = found(launch, target=target)
    if not races:
        assert not findings
        return
    finding = assert_finds(findings, "race", exchange, "y = ", "scratch_ptr")
    line = line_of(exchange, "tl.store(scratch")
    assert f"in warp 0, which it has stored to in warp 1 at line {line}, with no" in finding.message


@triton.jit
def shift_in_place(x_ptr, steps, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    index = tl.arange(0, 256)
    for _ in range(steps):
        x = tl.load(x_ptr + (index + 1) % 256)
        if BEFORE:
            tl.debug_barrier()
        tl.store(x_ptr + index, x)
        if AFTER:
            tl.debug_barrier()


@pytest.mark.parametrize(
    ("before", "after", "steps", "line"),
    [(1, 1, 3, None), (0, 1, 3, "tl.store"), (1, 0, 3, "tl.load"), (1, 0, 1, None)],
)
def test_each_barrier_of_a_loop_is_needed(before, after, steps, line):
    findings = found(
        lambda: shift_in_place[(1,)](torch.arange(256.0, device="cuda"), steps, before, after)
    )
    assert [x.line for x in findings] == ([line_of(shift_in_place, line)] if line else [])


@triton.jit
def advance(counter_ptr, out_ptr, HOW: tl.constexpr):
    """Every warp loads a copy of a small tile, and only the first one stores it."""
    counter_ptr += tl.arange(0, 32) if HOW == "small tile" else 0
    count = tl.load(counter_ptr)
    tl.store(counter_ptr, count + 1)
    if HOW == "used by all":
        tl.store(out_ptr + tl.arange(0, 256), count)
    elif HOW == "summed by all":
        tl.store(out_ptr, tl.sum(count * tl.arange(0, 256)))
    elif HOW == "decides for all" and count == 0:
        tl.store(out_ptr + tl.arange(0, 256), 1)


@pytest.mark.parametrize(
    "how", ["alone", "small tile", "used by all", "summed by all", "decides for all"]
)
def test_a_copy_that_may_be_stale_races_only_if_it_is_used(how):
    findings = found(lambda: advance[(1,)](zeros(32), zeros(256), how))
    assert [x.kind for x in findings] == ["race"] * how.endswith("all")


@triton.jit
def scatter(index_ptr, x_ptr, out_ptr):
    index = tl.arange(0, 8)
    tl.store(out_ptr + tl.load(index_ptr + index), tl.load(x_ptr + index))


@pytest.mark.parametrize(("last", "races"), [(9.0, True), (0.0, True), (3.0, False)])
def test_one_store_of_two_values_to_one_address(last, races):
    def launch():
        index = torch.tensor([0, 1, 2, 3, 4, 5, 6, 2], device="cuda")
        scatter[(1,)](index, torch.tensor([1, 2, 3, 4, 5, 6, 7, last], device="cuda"), zeros(8))

    messages = [finding.message for finding in found(launch)]
    assert (
        messages
        == ["program (0, 0, 0) stores to out_ptr[2] twice in one store, with different values"]
        * races
    )


@triton.jit
def add_tile(lock_ptr, total_ptr, BARRIER: tl.constexpr, SIZE: tl.constexpr):
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    totals = total_ptr + tl.arange(0, SIZE)
    tl.store(totals, tl.load(totals) + 1)
    if BARRIER:
        tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@without_the_compilers_barrier
@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_one_thread_releases_a_lock_for_all(target):
    def launch(barrier, size):
        add_tile[(4,)](zeros(1, dtype=torch.int32), zeros(size), barrier, size)

    findings = found(launch, False, 512, target=target)
    assert {finding.kind for finding in findings} == {"race"}
    line = line_of(add_tile, "atomic_xchg")
    assert (
        f"line {line} orders only its own warp; put tl.debug_barrier() before"
        in findings[0].message
    )
    assert not found(launch, True, 512, target=target)
    assert not found(launch, False, 32, target=target)  # That warp has stored all of it.


@triton.jit
def count_up(total_ptr, shared, SCOPE: tl.constexpr):
    tl.atomic_add(
        total_ptr + tl.program_id(0) * (1 - shared) + tl.arange(0, 256) * 0, 1, scope=SCOPE
    )


@pytest.mark.parametrize(("scope", "shared"), [("cta", 1), ("cta", 0), ("gpu", 1)])
def test_an_atomic_of_one_programs_scope(scope, shared):
    findings = found(lambda: count_up[(2,)](zeros(2), shared, scope))
    assert ['scope="cta"' in x.message for x in findings] == [True] * (scope == "cta" and shared)


@triton.jit
def hand_over(flag_ptr, data_ptr, out_ptr, VOLATILE: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(data_ptr, 1.0)
        tl.atomic_xchg(flag_ptr, 1)
    else:
        if VOLATILE:
            while tl.load(flag_ptr, volatile=True) == 0:
                pass
        else:
            while tl.atomic_add(flag_ptr, 0, sem="acquire") == 0:
                pass
        tl.store(out_ptr, tl.load(data_ptr))


def test_a_volatile_load_is_no_fence():
    def launch(volatile):
        hand_over[(2,)](zeros(1, dtype=torch.int32), zeros(1), zeros(1), volatile)

    finding = assert_finds(found(launch, True), "race", hand_over, "out_ptr, tl.load", "data_ptr")
    assert (finding.severity, "volatile" in finding.message) == ("warning", True)
    assert not found(launch, False)


def test_programs_that_all_store_the_same_table_still_need_their_barrier():
    def launch(how):
        x = torch.arange(1.0, 129, device="cuda")
        exchange[(3,)](x, zeros(128), zeros(128), how, 128)

    assert_finds(found(launch, "nothing"), "race", exchange, "y = ", "scratch_ptr")
    assert not found(launch, "barrier")


@triton.jit
def recur(states_ptr, w_ptr, steps, HOW: tl.constexpr, AHEAD: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)
    tile = rows * 64 + columns
    w = tl.load(w_ptr + tile)
    if HOW == "first tile":
        tl.store(states_ptr + (63 - rows) * 64 + columns, w)
    for step in range(steps):
        x = tl.load(states_ptr + step * 4096 + tile)
        tl.store(states_ptr + (step + AHEAD) * 4096 + tile, tl.dot(x, w).to(tl.float16))
        if HOW == "barrier":
            tl.debug_barrier()


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("how", "ahead", "said"),
    [
        ("plain", 1, "starts this load before"),
        ("first tile", 8, "no barrier between"),
        ("barrier", 1, None),  # Triton does not pipeline this loop.
        ("plain", 8, None),
    ],
)
def test_a_pipelined_load_comes_early(target, how, ahead, said):
    def launch():
        states, w = torch.randn(16, 64, 64, device="cuda"), torch.randn(64, 64, device="cuda") / 8
        recur[(1,)](states.half(), w.half(), 4, how, ahead)

    findings = found(launch, target=target)
    if said is None:
        assert not findings
    else:
        assert said in assert_finds(findings, "race", recur, "x = ", "states_ptr").message


@triton.jit
def meet(arrived_ptr, tiles_ptr, out_ptr, BARRIER: tl.constexpr, ABSENT: tl.constexpr):
    program, count, index = tl.program_id(0), tl.num_programs(0), tl.arange(0, 256)
    tl.store(tiles_ptr + program * 256 + index, 1.0)
    if BARRIER:
        tl.debug_barrier()
    tl.atomic_add(arrived_ptr, 1)
    while tl.atomic_add(arrived_ptr, 0) < count - ABSENT:
        pass
    tl.store(
        out_ptr + program * 256 + index, tl.load(tiles_ptr + (program + 1) % count * 256 + index)
    )


@pytest.mark.parametrize(
    ("barrier", "absent"),
    [(True, 0), pytest.param(False, 0, marks=without_the_compilers_barrier), (True, 1)],
)
@pytest.mark.parametrize("programs", [8, 132])
def test_a_barrier_among_programs(programs, barrier, absent):
    """A poll after the first atomic releases nothing, since nobody has to wait for it."""

    def launch():
        tiles = zeros(programs, 256)
        meet[(programs,)](zeros(1, dtype=torch.int32), tiles, tiles.clone(), barrier, absent)

    assert {x.kind for x in found(launch).errors} == ({"race"} if absent or not barrier else set())
