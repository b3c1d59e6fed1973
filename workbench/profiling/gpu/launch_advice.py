"""Advice on the size of a launch and of its tiles: idle multiprocessors, masks and spills."""

import math
from collections.abc import Iterator

from workbench.emulator.counts.bounds import L1_BYTES_A_CYCLE
from workbench.emulator.ir import Operation
from workbench.lanes.shapes import counted
from workbench.profiling.advice import Advice
from workbench.profiling.gpu.accesses import Access
from workbench.profiling.gpu.costs import DOTS, Costs
from workbench.profiling.gpu.culprits import constants_equal_to
from workbench.profiling.gpu.lines import tile_of
from workbench.triton_support.recompiling import Change

_FULL_ENOUGH = 0.6
_SHORTEST_US = 0.5  # To split a shorter program saves less than a launch costs.
_MASKED, _MASKED_IN_A_DOT = 0.5, 0.4  # A block that is a power of two may leave up to half.
_SMALLEST_DOT = 16
_FEW_SPILLS = 0.1  # Of the bytes of a thread's registers.


def on_filling(costs: Costs) -> Iterator[Advice]:
    programs, count = costs.counted.programs, costs.target.multiprocessors
    waves = math.ceil(programs / count)
    fill = programs / (waves * count)
    moved = sum(access.cycles - access.wasted_cycles for access in costs.accesses)
    cycles = max(costs.arithmetic_cycles(), moved)
    if fill > _FULL_ENOUGH or cycles / programs / costs.target.clock_mhz < _SHORTEST_US:
        return
    opening = f"The launch has {counted(programs, 'program')} for {count} multiprocessors"
    if waves == 1:
        message = f"{opening}, so {1 - fill:.0%} of them are idle. Use smaller tiles"
        loops = [x for x in costs.graph.module.named("scf.for", "scf.while") if costs.iterations(x)]
        if loop := max(loops, key=costs.iterations, default=None):
            line = loop.location.line
            message += f", or split the loop at line {line} among programs, if it only adds up"
    elif costs.bound.limited_by == "waves":
        message = (
            f"{opening}, so its last wave has {programs % count}. Choose tiles that give at most "
            f"{(waves - 1) * count} programs, or many more"
        )
    else:
        return
    module = costs.graph.module
    first = (*module.named("tt.get_program_id"), module.entry)[0]
    location = (first.location, *first.callers)[-1]
    yield costs.advice("underfilled", location, f"{message}.", cycles * (1 - fill))


def on_masks(costs: Costs) -> Iterator[Advice]:
    if costs.counted.unknown:  # Lengths that were taken as 0 would mask everything.
        return
    tiles = [x for x in costs.accesses if x.site.size > costs.target.warp_size]
    dots = [op for op in costs.flops if op.name in DOTS]
    suspects: list[tuple[float, Access, bool]] = []
    for dot in dots:
        cycles = costs.arithmetic_cycles([dot])
        if cycles >= costs.arithmetic_cycles(dots) / 4:
            masked = [x for x in costs.beside(dot) if x.masked_share >= _MASKED_IN_A_DOT]
            suspects += [(cycles * x.masked_share, x, True) for x in masked]
    slots = sum(x.slots for x in tiles)
    if not dots and tiles and sum(x.elements for x in tiles) <= (1 - _MASKED) * slots:
        issued = sum(x.slots / x.placement.vector for x in tiles) / costs.target.warp_size
        cycles = costs.arithmetic_cycles() + issued
        suspects += [(cycles * x.masked_share * x.slots / slots, x, False) for x in tiles]
    for _, access, is_in_a_dot in sorted(suspects, key=lambda suspect: -suspect[0]):
        if message := _masked(access, costs, is_in_a_dot):
            total = costs.arithmetic_cycles() if is_in_a_dot else cycles
            yield costs.advice(
                "masked_work", access.op.location, message, total * access.masked_share
            )
            return


def _masked(access: Access, costs: Costs, is_in_a_dot: bool) -> str | None:
    tile, least = access.site.tile, _SMALLEST_DOT if is_in_a_dot else 1
    opening = (
        f"{access.masked_share:.0%} of the {access.name}'s {tile_of(tile)} is masked, and "
        f"{'the dot' if is_in_a_dot else 'the kernel'} computes those elements all the same."
    )
    if access.idle_share >= _MASKED:
        return (
            f"{opening} In {access.idle_share:.0%} of its runs all are. Launch fewer programs, "
            "end the loop sooner, or return early."
        )
    shares = [(x.mean / tile[i], i) for i, x in enumerate(access.extents) if tile[i] > least]
    share, axis = min(shares, default=(1, 0))
    if share > 1 - (_MASKED_IN_A_DOT if is_in_a_dot else _MASKED):
        return None
    size, (mean, most) = tile[axis], access.extents[axis]
    what = (
        ("rows", "columns")[axis]
        if len(tile) == 2
        else "elements" + f" of axis {axis}" * bool(tile[2:])
    )
    names = " or ".join(constants_equal_to(costs, size)) or "the block"
    if 2 * most <= size:
        smaller = max(1 << (most - 1).bit_length(), least)
        return f"{opening} It uses {most:,} of {size:,} {what}. Lower {names} to {smaller:,}."
    return (
        f"{opening} It uses {mean:,.0f} of {size:,} {what} on average. Lower {names}, so that "
        "less of the last block is left over."
    )


def on_spills(costs: Costs) -> Iterator[Advice]:
    registers, spilled = costs.kernel.usage
    if spilled <= _FEW_SPILLS * 4 * registers or not costs.visits:
        return

    def held(op: Operation) -> tuple[int, int]:
        values = [x for x in op.result_types if op.name in DOTS or x.element != "ptr"]
        is_data = op in costs.flops or op.name == "tt.load"
        return max((x.bytes for x in values), default=0) * is_data, costs.visits[op]

    op = max((x for x in costs.graph.module.operations if costs.visits[x]), key=held)
    threads, warps = costs.launch.threads, costs.kernel.options.num_warps
    message = f"Each thread spills {spilled:,} bytes that do not fit in its {registers} registers."
    if 2 * (share := held(op)[0] // threads // 4) >= registers:
        message += f" This line's {tile_of(op.result_types[0].shape)} alone needs {share:,}."
    message += " Use a smaller tile, in a loop if need be"
    for more in (warps * x for x in (2, 4, 8) if threads * x <= costs.target.max_threads):
        kernel = costs.changed(Change(options=(("num_warps", more),)))
        if kernel and kernel.usage[1] <= _FEW_SPILLS * 4 * kernel.usage[0]:
            left = f"{kernel.usage[1]} bytes" if kernel.usage[1] else "nothing"
            message += f", or more warps. Compiled with num_warps={more}, it spills {left}"
            break
    else:
        message += "; more warps did not help" * (2 * threads <= costs.target.max_threads)
    # Each byte is stored and loaded again, in accesses of 32 bits that go on to the L2.
    cycles = 2 * 4 * spilled * threads * costs.visits[op] / L1_BYTES_A_CYCLE
    yield costs.advice("spills", op.location, f"{message}.", cycles)
