"""What `wb.inspect` returns, and how it is shown."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from workbench.arguments import require_choice
from workbench.instructions import Instruction, Role, by_kind, by_width, main_width
from workbench.triton_support.targets import TARGETS

if TYPE_CHECKING:
    import pandas as pd

    from workbench.lanes import Layout


class Code(ABC):
    """The machine code of one launch. Counts are of instructions in its text, not of runs."""

    name: str
    target: str

    @property
    @abstractmethod
    def assembly(self) -> str:
        """PTX, AMDGCN, x86 or AArch64."""

    @property
    @abstractmethod
    def code_hash(self) -> str:
        """Equal for equal machine code, whatever the names, addresses and source lines."""

    @property
    @abstractmethod
    def registers(self) -> int:
        """Registers a thread on a GPU; vector registers in use on a CPU."""

    @property
    @abstractmethod
    def spill_bytes(self) -> int:
        """Bytes a thread that did not fit in registers."""

    @property
    @abstractmethod
    def warnings(self) -> tuple[str, ...]:
        """What is likely to make this code slow, or to stop it from launching."""

    @property
    @abstractmethod
    def _instructions(self) -> list[Instruction]: ...

    @property
    def loads(self) -> dict[int, int]:
        """Load instructions by their width in bits."""
        return by_width(self._instructions, "load")

    @property
    def stores(self) -> dict[int, int]:
        return by_width(self._instructions, "store")

    @property
    def load_bits(self) -> int | None:
        """The width that carries most of the loaded bytes; None without loads."""
        return self._main_width("load")

    @property
    def store_bits(self) -> int | None:
        return self._main_width("store")

    @property
    def vector_bits(self) -> int | None:
        """On a CPU, the width that does most of the arithmetic."""
        return self._main_width("arithmetic", "fma")

    def _main_width(self, *roles: Role) -> int | None:
        return main_width(by_width(self._instructions, *roles))

    @property
    def fma_ops(self) -> dict[str, int]:
        """On a CPU, fused multiply-adds by kind."""
        return by_kind(self._instructions, "fma")

    @property
    def cross_lane_ops(self) -> dict[str, int]:
        return by_kind(self._instructions, "cross-lane")

    @property
    def matrix_ops(self) -> dict[str, int]:
        """Matrix instructions by kind; on a CPU, integer dot products."""
        return by_kind(self._instructions, "matrix")

    @property
    def bulk_copies(self) -> dict[str, int]:
        """Transfers by TMA, which no single thread makes and which so have no width."""
        return by_kind(self._instructions, "bulk copy")

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def occupancy(self) -> float | None:
        """On a GPU, the share of a multiprocessor's threads that this kernel can fill."""
        return None

    @property
    def limited_by(self) -> str | None:
        """What keeps the occupancy there: threads, programs, registers or shared memory."""
        return None

    @property
    def obstacles(self) -> tuple[str, ...]:
        """Why the target would refuse to launch it."""
        return ()

    @property
    def fp4(self) -> str | None:
        """How a `tl.dot_scaled` on FP4 is done: "native" or "emulated". None without one."""
        return None

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """How tiles are spread over lanes, starting with the loaded ones."""
        return ()

    @property
    def ir(self) -> dict[str, str]:
        """The text of each compiler stage, by name."""
        return {}

    @property
    def config(self) -> str | None:
        """The autotuner's configuration that this is."""
        return None

    @property
    def other_configs(self) -> Inspection:
        """The configurations that an autotuner would also try, compiled on first use."""
        return Inspection()

    def lines(self, role: Role = "load") -> list[str]:
        """The lines of one role: "load", "store", "cross-lane", "matrix", "fma" or "bulk copy"."""
        roles = ("load", "store", "cross-lane", "matrix", "fma", "bulk copy")
        require_choice("role", role, roles)
        return [each.text for each in self._instructions if each.role == role]

    def _facts(self) -> dict[str, str]:
        facts = {
            "autotuned, shown at": self.config,
            "loads": _spell_counts(self.loads, " bits"),
            "stores": _spell_counts(self.stores, " bits"),
            "bulk copies": _spell_counts(self.bulk_copies),
            "arithmetic": self.vector_bits and f"{self.vector_bits} bits",
            "fma": _spell_counts(self.fma_ops),
            "registers": str(self.registers),
            "spills": f"{self.spill_bytes} bytes",
            "shared memory": self.shared_bytes and f"{self.shared_bytes} bytes",
            "occupancy": self.limited_by and f"{self.occupancy:.0%}, limited by {self.limited_by}",
            "cross-lane": _spell_counts(self.cross_lane_ops),
            "matrix": _spell_counts(self.matrix_ops),
            "FP4": self.fp4,
            "code hash": self.code_hash,
        }
        return {label: fact for label, fact in facts.items() if fact}

    def __repr__(self) -> str:
        lines = [f"{label}: {fact}" for label, fact in self._facts().items()]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n  ".join([f"{self.name} for {self.target}", *lines])

    def _repr_html_(self) -> str:
        facts = [*self._facts().items(), *(("⚠ warning", text) for text in self.warnings)]
        rows = "".join(
            f"<tr><th>{label}</th><td style='text-align:left'>{escape(fact)}</td></tr>"
            for label, fact in facts
        )
        title = f"<b><code>{escape(self.name)}</code> for {self.target}</b>"
        return f"<div class='tex2jax_ignore mathjax_ignore'>{title}<table>{rows}</table></div>"


class Inspection(tuple[Code, ...]):
    """The code of each launch, in order."""

    _for_target: Callable[[str], Inspection] | None = None

    def fits(self) -> pd.DataFrame:
        """Inspect the same call for every GPU: a row for each, and for each of its kernels."""
        import pandas as pd

        if self._for_target is None:
            raise ValueError("fits() is for what wb.inspect returns for a GPU target; pass one.")
        rows = []
        facts = ("registers", "spill_bytes", "shared_bytes", "occupancy", "limited_by")
        for target in TARGETS.values():
            head = {"target": target.name, "card": target.card}
            try:
                kernels = [code for _, code in self._for_target(target.name)._distinct()]
            except Exception as error:  # The launcher may refuse a GPU too.
                rows.append(
                    head | {"fits": False, "reason": str(error).strip().rpartition("\n")[2]}
                )
                continue
            for code in kernels:
                verdict = {
                    "kernel": code.name,
                    "fits": not code.obstacles,
                    "reason": "; ".join(code.obstacles),
                }
                rows.append(head | verdict | {name: getattr(code, name) for name in facts})
        return pd.DataFrame(rows, columns=["target", "card", "kernel", "fits", *facts, "reason"])

    @property
    def frame(self) -> pd.DataFrame:
        """A row a launch."""
        import pandas as pd

        columns = ["name", "target", "config", "load_bits", "store_bits", "registers"]
        columns += ["spill_bytes", "shared_bytes", "cross_lane_ops", "matrix_ops", "code_hash"]
        rows = [[getattr(code, column) for column in columns] for code in self]
        return pd.DataFrame(rows, columns=columns)

    def _distinct(self) -> list[tuple[str, Code]]:
        """Each distinct kernel once, after the numbers of the launches that use it."""
        launches: dict[tuple[str, str], list[int]] = {}
        for number, code in enumerate(self):
            launches.setdefault((code.name, code.code_hash), []).append(number)
        return [
            (f"[{first}]" + (f" and {len(rest)} more" if rest else ""), self[first])
            for first, *rest in launches.values()
        ]

    def __repr__(self) -> str:
        return "\n".join(f"{label} {code!r}" for label, code in self._distinct()) or "No launches."

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        if len(self) == 1:
            return self[0]._repr_html_()
        shown = [f"<p>Launch {label}</p>{code._repr_html_()}" for label, code in self._distinct()]
        return "".join(shown) or repr(self)


def _spell_counts(counts: Mapping[Any, int], unit: str = "") -> str:
    return ", ".join(f"{count} × {key}{unit}" for key, count in counts.items())
