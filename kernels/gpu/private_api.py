"""Every use of Triton's private API: launches sent to the interpreter or to the compiler alone.

`TRITON_INTERPRET=1` would break compiling for the rest of the process. Instead Triton is patched
only while a route is open, and a route holds only for the thread that opened it.
"""

import ast
import copy
import hashlib
import inspect
import linecache
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import DriverConfig
from triton.runtime.errors import InterpreterError, PTXASError
from triton.runtime.jit import JITCallable, JITFunction, mangle_type

from workbench.kernels.gpu.targets import CompileError, Target
from workbench.observation import mark_untimed

_launch = JITFunction.run
_tune_and_launch = Autotuner.run
_active_driver = DriverConfig.active.fget

# The interpreter rewrites `triton.language` as it runs, so nothing may compile meanwhile.
_language_lock = threading.RLock()
# This imports the code generator. Imported by the interpreter instead, it would keep the rewritten
# `static_assert`, and from then on compile every real one to nothing.
mangle_type(0)


@dataclass
class Launch:
    """One launch, compiled and not run."""

    compiled: Any
    target: Target
    arguments: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    config: str | None = None
    other_configs: Callable[[], list["Launch"]] = list

    @property
    def variables(self) -> dict[str, Any]:
        """The arguments whose values were not compiled in. A tuple's are named as `p[0]`."""
        constants = self.compiled.src.constants
        return {name: value for name, path, value in self._leaves() if path not in constants}

    @property
    def aligned(self) -> set[str]:
        """The arguments that the compiler knew to be multiples of 16."""
        facts = self.compiled.src.attrs
        return {
            name
            for name, path, _ in self._leaves()
            if "tt.divisibility" in dict(facts.get(path, ()))
        }

    def recompile(self, *, aligned: list[str], ones: list[str]) -> Any:
        """What the kernel would be if some arguments were multiples of 16, and others were 1."""
        source = self.compiled.src
        paths = {name: path for name, path, _ in self._leaves()}
        facts = dict(source.attrs)
        for name in set(aligned) - set(ones):
            facts[paths[name]] = [*facts.get(paths[name], []), ["tt.divisibility", 16]]
        for name in ones:
            facts.pop(paths[name], None)
        signature = source.signature | dict.fromkeys(ones, "constexpr")
        constants = source.constants | {paths[name]: 1 for name in ones}
        with compiling(self.target), _compiler(source.fn, self.target):
            changed = type(source)(source.fn, signature, constants, facts)
            return triton.compile(changed, options=self.options)

    def _leaves(self) -> Iterator[tuple[str, tuple[int, ...], Any]]:
        """Each argument's name, its path as Triton counts it, and its value."""

        def walk(name: str, path: tuple[int, ...], value: Any) -> Iterator[Any]:
            if not isinstance(value, tuple):
                yield name, path, value
                return
            for index, member in enumerate(value):
                yield from walk(f"{name}[{index}]", (*path, index), member)

        for index, name in enumerate(self.compiled.src.fn.arg_names):
            if name in self.arguments:
                yield from walk(name, (index,), self.arguments[name])


def cuobjdump_path() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def current_architecture() -> tuple[int | str, int]:
    """The architecture and warp size that a launch would now be compiled for."""
    target = triton.runtime.driver.active.get_current_target()
    return target.arch, target.warp_size


# Routes


@dataclass
class _Route:
    """Where this thread's launches go: without a target, those on CPU tensors are interpreted."""

    target: Target | None = None
    launches: list[Launch] = field(default_factory=list)
    read_usage: Callable[[Launch], tuple[int, int]] | None = None

    def takes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        return self.target is not None or _devices((*args, *kwargs.values())) == {"cpu"}


_route: ContextVar[_Route | None] = ContextVar("route", default=None)
_open_routes: list[None] = []
_patches = ExitStack()
_patches_lock = threading.Lock()


@contextmanager
def _open(route: _Route) -> Iterator[list[Launch]]:
    with _patches_lock:
        if not _open_routes:
            for kind in (JITFunction, interpreter.InterpretedFunction):
                _patches.enter_context(patch.object(kind, "run", _routed(kind.run, _divert)))
            _patches.enter_context(patch.object(Autotuner, "run", _routed(Autotuner.run, _choose)))
            _patches.enter_context(patch.object(DriverConfig, "active", property(_routed_driver)))
        _open_routes.append(None)
    token = _route.set(route)
    try:
        yield route.launches
    finally:
        _route.reset(token)
        with _patches_lock:
            _open_routes.pop()
            if not _open_routes:
                _patches.close()


def interpreting() -> AbstractContextManager[object]:
    """Interpret launches whose tensors are all on the CPU, unless launches are being compiled."""
    return nullcontext() if _route.get() else _open(_Route())


def compiling(
    target: Target, read_usage: Callable[[Launch], tuple[int, int]] | None = None
) -> AbstractContextManager[list[Launch]]:
    """Compile and collect every launch, and run none.

    `read_usage` gives a launch's registers and spilled bytes, for launchers that ask for them.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError(
            "Triton cannot compile under TRITON_INTERPRET=1. Unset it and restart Python; "
            "experiments interpret launches on CPU tensors without it."
        )
    return _open(_Route(target, read_usage=read_usage))


def _devices(value: Any) -> set[str]:
    if isinstance(value, tuple):
        return set().union(*map(_devices, value))
    tensor = getattr(value, "base", value)  # A tensor descriptor, or a reinterpreted tensor.
    return {tensor.device.type} if isinstance(tensor, torch.Tensor) else set()


def _routed(usual: Callable[..., Any], diverted: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        route = _route.get()
        if route is not None and route.takes(args, kwargs):
            return diverted(route, kernel, *args, **kwargs)
        return usual(kernel, *args, **kwargs)

    return run


def _divert(route: _Route, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kw: Any) -> Any:
    if route.target is None:
        return None if warmup else _interpret(kernel, grid, args, kw)
    with _compiler(kernel, route.target):
        try:
            compiled = _launch(kernel, *args, grid=grid, warmup=True, **kw)
        finally:
            kernel.device_caches.pop(route.target.name, None)
    defaults = {each.name: each.default for each in kernel.params if each.has_default}
    arguments = defaults | dict(zip(kernel.arg_names, args, strict=False)) | kw
    options = {name: arguments.pop(name) for name in kw if name not in kernel.arg_names}
    handle = _Handle(Launch(compiled, route.target, arguments, options), route)
    if not warmup:
        handle.run()
    return handle


def _choose(route: _Route, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch an autotuned kernel untimed: its tuned configuration, or else the first that works.

    Copies of the tuner do the work, so that it still tunes at its first real launch.
    """
    candidates: list[Any] = []
    trial = copy.copy(tuner)
    trial.cache, trial.cache_results = dict(tuner.cache), False
    trial.fn = SimpleNamespace(run=lambda *_, **__: None, fn=tuner.fn)
    trial.pre_hook = lambda *_, **__: None
    trial._bench = lambda *_, config, **__: candidates.append(config) or [0.0]  # type: ignore[func-returns-value]
    _tune_and_launch(trial, *args, **kwargs)
    remaining = candidates or [trial.best_config]

    def launch_first(configs: list[Any]) -> Any:
        single = copy.copy(tuner)
        single.configs = [configs.pop(0)]
        try:
            handle = _tune_and_launch(single, *args, **kwargs)
        except (CompileError, InterpreterError) as error:
            ruled_out = (CompileTimeAssertionFailure, PTXASError, AssertionError)
            if configs and isinstance(error.__cause__, ruled_out):
                return launch_first(configs)
            raise
        if handle is not None:
            handle.launch.config = str(single.best_config)
        return handle

    def compile_remaining() -> list[Launch]:
        assert route.target is not None
        with compiling(route.target) as launches:
            for config in remaining:
                try:
                    launch_first([config])
                except CompileError:
                    continue
        return launches

    configs = list(remaining)
    handle = launch_first(remaining)
    tuner.best_config = configs[-len(remaining) - 1]
    if handle is not None:
        handle.launch.other_configs = compile_remaining
    return handle


# Compiling for a GPU that is not there


@contextmanager
def _compiler(kernel: Any, target: Target) -> Iterator[None]:
    with _language_lock:
        try:
            yield
        except Exception as error:
            causes: list[BaseException] = [error]
            while cause := causes[-1].__cause__:
                causes.append(cause)
            reasons = ""
            for cause in causes:
                if (reason := str(cause).strip()) not in reasons:
                    reasons = f"{reasons}\n{reason}".lstrip()
            if "PassManager" in reasons:
                reasons += ". One of Triton's passes failed, and wrote why to standard error."
            raise CompileError(
                f"{kernel.__name__} does not compile for {target.name}: {reasons}"
            ) from error


def _routed_driver(config: Any) -> Any:
    route = _route.get()
    if route is None or (target := route.target) is None:
        return _active_driver(config)
    return SimpleNamespace(
        get_current_device=lambda: target.name,
        get_current_stream=lambda _device=None: 0,
        get_current_target=lambda: GPUTarget(target.backend, target.arch, target.warp_size),
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=SimpleNamespace(get_device_properties=lambda _device: target.properties),
    )


@dataclass
class _Handle:
    """Stands in for a loaded kernel, for launchers that warm up, ask about it and then launch."""

    launch: Launch
    route: _Route

    def __getattr__(self, name: str) -> Any:
        if name in ("n_regs", "n_spills") and self.route.read_usage:
            registers, spill_bytes = self.route.read_usage(self.launch)
            return registers if name == "n_regs" else spill_bytes // 4
        return getattr(self.launch.compiled, name)

    def __getitem__(self, _grid: Any) -> Callable[..., None]:
        return self.run

    def _init_handles(self) -> None:
        """There is no device to load the kernel on."""

    def run(self, *_args: Any, **_kwargs: Any) -> None:
        (_route.get() or self.route).launches.append(self.launch)


# Interpreting


def _interpret(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mark_untimed("ran in Triton's interpreter")
    functions: dict[int, FunctionType] = {}

    def call(helper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(helper) not in functions:
            functions[id(helper)] = _as_python(helper.fn)
        return functions[id(helper)](*args, **kwargs)

    def bind(helper: Any, instance: Any, _owner: Any) -> Any:
        return helper if instance is None else MethodType(helper, instance)

    def grid_tuple(arguments: dict[str, Any]) -> tuple[int, ...]:
        # A real launch hands the grid function plain values, and takes a list back too.
        plain = arguments | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        return tuple(grid(plain) if callable(grid) else grid)

    with (
        _language_lock,
        patch.object(JITFunction, "__call__", call),
        patch.object(JITFunction, "__get__", bind, create=True),
        patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        patch.multiple(interpreter.interpreter_builder, create=True, **_BF16_REPAIRS),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        function, hooks = _as_python(kernel.fn), kernel.pre_run_hooks
        interpreter.GridExecutor(function, kernel.arg_names, grid_tuple, hooks)(*args, **kwargs)


def _as_python(function: FunctionType) -> FunctionType:
    """The interpreter's form of a kernel. Triton's own would add to the user's globals."""
    captured = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    # The interpreter rewrites just those language modules that it finds among the globals.
    scope = vars(interpreter) | function.__globals__ | captured | {" tl": tl, " core": tl.core}
    code = function.__code__
    result = FunctionType(_rewrite(code, code.co_filename), scope, None, function.__defaults__)
    result.__annotations__ = function.__annotations__
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@cache
def _rewrite(code: CodeType, filename: str) -> CodeType:
    lines, first_line = inspect.getsourcelines(code)
    indented = lines[0][0].isspace()
    tree = ast.parse("if True:\n" * indented + "".join(lines))
    ast.increment_lineno(tree, first_line - 1 - indented)
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(tree))
    constants = compile(tree, filename, "exec").co_consts
    return next(c for c in constants if isinstance(c, CodeType) and c.co_name == code.co_name)


def _patch_tensor(tensor: Any, scope: Any, usual: Any = interpreter._patch_lang_tensor) -> None:
    """Triton 3.6 cannot take `range` of a run-time value under NumPy 2.4."""
    usual(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _is_bf16(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widen(value: Any) -> Any:
    bits = value.data.astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _round_to_bf16(values: Any) -> Any:
    rounded = torch.tensor(np.array(values, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _through_f32(name: str, *operands: Any) -> Any:
    """The interpreter keeps bf16 as integers, and would do arithmetic on those."""
    operation = getattr(interpreter.InterpreterBuilder, name)
    widened = (_widen(operand) if _is_bf16(operand) else operand for operand in operands)
    result = operation(interpreter.interpreter_builder, *widened)
    keeps_type = name != "create_dot" and result.data.dtype != np.bool_
    return _round_to_bf16(result.data) if keeps_type and _is_bf16(operands[0]) else result


def _cast(value: Any, to: Any) -> Any:
    """The interpreter truncates to bf16 where a GPU rounds to nearest even."""
    value = _widen(value) if _is_bf16(value) else value
    if to.scalar == tl.bfloat16:
        return _round_to_bf16(value.data)
    return interpreter.InterpreterBuilder.cast_impl(interpreter.interpreter_builder, value, to)


_BF16_REPAIRS: dict[str, Any] = {
    "cast_impl": _cast,
    "get_bf16": lambda value: _round_to_bf16([value]),
    **{
        name: partial(_through_f32, name)
        for name in ("unary_op", "binary_op", "create_fma", "create_dot")
    },
}


# Pickling


def reduce_kernel(value: object) -> Any:
    """A pickle recipe for a `@triton.jit` function, or NotImplemented for anything else.

    Such a function holds a lock and needs its source, which a notebook cell leaves in no file.
    """
    kernel: Any = value
    if not isinstance(value, JITCallable) or not hasattr(kernel, "fn"):
        return NotImplemented
    home, name = kernel.__module__, kernel.__qualname__
    if home != "__main__" and getattr(sys.modules.get(home), name, None) is kernel:
        return name
    keys = inspect.signature(type(kernel)).parameters.keys() - {"fn"}
    options = {key: getattr(kernel, "_repr" if key == "repr" else key) for key in keys}
    lines = ["\n"] * (kernel.starting_line_number - 1) + kernel.raw_src
    return _rebuild_kernel, (type(kernel), kernel.fn, lines, options)


def _rebuild_kernel(kind: Any, function: FunctionType, lines: list[str], options: Any) -> Any:
    source = "".join(lines)
    filename = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)
    return kind(function, **options)
