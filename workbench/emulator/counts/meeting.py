"""Follow programs that meet through memory, when memory keeps nothing that they write.

A program that takes a ticket from a shared counter gets the one that it would if programs took
them in order. A loop that polls runs once, which is the least that it can cost.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from workbench.emulator.executor.dataflow import reachable
from workbench.emulator.executor.flow import BasicBlock, Step
from workbench.emulator.executor.kernel import Kernel
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.state import Batch
from workbench.emulator.native import access as loops

Sources = Mapping[int, list[int]]


class Poll(NamedTuple):
    """A `while` loop that atomics or volatile loads end. Its blocks are given by their order."""

    sites: list[Site]
    test: int
    last: int


def tickets(kernel: Kernel, sources: Sources) -> list[Site]:
    """The atomic additions of integers to one address that is the same for all programs."""
    operations = [*kernel.module.named("tt.get_program_id"), *kernel.sites]
    varying = {result for op in operations for result in op.results}
    return [
        site
        for op, site in kernel.sites.items()
        if op.attributes.get("atomic_rmw_op") == str(loops.ADD)
        and not site.tile
        and varying.isdisjoint(reachable(op.operands[:2], sources))
    ]


def take_ticket(step: Step) -> Step:
    def take(batch: Batch, pointer: Array, amount: Array, *mask: Array) -> Array:
        return (batch.programs * amount).astype(amount.dtype)

    return Step(take, step.operands, step.results, effect=True, op=step.op)


def polls(kernel: Kernel, sources: Sources) -> Iterator[Poll]:
    blocks = kernel.function.blocks
    signals = [site for site in kernel.sites.values() if site.writes or site.is_volatile]
    for last in blocks:
        for top, _, watch in last.edges:
            body = blocks[top.order : last.order + 1]
            inside = {step.op for block in body for step in block.steps}
            deciding = reachable(watch.values, sources) if watch else set()
            if sites := [x for x in signals if x.op in inside and deciding & {*x.op.results}]:
                test = next(x for x in body if _leaves(x, last))
                yield Poll(sites, test.order, last.order)


def run_once(poll: Poll, blocks: list[BasicBlock]) -> None:
    """Add steps to these copies of the kernel's blocks, which end the loop at its second test."""
    been_round: set[int] = set()

    def goes_on(batch: Batch, condition: Array) -> Array:
        programs = batch.programs.tolist()
        is_first = np.array([program not in been_round for program in programs])
        been_round.difference_update(programs)
        return np.where(is_first, condition, False)

    def note(batch: Batch) -> None:
        been_round.update(batch.programs.tolist())

    test = blocks[poll.test]
    assert test.condition is not None
    test.steps.append(Step(goes_on, [test.condition], [test.condition], effect=True))
    blocks[poll.last].steps.append(Step(note, [], [], effect=True))


def _leaves(block: BasicBlock, last: BasicBlock) -> bool:
    return block.condition is not None and block.edges[1].target.order > last.order
