"""Compile a function and all that it calls once more, and keep the LLVM IR of both ends.

Numba optimizes each function before its callers see it, and keeps only the result. A *twin* is a
second dispatcher of the same Python function, with the same options. While twins compile, every
call goes to a twin, so the originals and their disk caches are neither read nor written. Numba is
patched only while we hold its compiler lock, so no other thread's compile sees the patches.
"""

import ast
import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from inspect import isgeneratorfunction
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from llvmlite import binding as llvm
from numba.core import debuginfo, sigutils, types
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler import Flags
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu_options import FastMathOptions
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher, cpu_target
from numba.np import arrayobj
from numba.parfors.parfor import Parfor
from numba.parfors.parfor_lowering import ParforLower

from workbench.codegen.numba_loops.line_table import LineTable
from workbench.patches import replace


class _Stages(NamedTuple):
    unoptimized: str
    """Without the functions that it calls."""
    optimized: str


_stages: WeakKeyDictionary[Any, _Stages] = WeakKeyDictionary()
_twins_of_numbas_own: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_compiling: list["Twins"] = []
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Edit:
    """A change to all of the user's functions, to see what it would do."""

    fastmath: frozenset[str] = frozenset()
    """Flags to add."""
    options: Mapping[str, object] = field(default_factory=dict)
    unsigned_indices: bool = False
    """Such code is only to be read: x[-1] is out of bounds in it."""
    contiguous_arrays: bool = False
    indexed_loops: bool = False
    """Compile `for value in x` as a loop over x[i]."""


class Twins:
    """The twins of one compile. Those of Numba's own functions are shared."""

    def __init__(self, edit: Edit | None = None) -> None:
        self._edit = edit
        self._twins: dict[Any, Any] = {}
        self._tables: dict[Any, LineTable] = {}
        self._subroutines: dict[Any, Any] = {}
        self._lowering: LineTable | None = None
        self._edit_here = Edit()  # What applies to the statement that is being lowered.

    def compile(self, function: Any, arguments: tuple[Any, ...], returns: Any = None) -> Any:
        """Numba's CompileResult, which keeps these twins alive."""
        if self._edit and self._edit.contiguous_arrays:
            arguments, returns = tuple(map(_contiguous, arguments)), None
        with self._in_place_of_the_originals():
            twin = self._twin(function)
            if arguments not in twin.overloads:
                twin.disable_compile(False)
                twin.compile(returns(*arguments) if returns else arguments)
        compiled = twin.overloads[arguments]
        metadata = {name: x for name, x in compiled.metadata.items() if name != "timers"}
        return compiled._replace(metadata=metadata | {"twins": self})

    def _twin(self, function: Any) -> Any:
        if isinstance(function, Rewritten) and self._edit:
            return self._twin(function.original)
        if isinstance(function, _Twin | Rewritten) or not isinstance(function, CPUDispatcher):
            return function
        is_numbas = str(function.py_func.__module__).startswith("numba.")
        known = _twins_of_numbas_own if is_numbas else self._twins
        if function not in known:
            known[function] = _Twin(function, None if is_numbas else self._edit)
            _copy_stated_signatures(function, known[function])
        return known[function]

    @contextmanager
    def _in_place_of_the_originals(self) -> Iterator[None]:
        with global_compiler_lock, ExitStack() as undo:
            if not _compiling:
                _patch_numba(undo)
            replace(undo, cpu_target.target_context, "cached_internal_func", self._subroutines)
            _compiling.append(self)
            undo.callback(_compiling.pop)
            undo.callback(self._tables.clear)
            yield

    def _lower(self, lowering: Any, statement: Any, emit: Callable[[], None]) -> None:
        if lowering not in self._tables:
            self._tables[lowering] = LineTable(lowering, self._lowering)
        before = self._lowering, self._edit_here
        table = self._lowering = self._tables[lowering]
        self._edit_here = (table.is_users(statement.loc.filename) and self._edit) or Edit()
        try:
            table.lower(statement, emit)
        finally:
            self._lowering, self._edit_here = before


def _patch_numba(undo: ExitStack) -> None:
    start, lower, fix_index = Lower.init, Lower.lower_inst, arrayobj.fix_integer_index
    lower_parallel, next_item = ParforLower.lower_inst, arrayobj._getitem_array_single_int
    finalize, optimize = CPUCodeLibrary.finalize, CPUCodeLibrary._optimize_final_module

    def dispatcher(its_type: Any) -> Any:
        function = its_type._get_object()
        return _compiling[-1]._twin(function) if global_compiler_lock.is_locked() else function

    def start_without_debug_info(lowering: Any) -> None:
        lowering.debuginfo = debuginfo.DummyDIBuilder(None, None, None, None)
        start(lowering)

    def lower_with_lines(lowering: Any, statement: Any) -> None:
        _compiling[-1]._lower(lowering, statement, partial(lower, lowering, statement))

    def lower_parfor(lowering: Any, statement: Any) -> None:
        if not isinstance(statement, Parfor):
            return lower_with_lines(lowering, statement)
        _compiling[-1]._lower(lowering, statement, partial(lower_parallel, lowering, statement))

    def index(context: Any, builder: Any, its_type: Any, value: Any, size: Any) -> Any:
        if _compiling[-1]._edit_here.unsigned_indices:
            return context.cast(builder, value, its_type, types.intp)
        return fix_index(context, builder, its_type, value, size)

    def item(context: Any, builder: Any, gives: Any, its_type: Any, array: Any, at: Any) -> Any:
        if _compiling[-1]._edit_here.indexed_loops and (its_type.ndim, its_type.layout) == (1, "C"):
            return arrayobj.load_item(context, builder, its_type, builder.gep(array.data, [at]))
        return next_item(context, builder, gives, its_type, array, at)

    def keep_unoptimized(library: Any) -> None:
        _stages[library] = _Stages(str(library._final_module), "")
        finalize(library)

    def keep_optimized(library: Any) -> None:  # Code generation goes on to change the module.
        optimize(library)
        _stages[library] = _stages[library]._replace(optimized=str(library._final_module))

    replace(undo, types.Dispatcher, "dispatcher", property(dispatcher))
    replace(undo, Lower, "init", start_without_debug_info)
    replace(undo, Lower, "lower_inst", lower_with_lines)
    replace(undo, ParforLower, "lower_inst", lower_parfor)
    replace(undo, arrayobj, "fix_integer_index", index)
    replace(undo, arrayobj, "_getitem_array_single_int", item)
    replace(undo, CPUCodeLibrary, "finalize", keep_unoptimized)
    replace(undo, CPUCodeLibrary, "_optimize_final_module", keep_optimized)


class _Twin(CPUDispatcher):  # type: ignore[misc]
    def __init__(self, original: Any, edit: Edit | None) -> None:
        pipeline = original._compiler.pipeline_class
        super().__init__(original.py_func, original.locals, original.targetoptions, pipeline)
        self._originals, self._edit = original.overloads, edit

    def compile(self, signature: Any) -> Any:
        arguments = tuple(sigutils.normalize_signature(signature)[0])
        options = self.targetoptions | _inherited(self._originals.get(arguments))
        if self._edit:
            options |= self._edit.options
            if self._edit.fastmath:
                flags = FastMathOptions(options.get("fastmath", False)).flags
                options["fastmath"] = flags | self._edit.fastmath
        self._compiler.targetoptions = options
        return super().compile(signature)


def _inherited(compiled: Any) -> dict[str, object]:
    """A function takes these options from whichever caller first had it compiled."""
    if compiled is None or not compiled.fndesc.abi_tags:
        return {}
    flags = Flags.demangle(compiled.fndesc.abi_tags[0])
    fastmath = re.search(r"FastMathOptions\((\{.*?\})\)", flags)
    return {
        "fastmath": ast.literal_eval(fastmath[1]) if fastmath else False,
        "error_model": "numpy" if re.search(r"error_model=.?numpy", flags) else "python",
    }


def _contiguous(its_type: Any) -> Any:
    is_strided = isinstance(its_type, types.Array) and its_type.layout == "A"
    return its_type.copy(layout="C") if is_strided else its_type


def _copy_stated_signatures(original: Any, other: Any) -> None:
    if not original._can_compile:
        for signature in original.nopython_signatures:
            other.compile(signature)
        other.disable_compile()


def why_not_rewritable(function: Any) -> str | None:
    if isgeneratorfunction(function.py_func):
        return "is a generator"
    return "is compiled in object mode" if function.targetoptions.get("forceobj") else None


class Rewritten(CPUDispatcher):  # type: ignore[misc]
    """A Numba function whose code is its twin's, after `rewrite` has changed the LLVM IR."""

    def __init__(self, original: Any) -> None:
        # A caller that inlined the Python would not get this code.
        options = {name: x for name, x in original.targetoptions.items() if name != "inline"}
        super().__init__(original.py_func, original.locals, options)
        self.original = original
        self._compiler.compile = self._compile_rewritten
        _copy_stated_signatures(original, self)

    def rewrite(self, compiled: Any) -> str:
        raise NotImplementedError

    def enable_caching(self) -> None:
        raise ValueError(f"{self.__name__} would share its original's disk cache; do not cache it.")

    def _compile_rewritten(self, arguments: Any, returns: Any) -> Any:
        compiled = Twins().compile(self.original, tuple(arguments), returns)
        return _with_code(compiled, self.rewrite(compiled))


def optimized_ir(compiled: Any) -> str:
    return _stages[compiled.library].optimized


def unoptimized_module(compiled: Any) -> Any:
    """The function, linked as Numba links it, with all that it calls and no loop yet vectorized."""

    def linked(library: Any) -> Any:
        module = llvm.parse_assembly(_stages[library].unoptimized)
        for callee in dict.fromkeys(library._linking_libraries):
            module.link_in(for_linking(callee), preserve=True)
        return module

    @cache
    def for_linking(library: Any) -> Any:
        if library not in _stages:  # Numba's runtime, or a C callback.
            return library._get_module_for_linking()
        module = linked(library)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module

    return linked(compiled.library)


def _with_code(compiled: Any, text: str) -> Any:
    """Load IR as it is. The JIT already has its names, so they become new or private."""
    module, suffix = llvm.parse_assembly(text), f"_{next(_serial_numbers)}"
    old = compiled.fndesc
    entries = (old.llvm_func_name, old.llvm_cpython_wrapper_name, old.llvm_cfunc_wrapper_name)
    for function in module.functions:
        if function.name in entries:
            function.name += suffix
        elif not function.is_declaration:
            function.linkage = "internal"
    module.verify()
    descriptor = copy.copy(old)
    descriptor.mangled_name += suffix

    library = compiled.library.codegen.create_library(compiled.library.name)
    _stages[library] = _Stages(str(module), str(module))
    library._reload_init = compiled.library._reload_init
    library._final_module.link_in(module)
    library._finalize_final_module()
    context = compiled.target_context
    entry_point = context.get_executable(library, descriptor, compiled.environment)
    context.insert_user_function(entry_point, descriptor, [library])
    return compiled._replace(entry_point=entry_point, fndesc=descriptor, library=library)
