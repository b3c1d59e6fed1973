"""`wb.emulate`: run code that was written for a GPU, and keep what was found."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from workbench.arguments import as_integer, require_choice
from workbench.emulator.findings import EmulationError, Finding, Findings, as_html, checked_kinds
from workbench.observation import current_observation, mark_untimed
from workbench.triton_support import require_triton
from workbench.triton_support.targets import Target, find_target

if TYPE_CHECKING:
    import pandas as pd

    from workbench.emulator.counts.record import Record
    from workbench.triton_support.launch import Launch

UNTIMED = "ran in the emulator"
_COLUMNS = (
    *("kernel", "programs", "bytes_read", "bytes_written", "unique_bytes", "sectors"),
    *("load_instructions", "flops", "occupancy", "limited_by", "registers", "spill_bytes"),
    *("programs_run", "grid", "config"),
)


def emulate(
    target: str = "sm_90",
    *,
    configs: str = "first",
    programs: int | None = None,
    waive: str | Iterable[str] = (),
) -> Emulation:
    """A GPU for a `with` block: "cuda" tensors lie in CPU memory, and Triton kernels run on them.

    target: what the code sees, and what kernels are compiled for.
    configs: "all" also runs an autotuner's other configurations, and holds them against its first.
    programs: run only this many programs of a larger launch, from its first to its last. The
        checks then cover those, and the values are not whole.
    waive: the kinds of finding to leave out, for kernels that mean it.
    """
    require_choice("configs", configs, ("first", "all"))
    if programs is not None:
        programs = as_integer("programs", programs, "pass an int, or None for all")
        if programs < 2:
            raise ValueError(
                f"programs = {programs} leaves no room for the first and the last; pass 2 or more."
            )
        if configs == "all":
            raise ValueError("configs = 'all' compares whole outputs; leave out programs=.")
    return Emulation(find_target(target), programs, configs == "all", checked_kinds(waive))


class Emulation:
    """What ran under `wb.emulate`, and what was found."""

    def __init__(
        self, target: Target, sample: int | None, all_configs: bool, waived: tuple[str, ...]
    ) -> None:
        self.findings = Findings()
        self._target, self._sample, self._all_configs, self._waived = (
            target,
            sample,
            all_configs,
            waived,
        )
        self._records: list[Record] = []
        self._blocks: list[ExitStack] = []

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def launches(self) -> pd.DataFrame:
        """A row a launch. The first look at it compiles the kernels to the end."""
        import pandas as pd

        frame = pd.DataFrame([record.columns for record in self._records])
        by_unit = [name for name in frame.columns if name not in _COLUMNS]
        frame[by_unit] = frame[by_unit].fillna(0).astype("int64")
        return frame.reindex(columns=[*_COLUMNS, *by_unit])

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
            stack.enter_context(standing_in(StandIn(self._target, self._report)))
            self._blocks.append(stack.pop_all())
        mark_untimed(UNTIMED)
        return self

    def __exit__(self, *_error: object) -> None:
        self._blocks.pop().close()

    def _report(self, finding: Finding) -> None:
        if finding.kind not in self._waived:
            self.findings.add(finding)
            _observe(finding)

    def _run(self, launch: Launch) -> None:
        from workbench.emulator.device import submit
        from workbench.emulator.stand_in.launches import admit

        admit(launch)
        self._records.append(submit(launch, self._report, self._sample, self._all_configs))
        _observe_launch(self._records[-1])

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
        return [*lines, *map(Finding.with_source, self.findings)]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return as_html(self._lines())


def _observe(finding: Finding) -> bool:
    """Tell the experiment that is judging this call, if there is one."""
    if observation := current_observation():
        observation.findings.append(finding)
    return observation is not None


def _observe_launch(record: Record) -> None:
    mark_untimed(UNTIMED)
    if observation := current_observation():
        observation.launches.append(record)


@contextmanager
def emulating_cpu_launches(
    waive: str | Iterable[str] = (), *, poisoning: bool = False
) -> Iterator[None]:
    """Run the Triton launches whose tensors are all on the CPU, without a target or a stand-in.

    Outside an experiment's variant, an error is raised after its launch, and a warning warned.
    """
    waived = checked_kinds(waive)
    if sys.modules.get("triton") is None:
        yield
        return
    from workbench.triton_support.routing import Route, is_routed, routed

    def tell(findings: Iterable[Finding]) -> None:
        unheard = Findings(x for x in findings if x.kind not in waived and not _observe(x))
        for finding in unheard.warnings:
            warnings.warn(repr(finding), stacklevel=2)
        if unheard.errors:
            raise EmulationError(repr(unheard.errors))

    def run(launch: Launch) -> None:
        from workbench.emulator.device import submit

        found = Findings()
        _observe_launch(submit(launch, found.add))
        tell(found)

    with ExitStack() as stack:
        if not is_routed():
            stack.enter_context(routed(Route(None, run)))
        if poisoning:
            from workbench.emulator.checks.poison import Poisoning

            stack.enter_context(Poisoning(lambda finding: tell([finding])))
        yield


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
