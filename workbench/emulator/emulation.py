"""`wb.emulate`: run code that was written for a GPU, and keep what was found."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.arguments import as_integer
from workbench.emulator.findings import EmulationError, Findings, as_html
from workbench.observation import mark_untimed
from workbench.triton_support import require_triton
from workbench.triton_support.targets import Target, find_target

if TYPE_CHECKING:
    import pandas as pd

    from workbench.triton_support.launch import Launch

UNTIMED = "ran in the emulator"


class _Record(NamedTuple):
    kernel: str
    programs: int
    programs_run: int
    grid: tuple[int, int, int]
    config: str | None


def emulate(target: str = "sm_90", *, programs: int | None = None) -> Emulation:
    """A GPU for a `with` block: "cuda" tensors lie in CPU memory, and Triton kernels run on them.

    target: what the code sees, and what kernels are compiled for.
    programs: run only this many programs of a larger launch, from its first to its last. The
        checks then cover those, and the values are not whole.
    """
    if programs is not None:
        programs = as_integer("programs", programs, "pass an int, or None for all")
        if programs < 2:
            raise ValueError(
                f"programs = {programs} leaves no room for the first and the last; pass 2 or more."
            )
    return Emulation(find_target(target), programs)


class Emulation:
    """What ran under `wb.emulate`, and what was found."""

    def __init__(self, target: Target, programs: int | None) -> None:
        self.findings = Findings()
        self._target, self._sample = target, programs
        self._records: list[_Record] = []
        self._blocks: list[ExitStack] = []

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def launches(self) -> pd.DataFrame:
        """A row a launch."""
        import pandas as pd

        return pd.DataFrame(self._records, columns=_Record._fields)

    @property
    def whole(self) -> bool:
        """False if `programs=` has left some program out, so that outputs are partly unwritten."""
        return all(record.programs_run == record.programs for record in self._records)

    def assert_ok(self) -> None:
        """Raise an AssertionError if any finding is an error."""
        __tracebackhide__ = True
        if errors := self.findings.errors:
            raise AssertionError(repr(errors))

    def __enter__(self) -> Emulation:
        require_triton()
        from workbench.emulator.stand_in import StandIn, standing_in
        from workbench.triton_support.routing import Route, routed

        with ExitStack() as stack:
            stack.enter_context(routed(Route(self._target, self._run)))
            stack.enter_context(standing_in(StandIn(self._target)))
            self._blocks.append(stack.pop_all())
        mark_untimed(UNTIMED)
        return self

    def __exit__(self, *_error: object) -> None:
        self._blocks.pop().close()

    def _run(self, launch: Launch) -> None:
        from workbench.emulator.executor.run import run
        from workbench.emulator.stand_in.launches import admit

        admit(launch)
        mark_untimed(UNTIMED)
        outcome = run(launch, self.findings.add, self._sample)
        if outcome.stopped_at:
            warnings.warn(
                f"{outcome.stopped_at}: in {launch.kernel.name}, programs of the sample wait for "
                "ever, perhaps for those that were left out. What follows is unchecked; leave out "
                "programs= to tell.",
                stacklevel=2,
            )
        programs = math.prod(launch.grid)
        self._records.append(
            _Record(launch.kernel.name, programs, outcome.programs_run, launch.grid, launch.config)
        )

    def _lines(self) -> list[str]:
        launches, findings = len(self._records), len(self.findings)
        lines = [
            f"Emulated {self.target}: {launches:,} launch{'es' * (launches != 1)}, "
            f"{findings or 'no'} finding{'s' * (findings != 1)}."
        ]
        if not self.whole:
            lines.append(
                f"Only {self._sample:,} programs of each larger launch ran: the checks cover "
                "those, and the values are not whole."
            )
        return [*lines, *map(repr, self.findings)]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return as_html(self._lines())


def emulating_cpu_launches(findings: Findings | None = None) -> AbstractContextManager[Any]:
    """Run the Triton launches whose tensors are all on the CPU, without a target or a stand-in.

    What they show goes to `findings`. Without that, an error is raised after its launch.
    """
    if sys.modules.get("triton") is None:
        return nullcontext()
    from workbench.triton_support.routing import Route, is_routed, routed

    def submit(launch: Launch) -> None:
        from workbench.emulator.executor.run import run

        mark_untimed(UNTIMED)
        found = Findings() if findings is None else findings
        run(launch, found.add)
        if findings is None and found.errors:
            raise EmulationError(repr(found.errors))

    return nullcontext() if is_routed() else routed(Route(None, submit))


def current_target() -> str | None:
    """That of the `wb.emulate` block that this thread is in."""
    module = sys.modules.get("workbench.emulator.stand_in")
    stand_in = module and module.active.get()
    return stand_in.target.name if stand_in else None


@contextmanager
def suspended() -> Iterator[None]:
    """Show torch as it is, for code of ours that must not mistake the stand-in for a GPU."""
    if current_target() is None:
        yield
        return
    from workbench.emulator.stand_in import active

    token = active.set(None)
    try:
        yield
    finally:
        active.reset(token)
