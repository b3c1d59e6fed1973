"""A kernel as Triton specializes it for some arguments, and what the compiler makes of it."""

import copy
import hashlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource, make_backend
from triton.language import constexpr
from triton.runtime.jit import JITCallable, compute_cache_key, create_function_from_signature

from workbench.triton_support.driver import describing, gpu_target
from workbench.triton_support.occupancy import Occupancy, occupancy
from workbench.triton_support.targets import CompileError, Target
from workbench.triton_support.usage import read_usage

TRITON_FOLDER = f"{Path(triton.__file__).parent}/"
_KEPT_KERNELS = 256
_DESCRIPTOR = "tt.tensordesc"

Stage = Literal["ttir", "pointers", "coalesced", "ttgir"]
"""The first is the front end's output, and the last is what goes to LLVM. "pointers" is TTIR with
its tensor descriptors turned into pointers, and "coalesced" is that with each access's layout."""


@dataclass(eq=False)
class Specialization:
    source: Any
    options: Any
    target: Target

    @property
    def name(self) -> str:
        return str(self.source.name)

    @property
    def module(self) -> str:
        return str(self.source.fn.fn.__module__)

    @property
    def defined_at(self) -> tuple[str, int]:
        return self.source.fn.fn.__code__.co_filename, self.source.fn.starting_line_number

    @property
    def is_gluon(self) -> bool:
        return bool(self.source.fn.is_gluon())

    @cached_property
    def compiled(self) -> Any:
        """Triton's `CompiledKernel`, down to the binary. Triton keeps it on disk.

        Its key there leaves out the names of files, which findings need, and does not follow a
        helper that a notebook defines anew. So both are added.
        """
        with self._compiling():
            used = _dependencies(self.source.fn, {}).values()
            text = repr([self.source.hash(), *map(_described, used)])
            source = copy.copy(self.source)
            source.hash = hashlib.sha256(text.encode()).hexdigest
            return triton.compile(source, gpu_target(self.target), vars(self.options))

    @property
    def threads(self) -> int:
        """The threads of one program."""
        return int(self.options.num_warps) * self.target.warp_size

    @property
    def occupancy(self) -> Occupancy:
        return occupancy(self.target, self.threads, self.usage[0], self.compiled.metadata.shared)

    @property
    def uses_descriptors(self) -> bool:
        return _DESCRIPTOR in self.compiled.asm["ttir"]

    def ir(self, stage: Stage) -> str:
        """The kernel's IR in MLIR's generic form."""
        text = self.compiled.asm["ttgir" if stage == "ttgir" else "ttir"]
        to_pointers = stage in ("pointers", "coalesced") and self.uses_descriptors
        module, context = self._parsed(_hide_float_extrema(text) if to_pointers else text)
        manager, target = ir.pass_manager(context), self.target
        if to_pointers:
            passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
            passes.common.add_canonicalizer(manager)
            passes.common.add_cse(manager)
        if stage == "coalesced":
            name, warps = f"{target.backend}:{target.arch}", self.options.num_warps
            passes.ttir.add_convert_to_ttgpuir(manager, name, warps, target.warp_size, 1)
            passes.ttgpuir.add_coalesce(manager)
        with self._compiling():
            manager.run(module, stage)
        text = _generic_form(module, context)
        return _restore_float_extrema(text) if to_pointers else text

    def supposing(self, aligned: list[tuple[int, ...]], ones: list[int]) -> "Specialization":
        """Specialize the kernel as if some arguments were multiples of 16 and others were 1."""
        source, facts = self.source, dict(self.source.attrs)
        for path in aligned:
            facts[path] = [*facts.get(path, []), ["tt.divisibility", 16]]
        for index in ones:
            facts.pop((index,), None)
        signature = source.signature | {source.fn.arg_names[index]: "constexpr" for index in ones}
        constants = source.constants | {(index,): 1 for index in ones}
        return changed(self, source=type(source)(source.fn, signature, constants, facts))

    @cached_property
    def usage(self) -> tuple[int, int]:
        """The registers of one thread, and the bytes that it spills."""
        return read_usage(self.compiled)

    def _parsed(self, text: str) -> tuple[Any, Any]:
        context = ir.context()
        ir.load_dialects(context)
        _backend(self.target).load_dialects(context)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            return ir.parse_mlir_module(file.name, context), context

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            with describing(self.target):  # `tl.target_info` asks the driver.
                yield
        except Exception as error:
            message = f"{self.name} does not compile for {self.target.name}: {_reasons(error)}"
            raise CompileError(message) from error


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
        pattern = rf"(?<=atomic_rmw_op = ){int(disguise)}(?= .*-> tensor<[\dx]+b?f16)"
        generic = re.sub(pattern, str(int(kind)), generic)
    return generic


def _generic_form(module: Any, context: Any) -> str:
    """The bindings have no switch for it, though its one grammar holds for every operation and
    release. MLIR falls back to it for a module with a stray attribute."""
    module.set_attr("generic", ir.builder(context).get_unit_attr())
    return str(module.str())


def specialize(
    kernel: Any, target: Target, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Specialization, dict[str, Any]]:
    """Return the kernel that these arguments would launch, and the arguments by name."""
    debug = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
    kwargs = {**kwargs, "debug": debug}
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)

    backend, known = _backend(target), _known(kernel, target)
    arguments, traits, options = known.binder(*args, **kwargs)
    language = triton.knobs.language
    key = compute_cache_key(known.keys, traits, options), language.fp32_default
    if key not in known.specializations:
        options, signature, constants, facts = kernel._pack_args(
            backend, kwargs, arguments, traits, options
        )
        source = _source_type(kernel)(kernel, signature, constants, facts)
        known.specializations[key] = Specialization(source, options, target)
    return known.specializations[key], arguments


@dataclass
class _Known:
    """What has been compiled of one kernel for one target. Triton's own caches stay untouched."""

    binder: Any
    dependencies: list[object]
    keys: dict[Any, str] = field(default_factory=dict)
    specializations: dict[object, Specialization] = field(default_factory=dict)


_kernels: dict[tuple[int, Target], _Known] = {}


def _known(kernel: Any, target: Target) -> _Known:
    dependencies = list(_dependencies(kernel, {}).values())
    known = _kernels.pop((id(kernel), target), None)
    if known is None or list(map(id, known.dependencies)) != list(map(id, dependencies)):
        backend = _backend(target)
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        known = _Known(binder, dependencies)
    _kernels[id(kernel), target] = known
    for oldest in list(_kernels)[:-_KEPT_KERNELS]:
        _kernels.pop(oldest, None)
    return known


def _dependencies(function: Any, found: dict[int, object]) -> dict[int, object]:
    """A kernel's source, helpers and constants, any of which a notebook may have defined anew."""
    found[id(function)], found[id(function.src)] = function, function.src
    for value in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if isinstance(value, JITCallable) and id(value) not in found:
            _dependencies(value, found)
        elif isinstance(value, constexpr | int | float | str):
            found[id(value)] = value
    return found


def _described(dependency: Any) -> object:
    if not isinstance(dependency, JITCallable):
        return dependency
    return dependency.fn.__code__.co_filename, dependency.starting_line_number


def _source_type(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


@cache
def _backend(target: Target) -> Any:
    return make_backend(gpu_target(target))


def _reasons(error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    reasons = ""
    for cause in causes:
        if (reason := str(cause).strip()) not in reasons:
            reasons = f"{reasons}\n{reason}".lstrip()
    if "PassManager" in reasons:
        reasons += "\nOne of Triton's passes failed, and wrote why to standard error."
    return reasons
