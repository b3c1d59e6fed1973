"""A result must not depend on an order that the card is free to choose."""

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import found, zeros
from workbench.emulator.device import VirtualGpu


@triton.jit
def later(a, b):
    return b


@triton.jit
def larger(a, b):
    return tl.where(a > b, a, b)


@triton.jit
def combine(x_ptr, counter_ptr, out_ptr, HOW: tl.constexpr):
    program, elements = tl.program_id(0), tl.arange(0, 64)
    x = tl.load(x_ptr + program * 64 + elements)
    if HOW == "no grid barrier":
        tl.atomic_add(counter_ptr, tl.sum(x))
        tl.store(out_ptr + program, tl.atomic_add(counter_ptr, 0))
    elif HOW == "tickets":
        tl.store(out_ptr + tl.atomic_add(counter_ptr, 1), tl.sum(x))
    elif HOW == "tickets in a tile":
        tickets = tl.atomic_add(counter_ptr + program + elements * 0, 1)
        tl.store(out_ptr + program * 64 + tickets, x)
    elif HOW == "last exchange":
        tl.atomic_xchg(out_ptr, program)
    elif HOW == "combiner":
        tl.store(out_ptr + program, tl.reduce(x, 0, later))
    elif HOW == "cat":
        tl.store(out_ptr + program * 128 + tl.arange(0, 128), tl.cat(x, -x, can_reorder=True))
    elif HOW == "tickets for work":
        ticket = tl.atomic_add(counter_ptr, 1)
        tl.store(out_ptr + ticket, tl.load(x_ptr + ticket))
    elif HOW == "commuting combiner":
        tl.store(out_ptr + program, tl.reduce(x, 0, larger) + tl.argmax(x // 8, 0))
    elif HOW == "sums":
        tl.atomic_add(out_ptr + elements, x + tl.sum(x) + tl.max(x))


def launch(how):
    x, out = torch.arange(512, dtype=torch.int32, device="cuda"), zeros(1024, dtype=torch.int32)
    combine[(8,)](x, zeros(8, dtype=torch.int32), out, how)
    return out


@pytest.mark.parametrize(
    "how", ["no grid barrier", "tickets", "tickets in a tile", "last exchange", "combiner", "cat"]
)
def test_another_order_gives_another_result(how):
    (finding,) = found(launch, how)
    assert (finding.kind, finding.severity) == ("order_dependent", "warning")
    assert finding.argument == "out_ptr"


@pytest.mark.parametrize(
    ("how", "runs"), [("tickets for work", 2), ("commuting combiner", 2), ("sums", 1)]
)
def test_only_a_launch_whose_order_could_matter_runs_twice(how, runs, monkeypatch):
    calls, execute = [], VirtualGpu.execute
    monkeypatch.setattr(VirtualGpu, "execute", lambda *args: calls.append(1) or execute(*args))
    assert not found(launch, how)
    assert len(calls) == runs


def test_the_first_order_gives_the_result_and_a_seed_repeats_the_second():
    with wb.emulate():
        assert launch("tickets")[:8].tolist() == torch.arange(512).view(8, 64).sum(1).tolist()
    messages = [found(launch, "combiner", seed=seed)[0].message for seed in (1, 1, 2)]
    assert messages[0] == messages[1] != messages[2]


@triton.jit
def append(count_ptr, cache_ptr):
    slot = cache_ptr + tl.atomic_add(count_ptr, 1) * 2**24
    tl.store(slot, tl.load(slot) + tl.program_id(0) + 1)


def test_a_large_cache_is_put_back_after_the_second_order():
    with wb.emulate() as gpu:
        cache = zeros(4, 2**24)
        append[(3,)](zeros(1, dtype=torch.int32), cache[1:])
        assert (cache[:, 0].tolist(), cache.sum().item()) == ([0, 1, 2, 3], 6)
    assert "changes cache_ptr[0] from 1 to " in gpu.findings[0].message
