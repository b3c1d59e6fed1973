"""Compile a launch's kernel again with something changed, to see what the change would do."""

import copy
import io
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir

from workbench.triton_support.caches import disk_key, keeping_the_folder
from workbench.triton_support.driver import describing, gpu_target
from workbench.triton_support.errors import as_compile_error, compiling
from workbench.triton_support.launch import Launch
from workbench.triton_support.specialization import Specialization, parsed
from workbench.triton_support.targets import CompileError


class Hint(NamedTuple):
    """What `tl.multiple_of` and its like put on the result of the `ordinal`th `operation`."""

    operation: str
    ordinal: int
    attribute: str
    sizes: tuple[int, ...]


class Change(NamedTuple):
    aligned: tuple[str, ...] = ()
    """These arguments are taken for multiples of 16."""
    constants: tuple[tuple[str, int], ...] = ()
    """These arguments are compiled in, with these values."""
    options: tuple[tuple[str, int], ...] = ()
    source: str | None = None
    """The kernel's text, with its lines where they were."""
    hints: tuple[Hint, ...] = ()
    """They go on the kernel's IR, so they come with no change of its arguments or source."""


def recompiled(launch: Launch, change: Change) -> Specialization | None:
    """Return None if the kernel does not compile so, or has no source to change."""
    kernel = launch.kernel
    if kernel.function is None or kernel.starts_at != "ttir":
        return None
    options = kernel.compile_options | dict(change.options)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            as_compile_error(),
            compiling(kernel.name, kernel.target),
            describing(kernel.target),
            keeping_the_folder(),
            redirect_stdout(io.StringIO()),  # Triton prints all of the PTX that ptxas refuses.
        ):
            source = _hinted(kernel, change, folder) if change.hints else _source(launch, change)
            compiled = triton.compile(source, gpu_target(kernel.target), options)
    except CompileError:
        return None
    return Specialization(compiled, kernel.target)


def _source(launch: Launch, change: Change) -> Any:
    source, facts, paths = launch.kernel.source, dict(launch.kernel.facts), launch.paths
    for name in change.aligned:
        facts[paths[name]] = [*facts.get(paths[name], []), ["tt.divisibility", 16]]
    for name, _ in change.constants:
        facts.pop(paths[name], None)
    signature = source.signature | {name: "constexpr" for name, _ in change.constants}
    constants = source.constants | {paths[name]: value for name, value in change.constants}
    function = source.fn
    if change.source is not None:
        function = copy.copy(function)
        function._unsafe_update_src(change.source)
    source = type(source)(function, signature, constants, facts)
    source.hash = partial(disk_key, source)
    return source


def _hinted(kernel: Specialization, change: Change, folder: str) -> str:
    module, context = parsed(kernel.ir("pointers").replace(" {generic} : ", " : "), kernel.target)
    operations: list[Any] = []
    module.walk(operations.append)
    for hint in change.hints:
        named = [each for each in operations if each.get_name() == hint.operation]
        named[hint.ordinal].get_result(0).set_attr(
            hint.attribute, ir.make_attr(list(hint.sizes), context)
        )
    path = Path(folder, f"{kernel.name}.ttir")
    path.write_text(str(module.str()), "utf-8")
    return str(path)
