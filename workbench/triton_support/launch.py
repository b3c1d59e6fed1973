"""One launch of a Triton kernel, taken before it reaches a driver."""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.runtime import _allocation
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.triton_support.errors import as_compile_error
from workbench.triton_support.occupancy import why_it_cannot_launch
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import CompileError, Target

Path = tuple[int, ...]


@dataclass
class Tuning:
    """An autotuned kernel with one call's arguments."""

    configs: list[Any]
    """These are the ones that its tuner would try, or the one that it has already chosen."""
    key: Hashable
    """It tunes again for each new value of this."""
    parameters: Collection[str]
    arguments: list[Any]
    launch_with: Callable[[Any], "Launch"]
    """Takes a configuration through the hooks and heuristics, and returns its launch."""
    protected: list[str] | None
    """The arguments that it puts back between trials. None if no trial can harm any."""
    scratch: Collection[str] = ()
    """The arguments that are the kernel's working memory, whose contents are no result."""

    def prepare(self, config: Any) -> "Launch":
        launch = self.launch_with(config)
        launch.tuning, launch.config = self, config
        return launch

    def choices(self, config: Any, has_loops: bool) -> set[tuple[str, str]]:
        """The keys of a configuration that change what the kernel does, with their values.

        `num_warps` decides which thread holds an element, and `num_stages` how early a loop loads.
        """
        own = {(name, repr(x)) for name, x in config.kwargs.items() if name in self.parameters}
        options = ("num_warps", "num_stages") if has_loops else ("num_warps",)
        return own | {(name, repr(getattr(config, name))) for name in options}


@dataclass
class Launch:
    kernel: Specialization
    arguments: dict[str, Any]
    grid: tuple[int, int, int] = (0, 1, 1)
    tuning: Tuning | None = None
    config: Any = None
    hooks: tuple[Any, Any, Any] = (None, None, None)
    """What Triton tells its launch hooks, and the hooks for before and after."""

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Surround the run that the user asked for. Trials are not announced."""
        metadata, enter, leave = self.hooks
        if enter is not None:
            enter(metadata)
        yield
        if leave is not None:
            leave(metadata)

    def other_configs(self) -> list["Launch"]:
        """The launches of the autotuner's other configurations, where they compile."""
        launches: list[Launch] = []
        for config in self.tuning.configs if self.tuning else ():
            if self.tuning and config is not self.config:
                with suppress(CompileError), as_compile_error():
                    launches.append(self.tuning.prepare(config))
        return launches

    def obstacles(self) -> list[str]:
        """Why the target would refuse it."""
        needs = self.compiled.metadata  # Warp specialization adds warps.
        threads, columns = needs.num_warps * self.target.warp_size, getattr(needs, "tmem_size", 0)
        reasons = why_it_cannot_launch(self.target, threads, self.grid, needs.shared, columns or 0)
        if needs.launch_cooperative_grid:
            room = self.kernel.occupancy.programs * self.target.multiprocessors
            if (programs := math.prod(self.grid)) > room:
                reasons.append(f"a cooperative grid of {programs} is past the {room} that fit")
        return reasons

    @property
    def target(self) -> Target:
        return self.kernel.target

    @property
    def compiled(self) -> Any:
        return self.kernel.compiled

    @property
    def threads(self) -> int:
        return self.kernel.threads

    @cached_property
    def variables(self) -> dict[str, Any]:
        """The arguments whose values were not compiled in. A tuple's are named as `p[0]`."""
        return {name: value for name, _, value in self._leaves(self.kernel.constants)}

    @property
    def parameters(self) -> list[tuple[str, Any]]:
        """A name and a value for each parameter of the kernel's IR, without descriptors."""
        return [(name, part) for name, value in self.variables.items() for part in _parts(value)]

    @property
    def aligned(self) -> set[str]:
        """The arguments that the compiler knew to be multiples of 16."""
        facts = self.kernel.facts
        return {
            name
            for name, path, _ in self._leaves()
            if "tt.divisibility" in dict(facts.get(path, ()))
        }

    @property
    def paths(self) -> dict[str, tuple[int, ...]]:
        """Where each argument is in the kernel's signature."""
        return {name: path for name, path, _ in self._leaves()}

    def allocate_scratch(self) -> dict[str, Any]:
        """Ask `triton.set_allocator`'s function for the grid's scratch memory, as Triton does."""
        needs, buffers = self.compiled.metadata, {}
        allocators = {"global": _allocation._allocator, "profile": _allocation._profile_allocator}
        for kind, allocator in allocators.items():
            if size := getattr(needs, f"{kind}_scratch_size", 0):
                size *= math.prod(self.grid) * needs.num_ctas
                alignment = getattr(needs, f"{kind}_scratch_align")
                buffers[f"The {kind} scratch memory"] = allocator.get()(size, alignment, 0)
        return buffers

    def _leaves(self, left_out: Collection[Path] = ()) -> list[tuple[str, Path, Any]]:
        """Each argument's name, its path as Triton counts it, and its value."""
        return _leaves_of(self.arguments.items(), (), left_out)


def _leaves_of(
    members: Iterable[tuple[str, Any]], path: Path, left_out: Collection[Path]
) -> list[tuple[str, Path, Any]]:
    leaves = []
    for index, (name, value) in enumerate(members):
        if (own := (*path, index)) in left_out:
            continue
        if isinstance(value, tuple):
            leaves += _leaves_of(((f"{name}[{i}]", x) for i, x in enumerate(value)), own, left_out)
        else:
            leaves.append((name, own, value))
    return leaves


def checked_grid(sizes: Any) -> tuple[int, int, int]:
    """Triton ignores any size after the third, and libraries rely on that."""
    try:
        x, y, z = map(operator.index, (sizes[0], *sizes[1:], 1, 1)[:3])
    except (TypeError, IndexError):
        raise TypeError(f"grid = {sizes!r} is no grid; pass one to three integers.") from None
    if min(x, y, z) < 0 or max(x, y, z) >= 2**31:
        raise ValueError(f"grid = {sizes!r} is out of range; pass sizes from 0 to 2**31 - 1.")
    return x, y, z


def _parts(value: Any) -> list[Any]:
    if not isinstance(value, TensorDescriptor):
        return [value]
    flags = [value.padding == "nan"]
    if hasattr(value, "round_f32_to_tf32"):  # From Triton 3.7.
        flags.append(value.round_f32_to_tf32)
    return [value.base, *value.shape, *value.strides, *flags, *value.shape, *value.strides]
