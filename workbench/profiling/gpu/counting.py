"""Call a function on a virtual GPU that changes none of its tensors, and count each launch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from workbench.emulator.checks.configs import launchable
from workbench.emulator.counts.record import Record
from workbench.emulator.counts.survey import Survey, meeting_sites, steering_sites, survey
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.findings import EmulationError
from workbench.emulator.ir import Operation
from workbench.emulator.memory.regions import BlankMemory, Memory
from workbench.emulator.memory.sites import Site
from workbench.emulator.tracing import Tracing, outputs_of, trace_launches
from workbench.lanes.shapes import SECTOR_BYTES
from workbench.tensors import storage_of, tensor_behind
from workbench.triton_support.launch import Launch, Tuning
from workbench.triton_support.targets import Target

_WHOLE_EFFORT = 1 << 26  # In elements. A launch that needs more is sampled, for half as much.
_MOST_BLIND_ACCESSES = 300_000  # A loop that looks for a value never ends without values.
_ALLOCATION_BITS = 44
_TORCHS_OPERATORS = ("aten", "prims", "inductor")


@dataclass
class Counted:
    launch: Launch
    survey: Survey
    dram_bytes: float
    unknown: list[str]
    """The tensors that decide addresses, masks or branches, and whose values were taken as 0."""
    meets_through: list[str]
    """The tensors that hold tickets or are polled, if the launch was not run in earnest."""

    @property
    def programs(self) -> int:
        return math.prod(self.launch.grid)

    @property
    def scale(self) -> float:
        return self.programs / self.survey.programs

    @cached_property
    def visits(self) -> Counter[Operation]:
        """How often each operation runs in the whole launch."""
        return Counter({op: round(x * self.scale) for op, x in self.survey.visits.items()})


def count_launches(call: partial[object], target: Target, programs: int | None) -> list[Any]:
    """Return a `Counted` for each launch, or a sentence that says why there is none."""
    found: list[Counted | str] = []
    given = (*call.args, *call.keywords.values())
    try:
        trace_launches(call, given, target, partial(_Counting, found, programs))
    except RuntimeError as error:
        if "meta tensor" in str(error):
            error.add_note("The launcher reads values. Pass those tensors real, and the rest meta.")
        raise
    return found


class _Counting(Tracing):
    def __init__(
        self, found: list[Counted | str], programs: int | None, *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._found, self._programs = found, programs
        found.clear()  # The call may have been started again.

    def tune(self, tuning: Tuning) -> Launch:
        """Take the first configuration that can launch, if one can."""
        if (launch := next(launchable(tuning, "first"), None)) is None:
            return super().tune(tuning)
        self.submit(launch)
        return launch

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None:
        super().before(function, inputs, kwargs)
        is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        is_custom = is_operator and str(function).partition(".")[0] not in _TORCHS_OPERATORS
        if is_custom and any(
            storage and storage.device.type == "meta" for storage in map(storage_of, inputs)
        ):
            self._found.append(
                f"On meta tensors torch runs the fake form of the operator {function}, so its "
                "kernels may be missing. Pass real tensors, or call the function that it wraps."
            )

    def execute(self, launch: Launch, memory: Memory, *_: Any, **__: Any) -> Record:
        """A launch runs when the host wants its results. Indices among them must be whole."""
        has_indices = not all(x.is_floating_point() for x in outputs_of(launch))
        programs = None if has_indices else self._programs
        return super().execute(
            launch, memory, replace(self.options, programs=programs, counts=False)
        )

    def submit(self, launch: Launch, *_: Any, **__: Any) -> None:
        super().submit(launch)
        if not math.prod(launch.grid):
            return
        self._pending.pop()
        try:
            with torch._C.DisableTorchFunction():
                self._found.append(self._count(launch))
        except EmulationError as error:
            self._found.append(f"{launch.kernel.name} was not counted. {error}")
            self._pending.append(launch)

    def _count(self, launch: Launch) -> Counted:
        steering = steering_sites(prepared(launch.kernel))
        needed, written = _storages(launch, steering), set(map(storage_of, outputs_of(launch)))
        if any(storage_of(x) in needed for other in self._pending for x in outputs_of(other)):
            self.flush()
        tensors = _tensors(launch)
        known = {x for x in map(storage_of, tensors.values()) if x and x.device.type == "cpu"}
        known -= set(self._unwritten)
        numbers = {x: i for i, x in enumerate(dict.fromkeys(map(storage_of, tensors.values())), 1)}
        origins = {
            name: (numbers[storage_of(x)] << _ALLOCATION_BITS)
            + int(x.storage_offset()) * x.itemsize
            for name, x in tensors.items()
        }
        meeting = meeting_sites(prepared(launch.kernel))
        missing = _storages(launch, [x for x in steering if x not in meeting]) - known
        unknown, meets_through = (
            _names(tensors, missing),
            _names(tensors, _storages(launch, meeting)),
        )
        # A sample of programs that meet would wait for the others, or do their work too.
        if needed & written and known == set(numbers) and not (meeting and self._programs):
            self.flush()  # It is steered by what it writes.
            found, meets_through = survey(launch, Memory(self._keep), self._programs, origins), []
        else:
            most = _MOST_BLIND_ACCESSES if unknown or needed & written else 1 << 62
            found = self._sample(launch, partial(BlankMemory, most, False, known), origins)
            self._pending.append(launch)
        sizes: Counter[int] = Counter()
        for x in tensors.values():
            sizes[numbers[storage_of(x)]] += _extent(x)
        scale = math.prod(launch.grid) / found.programs
        dram_bytes = sum(_dram_bytes(found, sizes, scale))
        return Counted(launch, found, dram_bytes, unknown, meets_through)

    def _sample(self, launch: Launch, memory: Any, origins: Any) -> Survey:
        if self._programs:
            return survey(launch, memory(), self._programs, origins)
        probe = survey(launch, memory(), 2, origins)
        each, total = probe.effort / probe.programs, math.prod(launch.grid)
        count = total if each * total <= _WHOLE_EFFORT else int(_WHOLE_EFFORT / 2 / each)
        return probe if count <= probe.programs else survey(launch, memory(), count, origins)


def _tensors(launch: Launch) -> dict[str, torch.Tensor]:
    behind = ((name, tensor_behind(value)) for name, value in launch.parameters)
    return {name: tensor for name, tensor in behind if tensor is not None}


def _names(tensors: dict[str, torch.Tensor], storages: set[Any]) -> list[str]:
    return [name for name, tensor in tensors.items() if storage_of(tensor) in storages]


def _storages(launch: Launch, sites: list[Site]) -> set[Any]:
    tensors = enumerate(tensor_behind(value) for _, value in launch.parameters)
    return {
        storage_of(x) for i, x in tensors if x is not None and any(s.may_reach(i) for s in sites)
    }


def _extent(tensor: torch.Tensor) -> int:
    """The bytes of the sectors that a view lies in, near enough."""
    axes = sorted(x for x in zip(tensor.stride(), tensor.shape, strict=True) if x[0] and x[1] > 1)
    spacing = min(axes[0][0] * tensor.itemsize, SECTOR_BYTES) if axes else SECTOR_BYTES
    return math.prod(size for _, size in axes) * spacing


def _dram_bytes(found: Survey, sizes: Counter[int], scale: float) -> Iterator[float]:
    """For each allocation, the bytes of the distinct sectors that are read, and then written.

    What is written before it is read needs no reading. A sample's sectors are scaled, but stay
    within the span that they cover and within the tensors that were passed.
    """
    parts: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    for site, touches in found.touches.items():
        sectors = _distinct(touches.sectors)
        touches.sectors.clear()
        owners = sectors * SECTOR_BYTES >> _ALLOCATION_BITS
        for owner in _distinct([owners]).tolist():
            if site.reads and ((owner, False) in parts or (owner, True) not in parts):
                parts[owner, False].append(sectors[owners == owner])
            if site.writes:
                parts[owner, True].append(sectors[owners == owner])
    for (owner, _), pieces in parts.items():
        sectors = _distinct(pieces)
        seen, span = len(sectors) * SECTOR_BYTES, (int(np.ptp(sectors)) + 1) * SECTOR_BYTES
        yield max(seen, min(seen * scale, span, sizes.get(owner, span)))


def _distinct(pieces: list[Any]) -> Any:
    ordered = np.sort(np.concatenate(pieces))
    return ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0]
