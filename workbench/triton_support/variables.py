"""A kernel's TTIR with each assignment marked, so that every variable can be seen.

The compiler folds constants, merges equal expressions and forgets copies such as `m_i = m_new`, so
its own TTIR has only some of the names. Here its front end runs again, and puts a `tt.print` after
each assignment. The passes that follow keep those, with the right values.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler import make_backend
from triton.compiler.code_generator import CodeGenerator

from workbench import patches
from workbench.triton_support.driver import describing, gpu_target
from workbench.triton_support.errors import compiling
from workbench.triton_support.specialization import TRITON_FOLDER, Specialization

_PREFIX = "workbench variable "


class Assignment(NamedTuple):
    name: str
    function: str
    """The kernel, or the helper that has the line."""
    file: str
    line: int
    is_unsigned: bool


class Marked(NamedTuple):
    kernel: Specialization
    assignments: dict[str, Assignment]
    """By the prefix of the `tt.print` that marks each."""


@dataclass
class _Marking:
    assignments: dict[str, Assignment] = field(default_factory=dict)
    in_combiner: bool = False
    """A combiner must stay free of effects, and its values are single elements anyway."""


class _WithTtir:
    """A compiled kernel whose first stage has been replaced."""

    def __init__(self, compiled: Any, ttir: str) -> None:
        self._compiled, self.asm = compiled, {**compiled.asm, "ttir": ttir}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)


_marking: ContextVar[_Marking | None] = ContextVar("marking", default=None)


def marked(kernel: Specialization) -> Marked | None:
    """Return None for a kernel that was given as IR."""
    if kernel.function is None or getattr(kernel.options, "ir_override", None):
        return None
    target, context, marking = gpu_target(kernel.target), ir.context(), _Marking()
    backend = make_backend(target)
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Callable[..., Any]] = {}
    with ExitStack() as stack:
        stack.callback(_marking.reset, _marking.set(marking))
        stack.enter_context(_patches.applied())
        stack.enter_context(compiling(kernel.name, kernel.target))
        stack.enter_context(describing(kernel.target))
        options = backend.parse_options(kernel.compile_options)
        backend.add_stages(stages, options, kernel.source.language)
        functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        module = kernel.source.make_ir(target, options, functions, modules, context)
        ttir = str(stages["ttir"](module, {}))
    compiled = _WithTtir(kernel.compiled, ttir)
    return Marked(Specialization(compiled, kernel.target), marking.assignments)


def _patch(undo: ExitStack) -> None:
    assign, body = CodeGenerator.visit_Assign, CodeGenerator.visit_compound_statement
    call = CodeGenerator.call_Function

    def visit_assign(self: Any, node: ast.Assign | ast.AnnAssign) -> None:
        assign(self, node)
        _mark(self, node.target if isinstance(node, ast.AnnAssign) else node.targets[0])

    def visit_body(self: Any, statements: Any) -> None:
        if isinstance(loop := self.cur_node, ast.For) and statements is loop.body:
            _mark(self, loop.target)
        body(self, statements)

    def call_function(self: Any, node: ast.AST, function: Any, *arguments: Any) -> Any:
        with ExitStack() as restore:
            if (marking := _marking.get()) and tl.core.is_builtin(function):
                patches.replace(restore, marking, "in_combiner", True)
            return call(self, node, function, *arguments)

    patches.replace(undo, CodeGenerator, "visit_Assign", visit_assign)
    patches.replace(undo, CodeGenerator, "visit_compound_statement", visit_body)
    patches.replace(undo, CodeGenerator, "call_Function", call_function)


_patches = patches.SharedPatches(_patch)


def _mark(generator: Any, target: ast.expr) -> None:
    marking = _marking.get()
    if marking is None or marking.in_combiner or generator.file_name.startswith(TRITON_FOLDER):
        return
    if isinstance(target, ast.Tuple):
        for member in target.elts:
            _mark(generator, member)
    elif isinstance(target, ast.Name) and target.id != "_":
        place = generator.jit_fn.__name__, generator.file_name, generator.begin_line + target.lineno
        for name, tile in _tiles(generator, target.id, generator.lscope.get(target.id)):
            prefix = f"{_PREFIX}{len(marking.assignments)}"
            marking.assignments[prefix] = Assignment(name, *place, tile.dtype.is_int_unsigned())
            generator.builder.create_print(prefix, False, [tile.handle], [True])


def _tiles(generator: Any, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A tuple's members are named as `pair[0]`. Block pointers and descriptors are left out."""
    if isinstance(value, tl.tuple):
        for index, member in enumerate(value):
            yield from _tiles(generator, f"{name}[{index}]", member)
    elif isinstance(value, tl.constexpr) and isinstance(value.value, int):  # Of `tl.static_range`.
        yield name, generator.semantic.to_tensor(value.value)
    elif isinstance(value, tl.tensor):
        is_block_pointer = value.dtype.is_ptr() and value.dtype.element_ty.is_block()
        if not (is_block_pointer or value.dtype == tl.void):
            yield name, value
