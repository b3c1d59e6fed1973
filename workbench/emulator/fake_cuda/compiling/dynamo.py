"""Dynamo traces for the target, and guards that its code is used nowhere else."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

import workbench
from workbench.emulator.fake_cuda.compiling.caches import compiled_for
from workbench.emulator.fake_cuda.compiling.tensors import (
    RealTensors,
    all_modes,
    compiling,
    is_ours,
    set_modes,
    users_modes,
    with_cuda_named,
)
from workbench.emulator.fake_cuda.context import WRAPPED, active_cuda, required_cuda, wrap
from workbench.emulator.fake_cuda.sides import GPU
from workbench.patches import replace

_OUR_FILES = tuple(
    f"{Path(workbench.__file__).parent}/{part}"
    for part in ("emulator/", "triton_support/", "tensors.py")
)
_LEAD_TO_USERS_CODE = ("patched", "_custom_forward")
"""Dynamo stays on below these functions of ours, so that it compiles a custom `forward`."""
_CONSTANT = frozenset(
    """is_available is_initialized device_count current_device current_device_index
    current_accelerator get_device_properties get_device_name get_device_capability get_arch_list
    is_bf16_supported is_tf32_supported synchronize range_push range_pop mark""".split()  # noqa: SIM905
)
"""These functions of the fake CUDA always give the same answer, and have no effect."""


def patch(undo: ExitStack, dynamo: Any) -> None:
    from torch._subclasses.meta_utils import MetaTensorDescriber
    from torch.fx.experimental import proxy_tensor

    always = partial(wrap, undo, while_compiling=True)
    always(dynamo.convert_frame.CatchErrorsWrapper, "__call__", _convert)
    always(MetaTensorDescriber, "describe_tensor", _describe)
    modules = dynamo.variables.PythonModuleVariable
    getter = "tp_getattro_impl" if hasattr(modules, "tp_getattro_impl") else "var_getattr"
    always(modules, getter, _attribute)  # torch 2.14 renamed it.
    always(dynamo.variables.builder.VariableBuilder, "_wrap", _variable)
    always(dynamo.guards.GuardBuilder, "TORCH_FUNCTION_STATE", _guard_the_block)
    always(dynamo.guards.GuardBuilder, "TENSOR_MATCH", _guard_the_side)
    always(dynamo.pgo.CodeId, "make", _code_on_the_target)
    always(proxy_tensor, "proxy_call", _trace_call)
    always(dynamo.utils, "run_node", _run_node)
    for name in ("call_method", "_set_capturable"):
        always(dynamo.variables.optimizer.OptimizerVariable, name, _on_real_tensors)
    always(dynamo.variables.nn_module, "initialize_lazy_module", _on_real_tensors)
    # The code that it writes looks at the stack of modes, and sets it, as it saw it.
    always(dynamo.utils, "set_torch_function_mode_stack", _set_users_modes)
    for module in (dynamo.utils, dynamo.guards):
        always(module, "get_torch_function_mode_stack_at", _users_mode_at)
        always(module, "get_torch_function_mode_stack", lambda _: users_modes())


def _convert(usual: Callable[..., Any], converter: Any, frame: Any, *args: Any) -> Any:
    """Dynamo is asked about each frame that starts under a compiled function, ours too."""
    cuda = required_cuda()
    if frame.f_code.co_filename.startswith(_OUR_FILES):
        kinds: Any = torch._dynamo.types
        actions = kinds.FrameAction
        below = actions.DEFAULT if frame.f_code.co_name in _LEAD_TO_USERS_CODE else actions.SKIP
        return kinds.ConvertFrameReturn(kinds.FrameExecStrategy(actions.SKIP, below))
    with compiling(cuda):
        result = usual(converter, frame, *args)
    if result.guarded_code:
        compiled_for[frame.f_code] = cuda.target
    return result


def _on_real_tensors(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo makes an optimizer's state, and a lazy module's parameters, as it traces."""
    with RealTensors(required_cuda()):
        return usual(*args, **kwargs)


def _run_node(
    usual: Callable[..., Any], tracer: Any, node: Any, args: Any, kwargs: Any, *rest: Any
) -> Any:
    return usual(tracer, node, *with_cuda_named(node.target, args, kwargs), *rest)


def _code_on_the_target(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo makes a size dynamic once it has seen it change. Each target has its own record."""
    key = usual(*args, **kwargs)
    return dataclasses.replace(key, name=f"{key.name} on {required_cuda().target.name}")


def _trace_call(
    usual: Callable[..., Any], mode: Any, func: Any, is_early: bool, args: Any, kwargs: Any
) -> Any:
    """The tracer works out small constants for real, which it cannot do on "cuda"."""
    with ExitStack() as undo:
        if any(type(x) is torch.device and x.type == "cuda" for x in (*args, *kwargs.values())):
            replace(undo, torch.fx.experimental.proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)
        return usual(mode, func, is_early, args, kwargs)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    cuda = active_cuda()
    with torch._C.DisableTorchFunction():
        return cuda is not None and cuda.side_of(tensor) == "device"


def _describe(usual: Callable[..., Any], describer: Any, tensor: Any, **options: Any) -> Any:
    """A fake tensor is made from this description."""
    described = usual(describer, tensor, **options)
    is_real = not torch._subclasses.fake_tensor.is_fake(tensor)
    if required_cuda().is_compiling and is_real and _is_on_gpu(tensor):
        return dataclasses.replace(described, device=GPU)
    return described


def _attribute(usual: Callable[..., Any], variable: Any, tx: Any, name: str) -> Any:
    """Traced code gets what the fake CUDA would give it, though it is torch that asks."""
    module = variable.value
    if isinstance(getattr(type(module), name, None), property) or (module, name) in WRAPPED:
        return _constant(tx, getattr(module, name))
    return usual(variable, tx, name)


def _constant(tx: Any, value: object) -> Any:
    """The value is kept in a global, where a guard finds it again whoever looks."""
    variables = torch._dynamo.variables
    if variables.ConstantVariable.is_literal(value):
        return variables.ConstantVariable.create(value)
    source = torch._dynamo.source.GlobalSource(tx.output.install_global_by_id("__fake_cuda", value))
    return variables.VariableTracker.build(tx, value, source)


def _variable(usual: Callable[..., Any], builder: Any, value: Any) -> Any:
    is_ours = type(value) is FunctionType and value.__code__.co_filename.startswith(_OUR_FILES)
    if is_ours and value.__name__ in _CONSTANT:
        answer = partial(_answer, builder.tx, value)
        return torch._dynamo.variables.LambdaVariable(answer, source=builder.source)
    return usual(builder, value)


def _answer(tx: Any, function: Callable[..., object], /, *_args: Any, **_kwargs: Any) -> Any:
    """With one device, the arguments do not matter."""
    has_no_effect = function.__name__ in ("synchronize", "range_push", "range_pop", "mark")
    return _constant(tx, None if has_no_effect else function())


def _guard_the_block(_usual: Callable[..., Any], builder: Any, guard: Any) -> None:
    """It replaces the guard on the modes, which fails in a block for code from outside one."""

    def state(modes: list[Any]) -> object:
        cuda = active_cuda()
        return cuda and (cuda.target, cuda.places_tensors, list(map(type, modes)))

    expected = state(builder.check_fn_manager.torch_function_mode_stack)
    builder.check_fn_manager.torch_function_mode_stack_check_fn = lambda: True
    text = f"under wb.emulate({required_cuda().target.name!r}), with the same torch function modes"
    _add(builder.guard_manager.root, lambda _: state(users_modes()) == expected, text, guard)


def _guard_the_side(usual: Callable[..., Any], builder: Any, guard: Any, value: Any = None) -> None:
    usual(builder, guard, value)
    if isinstance(tensor := builder.get(guard), torch.Tensor):
        expected = _is_on_gpu(tensor)
        text = f"{guard.name}.is_cuda == {expected}"
        _add(builder.get_guard_manager(guard), lambda x: _is_on_gpu(x) == expected, text, guard)


def _add(manager: Any, check: Callable[[Any], bool], text: str, guard: Any) -> None:
    manager.add_lambda_guard(check, [text], guard.user_stack)


def _users_mode_at(_usual: Callable[..., Any], index: int) -> Any:
    return users_modes()[index]


def _set_users_modes(_usual: Callable[..., Any], modes: list[Any]) -> None:
    """Ours stay where they were among the others."""
    stack = list(modes)
    for index, mode in enumerate(all_modes()):
        if is_ours(mode):
            stack.insert(index, mode)
    set_modes(stack)
