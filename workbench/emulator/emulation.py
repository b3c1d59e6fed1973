"""`wb.emulate`: run code that was written for a GPU, and keep what was found."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from workbench import patches
from workbench.arguments import as_integer, require_choice
from workbench.emulator.findings import EmulationError, Finding, Findings, as_html, checked_kinds
from workbench.emulator.options import CONFIGS, UNTIMED, Options
from workbench.notebook_host import (
    Remark,
    has_ledger,
    in_notebook,
    is_inside_a_check,
    show_after_cell,
    tell_report,
)
from workbench.observation import mark_untimed
from workbench.triton_support import require_triton
from workbench.triton_support.device import current_device
from workbench.triton_support.targets import find_target

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from workbench.emulator.counts.record import Record

_FOR_CPU_TENSORS = Options(fakes_cuda=False, poisons=False)
_COLUMNS = (
    *("kernel", "programs", "bytes_read", "bytes_written", "unique_bytes", "sectors"),
    *("load_instructions", "flops", "occupancy", "limited_by", "registers", "spill_bytes"),
    *("programs_run", "grid", "config", "configs_run", "configs"),
)


def emulate(
    target: str = "sm_90",
    *,
    configs: str = "cover",
    programs: int | None = None,
    waive: str | Iterable[str] = (),
    seed: int = 0,
) -> Emulation:
    """A GPU for a `with` block: "cuda" tensors lie in CPU memory, and Triton kernels run on them.

    target: what the code sees, and what kernels are compiled for.
    configs: which of an autotuned kernel's configurations run. "cover" takes enough of them to try
        each value of each key that changes its code; the others are "first" and "all".
    programs: run only this many programs of a larger launch, from its first to its last. The
        checks then cover those, and the values are not whole.
    waive: the kinds of finding to leave out, for kernels that mean it.
    seed: decides the second order in which a launch runs, where its order could matter.
    """
    return users_emulation(checked_options(target, configs, programs, waive, seed))


def users_emulation(options: Options) -> Emulation:
    """One that is a check in itself, and no step of ours. A notebook and its report hear of it."""
    return _ForANotebook(options) if in_notebook() or has_ledger() else Emulation(options)


def checked_options(
    target: str, configs: str, programs: int | None, waive: str | Iterable[str] = (), seed: int = 0
) -> Options:
    require_choice("configs", configs, CONFIGS)
    if programs is not None:
        programs = as_integer("programs", programs, "pass an int, or None for all")
        if programs < 2:
            raise ValueError(
                f"programs = {programs} leaves no room for the first and the last; pass 2 or more."
            )
    if (seed := as_integer("seed", seed)) < 0:
        raise ValueError(f"seed = {seed} is negative; pass 0 or more.")
    return Options(find_target(target), configs, programs, checked_kinds(waive), seed)


@cache
def _load_numba() -> None:
    """Numba would finish its imports in the first launch, where a timeout can cut them short."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()


class Emulation:
    """What ran under `wb.emulate`, and what was found."""

    def __init__(self, options: Options) -> None:
        require_triton()
        from workbench.emulator.device import VirtualGpu

        _load_numba()
        self._gpu = VirtualGpu(options)

    @property
    def findings(self) -> Findings:
        return self._gpu.findings

    @property
    def target(self) -> str:
        return self._gpu.target.name

    @property
    def launches(self) -> pd.DataFrame:
        """A table with a row for each launch. It needs the kernels' machine code."""
        import pandas as pd

        frame = pd.DataFrame([record.columns for record in self._gpu.records])
        by_unit = [name for name in frame.columns if name not in _COLUMNS]
        frame[by_unit] = frame[by_unit].fillna(0).astype("int64")
        return frame.reindex(columns=[*_COLUMNS, *by_unit])

    @property
    def configs_run(self) -> tuple[int, int]:
        """How many configurations of the autotuned kernels have run, and how many they have."""
        return count_configs(self._gpu.records)

    @property
    def whole(self) -> bool:
        """False if `programs=` has left some program out, so that outputs are partly unwritten."""
        return all(record.is_whole for record in self._gpu.records)

    def listen(
        self, on_launch: Callable[[Record], None], on_finding: Callable[[Finding], None]
    ) -> None:
        """Be told of each launch, in blocks inside this one too, and of each finding at once."""
        self._gpu.on_launch, self.findings.on_new = on_launch, on_finding

    def continue_after_fork(self) -> None:
        """Hand the GPU to this process, which would be refused it as a child."""
        self._gpu.cuda.process = os.getpid()

    def forget(self) -> Findings:
        """Take away the launches and findings so far. Autotuned kernels have their trials again."""
        found = Findings(self.findings)
        self.findings.clear()
        self._gpu.records.clear()
        self._gpu.covers.clear()
        return found

    def assert_ok(self) -> None:
        """Raise an AssertionError if any finding is an error."""
        __tracebackhide__ = True
        if errors := self.findings.errors:
            raise AssertionError(repr(errors))

    def __enter__(self) -> Emulation:
        self._gpu.__enter__()
        mark_untimed(UNTIMED)
        return self

    def __exit__(self, *error: object) -> None:
        self._gpu.__exit__(*error)

    def _lines(self) -> list[str]:
        launches, findings = len(self._gpu.records), len(self.findings)
        lines = [
            f"Emulated {self.target}: {launches:,} launch{'es' * (launches != 1)}, "
            f"{findings or 'no'} finding{'s' * (findings != 1)}."
        ]
        if (configs := self.configs_run)[1]:
            lines.append("{:,} of {:,} autotuned configurations ran.".format(*configs))
        if not self.whole:
            lines.append(self._sampling())
        return [*lines, *map(Finding.with_source, self.findings)]

    def _sampling(self) -> str:
        return (
            f"Only {self._gpu.options.programs:,} programs of each larger launch ran: the "
            "checks cover those, and the values are not whole."
        )

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        return as_html(self._lines())


class _ForANotebook(Emulation):
    """It counts in a report. Unless the cell reads its findings, it shows them as the cell ends."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._told: set[tuple[object, ...]] = set()
        self._earlier: set[Finding] = set()
        self._is_read = False
        self._gpu.findings.on_new = self._tell  # At once, since a block may never be left.

    @property
    def findings(self) -> Findings:
        self._is_read = True
        return super().findings

    def _tell(self, finding: Finding) -> None:
        if finding.kind not in self._gpu.options.waive and finding.identity not in self._told:
            self._told.add(finding.identity)
            finding._tell_report("emulate")

    def __enter__(self) -> Emulation:
        """A fault that an earlier block had counts again if this one has it too."""
        self._told, self._earlier = set(), set(self._gpu.findings)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for finding in self._gpu.findings:  # `listen` may have taken them.
            if finding not in self._earlier:
                self._tell(finding)
        stuck = [Remark("", str(x)) for x in error if isinstance(x, EmulationError)]
        has_run = bool(self._gpu.records or self._gpu.findings or stuck)
        is_settled = self.whole or self._gpu.findings.errors  # A sample can show a fault.
        sampled = [] if is_settled else [Remark("", self._sampling())]
        tell_report("emulate", checks=int(has_run), failures=stuck, doubts=sampled)
        self._is_read = bool(stuck and not self._gpu.findings)  # The exception says it all.
        if has_run and in_notebook() and not is_inside_a_check():
            show_after_cell(self, self._has_news)

    def _has_news(self, ends_the_cell: bool) -> bool:
        return not self._is_read and bool(ends_the_cell or self._gpu.findings)


@contextmanager
def emulating_cpu_launches(
    waive: str | Iterable[str] = (), *, poisoning: bool = False, **options: Any
) -> Iterator[None]:
    """Run the Triton launches whose tensors are all on the CPU, on the default target.

    Outside an experiment's variant, an error is raised after its launch, and a warning is warned.
    Inside `wb.emulate` or `wb.inspect`, their GPU takes these launches too.
    """
    waived = checked_kinds(waive)
    if sys.modules.get("triton") is None:
        yield
        return
    outer = current_device.get()
    if outer and outer.cuda and not outer.cuda.is_forked:
        with ExitStack() as undo:
            patches.replace(undo, outer.cuda, "takes_cpu_launches", True)
            yield
        return
    from workbench.emulator.device import ForCpuTensors

    base = outer.options if isinstance(outer, ForCpuTensors) else _FOR_CPU_TENSORS
    waived, poisoning = waived + base.waive, poisoning or base.poisons
    with ForCpuTensors(replace(base, waive=waived, poisons=poisoning, **options)):
        yield


def count_configs(records: Iterable[Record]) -> tuple[int, int]:
    """How many configurations of these launches' autotuned kernels run, and how many they have."""
    coverages = {record.coverage for record in records if record.coverage}
    return sum(each.run for each in coverages), sum(each.total for each in coverages)


def current_options() -> Options | None:
    """The options of the `wb.emulate` block that this thread is in."""
    options: Options | None = getattr(current_device.get(), "options", None)
    return options if options and options.fakes_cuda else None


def current_target() -> str | None:
    return options.target.name if (options := current_options()) else None


@contextmanager
def suspended() -> Iterator[None]:
    """Show torch as it is, for code of ours that must not mistake the fake CUDA for a GPU."""
    token = current_device.set(None if current_options() else current_device.get())
    try:
        yield
    finally:
        current_device.reset(token)


def move_to_gpu(tensor: torch.Tensor) -> None:
    """Make a tensor count as being on the emulated GPU, without a copy."""
    from workbench.emulator.fake_cuda.sides import mark

    mark(tensor, "device")
