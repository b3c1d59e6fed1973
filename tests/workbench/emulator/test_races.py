"""Races between programs."""

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import assert_finds, found, zeros
from workbench.codegen import interpret_cpu_launches
from workbench.emulator import EmulationError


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


@pytest.mark.parametrize(("programs", "block"), [(4, 8), (6, 2**16)])  # One batch, and several.
@pytest.mark.parametrize(
    "how",
    ["add and store", "read a neighbour", "first and last", "clear and add", "wide and narrow"],
)
def test_races(how, programs, block):
    findings = found(lambda: share[(programs,)](zeros(programs, block), zeros(block), how, block))
    assert {finding.kind for finding in findings} == {"race"}


@pytest.mark.parametrize(("programs", "block"), [(4, 8), (6, 2**16)])
@pytest.mark.parametrize("how", ["atomics", "same bytes", "in place"])
def test_what_is_no_race(how, programs, block):
    assert not found(lambda: share[(programs,)](zeros(programs, block), zeros(block), how, block))


def test_a_race_between_two_of_a_million_programs_names_both():
    findings = found(lambda: share[(2**20,)](zeros(1), zeros(1), "first and last", 2))
    finding = assert_finds(findings, "race", share, "program == last", "out_ptr")
    assert finding.message.startswith(
        "program (1048575, 0, 0) stores to out_ptr[0], which program (0, 0, 0)"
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
    def launch():
        share[(2,)](torch.zeros(16), torch.zeros(8), "add and store", 8)

    assert not found(launch, waive=["race"])
    with interpret_cpu_launches(waive="race"):
        launch()
    with pytest.raises(EmulationError, match="race in share"), interpret_cpu_launches():
        launch()
    with pytest.raises(ValueError, match=r"waive = 'races'.*race"):
        wb.emulate(waive="races")
