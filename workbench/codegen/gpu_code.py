"""The code of one Triton launch."""

import re
from functools import cached_property

from workbench.codegen import gpu_assembly, triton_ir
from workbench.codegen.code import Code, Inspection
from workbench.codegen.instructions import Instruction
from workbench.codegen.scalar_accesses import scalar_access_warning
from workbench.lanes import Layout
from workbench.triton_support.launch import Launch
from workbench.triton_support.targets import FP4_TARGETS
from workbench.triton_support.usage import read_usage

_FP4_INSTRUCTION = re.compile(r"mxf4|f8f6f4")


class GpuCode(Code):
    def __init__(self, launch: Launch) -> None:
        self.name, self.target = launch.compiled.name, launch.target.name
        self._launch, self._stages = launch, launch.compiled.asm
        self._is_nvidia = launch.target.backend == "cuda"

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
        return gpu_assembly.binary_hash(self._stages["cubin" if self._is_nvidia else "hsaco"])

    @property
    def registers(self) -> int:
        return self._usage[0]

    @property
    def spill_bytes(self) -> int:
        return self._usage[1]

    @property
    def shared_bytes(self) -> int:
        return int(self._launch.compiled.metadata.shared)

    @property
    def fp4(self) -> str | None:
        if not self._fp4_formats:
            return None
        return "native" if any(map(_FP4_INSTRUCTION.search, self.matrix_ops)) else "emulated"

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        return triton_ir.layouts(self._stages["ttgir"])

    @property
    def config(self) -> str | None:
        return self._launch.config

    @cached_property
    def other_configs(self) -> Inspection:
        return Inspection(map(GpuCode, self._launch.other_configs()))

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        target = self._launch.target
        threads = self._launch.compiled.metadata.num_warps * target.warp_size
        found = [scalar_access_warning(self._launch)]
        if self.spill_bytes:
            found.append(
                f"Spills: {self.spill_bytes} bytes a thread do not fit in its {self.registers} "
                "registers; use a smaller block, or loop over it."
            )
        if threads > target.max_threads:
            found.append(
                f"Cannot launch: {threads} threads are past the limit of {target.max_threads}; "
                "lower num_warps."
            )
        if self.shared_bytes > target.shared_bytes:
            found.append(
                f"Cannot launch: {self.shared_bytes} bytes of shared memory are past the limit of "
                f"{target.shared_bytes}; use smaller blocks or lower num_stages."
            )
        if self.fp4 == "emulated" and self.target in FP4_TARGETS:
            wide = sorted(self._fp4_formats & {"bf16", "fp16"})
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
        return triton_ir.scaled_dot_formats(self._stages.get("ttir", ""))

    @cached_property
    def _usage(self) -> tuple[int, int]:
        return read_usage(self._launch.compiled)

    @cached_property
    def _instructions(self) -> list[Instruction]:
        return gpu_assembly.read_instructions(self._stages)
