"""Where an inf or a NaN was made, as the user is told."""

import linecache
from dataclasses import dataclass

from workbench.emulator.findings import as_html, place_name


@dataclass(frozen=True, repr=False)
class Origin:
    kind: str
    """One of "arithmetic", "constant", "input", "unwritten", "torch" and "unknown"."""
    value: float
    deed: str
    """What happened, as in "computes 0 / 0 = nan"."""
    file: str | None = None
    line: int | None = None
    kernel: str | None = None
    """It is None outside a kernel, and so are `launch` and `program`."""
    launch: int | None = None
    """The launch's number, counted from 0 through the call."""
    program: tuple[int, ...] | None = None
    element: tuple[int, ...] | None = None
    """Its index in the tile."""
    operands: tuple[float, ...] = ()
    then: "Origin | None" = None
    """If this inf is a NaN by the time it reaches the output, where it became one."""
    meant: "Origin | None" = None
    """If this NaN was made of an inf that is no fault, such as a mask's, where that came from."""
    output: str | None = None
    """An element that it reaches, such as "output[3, 0]"."""

    @property
    def source(self) -> str:
        return linecache.getline(self.file or "", self.line or 0).strip()

    def lines(self) -> list[str]:
        """Sentences, some with their line of code after a line break."""
        lines = [self._sentence()]
        if self.then:
            lines.append(f"It turns into NaN at {self.then._sentence()}")
        if self.meant:
            lines.append(f"The {self.meant.value} is taken as meant: {self.meant._sentence()}")
        return lines + [f"It reaches {self.output}."] * bool(self.output)

    def _sentence(self) -> str:
        if self.file is None:
            return f"{self.deed}."
        subject = f"in {self.kernel}, program {self.program} " if self.kernel else ""
        element = f" (element {list(self.element)})" if self.element else ""
        sentence = f"{place_name(self.file, self.line or 0)}: {subject}{self.deed}{element}."
        return f"{sentence}\n    {self.source}".rstrip()

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        return as_html(self.lines())
