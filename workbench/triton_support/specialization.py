"""A kernel as Triton specializes it for some arguments, and what the compiler makes of it."""

import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource, make_backend

from workbench.triton_support.driver import gpu_target
from workbench.triton_support.errors import compiling
from workbench.triton_support.occupancy import Occupancy, occupancy
from workbench.triton_support.targets import Target
from workbench.triton_support.usage import read_usage

TRITON_FOLDER = f"{Path(triton.__file__).parent}/"
_DESCRIPTOR = "tt.tensordesc"

Stage = Literal["ttir", "pointers", "coalesced", "ttgir"]
"""The first is the front end's output, and the last is what goes to LLVM. "pointers" is TTIR with
its tensor descriptors turned into pointers, and "coalesced" is that with each access's layout."""


@dataclass(eq=False)
class Specialization:
    compiled: Any
    """Triton's `CompiledKernel`, down to the binary. It was made from a function or an IR file."""
    target: Target

    @property
    def source(self) -> Any:
        return self.compiled.src

    @cached_property
    def function(self) -> Any:
        """The `@triton.jit` function, or None for an IR file."""
        return self.source.fn if isinstance(self.source, ASTSource) else None

    @property
    def name(self) -> str:
        return str(self.source.name).removeprefix("@")

    @property
    def module(self) -> str:
        return "__main__" if self.function is None else str(self.function.fn.__module__)

    @property
    def defined_at(self) -> tuple[str, int]:
        if self.function is None:
            return self.source.path, 1
        return self.function.fn.__code__.co_filename, self.function.starting_line_number

    @property
    def is_gluon(self) -> bool:
        return self.function is not None and bool(self.function.is_gluon())

    @cached_property
    def starts_at(self) -> str:
        """The first stage that says what the kernel does. A file may stand in for any stage."""
        override = getattr(self.compiled.metadata, "ir_override", None)
        return str(Path(override).suffix[1:] if override else self.source.ext)

    @property
    def why_it_cannot_run(self) -> str | None:
        if self.is_gluon:
            return (
                "is a Gluon kernel. Those place their own threads and shared memory, which the "
                "emulator does not model; wb.inspect shows their code"
            )
        if self.starts_at not in ("ttir", "ttgir"):
            return f"is given as {self.starts_at}, and the emulator runs only TTIR and TTGIR"
        return None

    @property
    def constants(self) -> dict[tuple[int, ...], Any]:
        """The values that were compiled in, by their paths among the arguments."""
        return {} if self.function is None else self.source.constants

    @property
    def facts(self) -> dict[tuple[int, ...], Any]:
        """What the compiler was told of the other arguments."""
        return {} if self.function is None else self.source.attrs

    @cached_property
    def options(self) -> Any:
        """What it was compiled with. The metadata's own count has the warps that a pass added."""
        metadata, ttgir = self.compiled.metadata, self.compiled.asm.get("ttgir", "")
        warps = re.search(r'"ttg.num-warps" = (\d+)', ttgir)
        return metadata._replace(num_warps=int(warps[1])) if warps else metadata

    @property
    def compile_options(self) -> dict[str, Any]:
        """The same, to compile it again. Metadata has been through JSON, which has no tuples."""
        return {k: tuple(x) if type(x) is list else x for k, x in self.options._asdict().items()}

    def bound(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """Name the values that Triton's launcher takes: one for each entry of the signature."""
        signature = self.source.signature
        if len(values) != len(signature):
            raise TypeError(
                f"{self.name} takes {len(signature)} arguments, constants too, "
                f"and got {len(values)}."
            )
        if self.function is None:
            return {f"arg{index}": value for index, value in enumerate(values)}
        given = dict(zip(signature, values, strict=True))
        return {name: given.get(name) for name in self.function.arg_names}

    @property
    def threads(self) -> int:
        """The threads of one program."""
        return int(self.options.num_warps) * self.target.warp_size

    @property
    def occupancy(self) -> Occupancy:
        return occupancy(self.target, self.threads, self.usage[0], self.compiled.metadata.shared)

    @property
    def uses_descriptors(self) -> bool:
        return _DESCRIPTOR in self.compiled.asm[self.starts_at]

    def ir(self, stage: Stage) -> str:
        """The kernel's IR in MLIR's generic form."""
        if stage == "ttgir" or self.starts_at == "ttgir":
            text = _generic_form(*parsed(self.compiled.asm["ttgir"], self.target))
            # Without threads, a change of layout changes nothing.
            return (
                text if stage == "ttgir" else text.replace('"ttg.convert_layout"', '"tt.bitcast"')
            )
        text = self.compiled.asm["ttir"]
        to_pointers = stage in ("pointers", "coalesced") and self.uses_descriptors
        module, context = parsed(_hide_float_extrema(text) if to_pointers else text, self.target)
        manager, target = ir.pass_manager(context), self.target
        if to_pointers:
            passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
            passes.common.add_canonicalizer(manager)
            passes.common.add_cse(manager)
        if stage == "coalesced":
            name, warps = f"{target.backend}:{target.arch}", self.options.num_warps
            passes.ttir.add_convert_to_ttgpuir(manager, name, warps, target.warp_size, 1)
            passes.ttgpuir.add_coalesce(manager)
        with compiling(self.name, target):
            manager.run(module, stage)
        text = _generic_form(module, context)
        return _restore_float_extrema(text) if to_pointers else text

    @cached_property
    def usage(self) -> tuple[int, int]:
        """The registers of one thread, and the bytes that it spills."""
        return read_usage(self.compiled)


def parsed(text: str, target: Target) -> tuple[Any, Any]:
    """MLIR's module for some IR, and the context that must outlive it."""
    context = ir.context()
    ir.load_dialects(context)
    make_backend(gpu_target(target)).load_dialects(context)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        return ir.parse_mlir_module(file.name, context), context


def _hide_float_extrema(ttir: str) -> str:
    """Only TMA has a min and a max of floats, so the pass that makes pointers refuses them. They
    go through it as `and` and `or`, which no float has otherwise."""
    for kind, disguise in (("min", "and"), ("max", "or")):
        ttir = re.sub(rf"(?<=tt\.descriptor_reduce ){kind}(?=,.*xb?f16>)", disguise, ttir)
    return ttir


def _restore_float_extrema(generic: str) -> str:
    for kind, disguise in (
        (ir.ATOMIC_OP.MIN, ir.ATOMIC_OP.AND),
        (ir.ATOMIC_OP.MAX, ir.ATOMIC_OP.OR),
    ):
        pattern = rf"(?<=atomic_rmw_op = ){disguise.value}(?= .*-> tensor<[\dx]+b?f16)"
        generic = re.sub(pattern, str(kind.value), generic)
    return generic


def _generic_form(module: Any, context: Any) -> str:
    """The bindings have no switch for it, though its one grammar holds for every operation and
    release. MLIR falls back to it for a module with a stray attribute."""
    module.set_attr("generic", ir.builder(context).get_unit_attr())
    return str(module.str())
