"""The code of one Triton launch."""

import re
from functools import cached_property

from workbench.codegen.code import Code, Inspection
from workbench.codegen.scalar_accesses import scalar_access_warning
from workbench.emulator.ir import Type
from workbench.emulator.ir.layouts import fields_of, layout_of
from workbench.emulator.ir.stages import read
from workbench.emulator.operations.matrix_instructions import scaled_formats
from workbench.emulator.overflow import Storages, overflows
from workbench.instructions import Instruction
from workbench.lanes import Layout
from workbench.triton_support.assembly import binary_hash, read_instructions
from workbench.triton_support.launch import Launch

_LOADING = re.compile(r"^tt\.load|buffer_load|async_copy_global")
_FP4_INSTRUCTION = re.compile(r"mxf4|f8f6f4")


class GpuCode(Code):
    def __init__(self, launch: Launch, known: Storages = ()) -> None:
        self._known = known
        self.name, self.target = launch.compiled.name, launch.target.name
        self._launch, self._stages = launch, launch.compiled.asm
        self._is_nvidia = launch.target.is_nvidia

    @property
    def assembly(self) -> str:
        return str(self._stages["ptx" if self._is_nvidia else "amdgcn"])

    @property
    def ir(self) -> dict[str, str]:
        return {
            stage: self._stages[stage]
            for stage in ("ttir", "ttgir", "llir")
            if stage in self._stages
        }

    @cached_property
    def code_hash(self) -> str:
        return binary_hash(self._stages["cubin" if self._is_nvidia else "hsaco"])

    @property
    def registers(self) -> int:
        return self._launch.kernel.usage[0]

    @property
    def spill_bytes(self) -> int:
        return self._launch.kernel.usage[1]

    @property
    def shared_bytes(self) -> int:
        return int(self._launch.compiled.metadata.shared)

    @property
    def occupancy(self) -> float | None:
        return self._launch.kernel.occupancy.share

    @property
    def limited_by(self) -> str | None:
        return self._launch.kernel.occupancy.limited_by

    @property
    def obstacles(self) -> tuple[str, ...]:
        return tuple(self._launch.obstacles())

    @property
    def fp4(self) -> str | None:
        if not self._fp4_formats:
            return None
        return "native" if any(map(_FP4_INSTRUCTION.search, self.matrix_ops)) else "emulated"

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """Each register layout on the largest tile that has it, those of loads first."""
        operations = read(self._launch.kernel, "ttgir").operations
        largest: dict[str | None, Type] = {}
        for op in sorted(operations, key=lambda op: not _LOADING.search(op.name)):
            for tile in (*op.operand_types, *op.result_types):
                known = largest.get(tile.layout, tile)
                largest[tile.layout] = max(known, tile, key=lambda x: (len(x.shape), x.size))
        whole = [tile for tile in largest.values() if "parent" not in fields_of(tile)]
        return tuple(layout for layout in map(layout_of, whole) if layout is not None)

    @property
    def config(self) -> str | None:
        return None if self._launch.config is None else str(self._launch.config)

    @cached_property
    def other_configs(self) -> Inspection:
        return Inspection(GpuCode(each, self._known) for each in self._launch.other_configs())

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        found = [scalar_access_warning(self._launch)]
        if self.spill_bytes:
            found.append(
                f"Spills: {self.spill_bytes} bytes a thread do not fit in its {self.registers} "
                "registers; use a smaller block, or loop over it."
            )
        found += [f"Cannot launch: {reason}." for reason in self._launch.obstacles()]
        found += [f"Overflow: {finding!r}" for finding in overflows(self._launch, self._known)]
        if self.fp4 == "emulated" and self._launch.target.has_native_fp4:
            wide = sorted(self._fp4_formats & {"bf16", "f16"})
            need = (
                f"both operands in FP4 or FP8, and one is {wide[0]}"
                if wide
                else "larger tiles (128 rows on sm_100)"
            )
            found.append(
                f"FP4 is emulated, though {self.target} has instructions for it; they need {need}."
            )
        return tuple(filter(None, found))

    @cached_property
    def _fp4_formats(self) -> set[str]:
        """The operands' formats, of each `tl.dot_scaled` that has an FP4 one."""
        if self._launch.kernel.why_it_cannot_run:
            return set()
        pairs = map(scaled_formats, read(self._launch.kernel, "ttir").named("tt.dot_scaled"))
        return {name for pair in pairs if "e2m1" in pair for name in pair}

    @cached_property
    def _instructions(self) -> list[Instruction]:
        return read_instructions(self._stages)
