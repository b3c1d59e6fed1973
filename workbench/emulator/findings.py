"""What the emulator finds wrong with a kernel."""

import ast
import linecache
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape
from typing import Any, cast

from workbench.arguments import require_choice
from workbench.notebook_host import Remark, shell, tell_report

ERRORS = (
    *("out_of_bounds", "race", "uninitialized", "int32_overflow", "undefined", "false_hint"),
    *("autotune_in_place", "config_mismatch", "cannot_launch"),
)
WARNINGS = ("outside_view", "masked_value", "tf32", "order_dependent", "undefined_cast")


class EmulationError(RuntimeError):
    """A launch cannot go on: an unknown operation, an endless wait or a failed assertion."""


@dataclass(frozen=True)
class Finding:
    """One fault at one line. `message` tells of its first case, and `count` is of all."""

    kind: str
    kernel: str
    file: str
    line: int
    argument: str | None
    message: str
    count: int = 1
    severity: str = ""
    """It is "error" or "warning". Unless it is given, the kind decides."""

    def __post_init__(self) -> None:
        if not self.severity:
            object.__setattr__(self, "severity", "error" if self.kind in ERRORS else "warning")

    @property
    def identity(self) -> tuple[object, ...]:
        """What two findings share if they are cases of one fault."""
        return self.kind, self.kernel, self.file, self.line, self.argument, self.severity

    def __repr__(self) -> str:
        more = f" ({self.count:,} times)" if self.count > 1 else ""
        location = place_name(self.file, self.line)
        return f"{location}: {self.kind} in {self.kernel}: {self.message}{more}."

    def with_source(self) -> str:
        source = textwrap.indent(statement_at(self.file, self.line), "    ")
        return f"{self!r}\n{source}".rstrip()

    def _tell_report(self, source: str) -> None:
        remarks, is_error = [Remark(self.kernel, repr(self))], self.severity == "error"
        tell_report(source, failures=remarks * is_error, doubts=remarks * (not is_error))


class OverrunError(IndexError):
    """A Numba function was about to read or write outside an array."""

    @property
    def finding(self) -> Finding:
        return cast(Finding, self.args[0])

    def __str__(self) -> str:
        return self.finding.with_source()


class Findings(list[Finding]):
    """It holds each fault once, in the order found."""

    def __init__(
        self, found: Iterable[Finding] = (), on_new: Callable[[Finding], None] | None = None
    ) -> None:
        super().__init__(found)
        self.on_new = on_new

    def add(self, finding: Finding) -> None:
        for index, known in enumerate(self):
            if known.identity == finding.identity:
                self[index] = replace(known, count=known.count + finding.count)
                return
        self.append(finding)
        if self.on_new:
            self.on_new(finding)

    @property
    def errors(self) -> "Findings":
        return Findings(finding for finding in self if finding.severity == "error")

    @property
    def warnings(self) -> "Findings":
        return Findings(finding for finding in self if finding.severity == "warning")

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "No findings."

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return as_html(map(Finding.with_source, self) if self else [repr(self)])


def checked_kinds(waive: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(waive, Iterable):
        raise TypeError(
            f"waive = {waive!r} names no finding; pass a kind such as 'race', or several."
        )
    kinds = (waive,) if isinstance(waive, str) else tuple(waive)
    for kind in kinds:
        require_choice("waive", kind, ERRORS + WARNINGS)
    return kinds


def as_html(lines: Iterable[str]) -> str:
    """What follows a line break in one of `lines` is code."""
    parts = [escape(line).partition("\n") for line in lines]
    body = "".join(f"<p>{text}</p>{code and f'<pre>{code}</pre>'}" for text, _, code in parts)
    return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


def statement_at(file: str, line: int) -> str:
    """The source at a line, with the other lines of a statement that is wrapped over several."""
    lines, first, last = linecache.getlines(file), line, line
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(lines))):  # Inner statements come later.
            if isinstance(node, ast.stmt):
                body = getattr(node, "body", None)
                end = body[0].lineno - 1 if body else node.end_lineno or 0
                if node.lineno <= line <= end:
                    first, last = node.lineno, end
    return textwrap.dedent("".join(lines[max(first, 1) - 1 : last])).strip()


def place_name(file: str, line: int) -> str:
    """A notebook's cell has a file name that means nothing to its author."""
    name = shell() and shell().compile.format_code_name(file)
    return f"{' '.join(name) if name else file}:{line}"
