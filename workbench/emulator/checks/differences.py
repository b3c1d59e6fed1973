"""Tell whether two runs of a launch differ by more than the order of their sums can explain.

With no reference, the measure is the coarsest rounding on the way to each output. A sum that
cancels, or that many atomics round one after another, can differ by more than that. Such a
difference is in doubt: it may be right.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from workbench.emulator.executor.dataflow import handovers, reachable
from workbench.emulator.executor.kernel import Kernel, prepared
from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import DTYPES, NARROW
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.snapshots import WHOLE_BYTES, Pair
from workbench.emulator.operations.matrix_instructions import is_tf32
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp", "arith.addf", "tt.atomic_rmw", "tt.dot", "asm.compute")
_WIDE_EPSILONS = 256  # As the gate allows a result in f32 or f64.


class Output(NamedTuple):
    """A tensor that a launch may write. One that it reached by its address has no position."""

    name: str
    tensor: torch.Tensor
    position: int | None

    def writers(self, kernel: Kernel) -> list[Site]:
        return [x for x in kernel.sites.values() if x.writes and x.may_reach(self.position)]


def outputs_of(launch: Launch, memory: Memory) -> Iterator[Output]:
    """`memory` is that of a run of the launch."""
    kernel, values = prepared(launch.kernel), [value for _, value in launch.parameters]
    for region in memory.regions:
        if region.name is None or region.storage not in memory.written:
            continue
        given = None if region.position is None else tensor_behind(values[region.position])
        output = Output(region.name, torch.empty(0, device="cpu"), region.position)
        if writers := output.writers(kernel):
            yield output._replace(
                tensor=_flat(region.storage, writers[0]) if given is None else given
            )


def _flat(storage: torch.UntypedStorage, site: Site) -> torch.Tensor:
    narrow = NARROW.get(site.element)
    dtype = getattr(torch, narrow.dtype_name if narrow else DTYPES[site.element].name)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


class Rounding(NamedTuple):
    """How far two right values of an output may lie apart."""

    epsilon: float = 0.0
    to_integers: bool = False
    floor: float = 0.0

    @classmethod
    def of(cls, output: Output, launches: Iterable[Launch]) -> "Rounding":
        operations = [op for x in launches for op in _leading_to(output, prepared(x.kernel))]
        rounded = {op.result_types[0].element for op in operations if op.name in _ROUNDINGS}
        if any(map(is_tf32, operations)):
            rounded.add("f16")  # TF32 has as many fraction bits.
        bits = [NARROW[element].mantissa_bits for element in rounded & NARROW.keys()]
        to_integers = any(op.name.startswith("arith.fpto") for op in operations)
        return cls(2.0 ** -min(bits) if bits else 0.0, to_integers)

    def for_long_sums(self, output: Output, launch: Launch) -> "Rounding":
        """Allow for each element of the output being a sum of its share of the inputs."""
        tensors = [x for x in map(tensor_behind, launch.variables.values()) if x is not None]
        terms = [x for x in tensors if x.is_floating_point() and x.nbytes <= WHOLE_BYTES]
        terms = [x.detach() for x in terms if x is not output.tensor]
        share = 1 / max(output.tensor.numel(), 1)
        size = sum(float(x.double().nan_to_num(0, 0, 0).abs().sum()) for x in terms)
        is_atomic = any(site.reads for site in output.writers(prepared(launch.kernel)))
        roundings = max(share * sum(x.numel() for x in terms), 1) if is_atomic else 1
        return Rounding(
            self.epsilon * math.sqrt(roundings), self.to_integers, 2**-23 * share * size
        )


def _leading_to(output: Output, kernel: Kernel) -> list[Operation]:
    """The operations whose results may reach an output, also by way of the kernel's own stores."""
    sources = defaultdict(list)
    for parameter, argument in handovers(kernel.function):
        sources[parameter].append(argument)
    makers = {}
    for op in kernel.module.operations:
        if not op.name.startswith(("scf.", "tt.call")):
            makers.update(dict.fromkeys(op.results, op))
            for result in op.results:
                sources[result] += op.operands
    stores = [site for site in kernel.sites.values() if site.writes]
    for load in kernel.sites.values():
        for store in stores if load.reads else ():
            if load.roots is None or store.roots is None or load.roots & store.roots:
                sources[load.op.results[0]].append(store.op.operands[1])
    writers = [site.op for site in output.writers(kernel)]
    values = reachable([op.operands[1] for op in writers], sources)
    return [*writers, *(each for x in values & makers.keys() for each in makers[x].walk())]


def difference(pair: Pair, rounding: Rounding | None) -> str | None:
    """Say where a tensor has first changed beyond `rounding`, or with None at all."""
    first, second, start = pair
    if first.is_floating_point():
        own = _WIDE_EPSILONS * (2**-52 if first.itemsize == 8 else 2**-23)
        first, second = first.double(), second.double()
        differs = ~torch.isclose(second, first, 0, 0, equal_nan=True)
        if rounding and differs.any():
            relative = max(2 * rounding.epsilon, own)
            absolute = relative * _typical(first, differs) + rounding.floor
            differs = ~torch.isclose(second, first, relative, absolute, equal_nan=True)
    else:
        differs = first != second
        if rounding and rounding.to_integers and first.dtype != torch.bool:
            differs &= (first.long() - second.long()).abs() > 1
    if not differs.any():
        return None
    index = tuple(differs.nonzero()[0].tolist())
    element = [each + start for each in index]
    return f"{element} from {first[index].item():.8g} to {second[index].item():.8g}"


def _typical(values: torch.Tensor, differs: torch.Tensor) -> float:
    """The size of a usual element. A fill such as -1e9 is one value, and equal in both runs."""
    finite = values.nan_to_num(0, 0, 0)
    distinct = finite.abs().unique()
    return max(float(finite[differs].square().mean().sqrt()), float(distinct.median()))
