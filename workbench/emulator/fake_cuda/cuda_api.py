"""The answers of `torch.cuda` and its relatives under the fake CUDA.

Each name becomes a property of its module, so that other threads, and torch itself, still find
the real thing there. A class is replaced by a class and a function by a function, since libraries
subclass these names and use them in annotations.
"""

import functools
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.attention

from workbench.emulator.fake_cuda import (
    allocator,
    generators,
    graphs,
    libraries,
    streams,
    tensor_types,
)
from workbench.emulator.fake_cuda.context import (
    active_cuda,
    required_cuda,
    torch_is_asking,
)
from workbench.triton_support.targets import Target

_CUDA_VERSION, _HIP_VERSION = "13.0", "7.0.0"


def _target() -> Target:
    libraries.note_query()
    return required_cuda().target


def _properties(_device: object = None) -> SimpleNamespace:
    target = _target()
    is_nvidia = target.backend == "cuda"
    return SimpleNamespace(
        name=target.card,
        major=target.capability[0],
        minor=target.capability[1],
        gcnArchName=target.card if is_nvidia else f"{target.arch}:sramecc+:xnack-",
        multi_processor_count=target.multiprocessors,
        max_threads_per_multi_processor=target.threads_per_multiprocessor,
        max_threads_per_block=target.max_threads,
        regs_per_multiprocessor=target.registers_per_multiprocessor,
        warp_size=target.warp_size,
        shared_memory_per_block=48 << 10 if is_nvidia else target.shared_bytes,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + (1024 if is_nvidia else 0),
        L2_cache_size=target.l2_mib << 20,
        total_memory=target.memory_gib << 30,
        clock_rate=target.clock_mhz * 1000,
        memory_bus_width=target.memory_bus_bits,
        memory_clock_rate=target.memory_clock_khz,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, target.card),
        pci_domain_id=0,
        pci_bus_id=1,
        pci_device_id=0,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _free_and_total(device: object = None) -> tuple[int, int]:
    total = _target().memory_gib << 30
    return max(total - allocator.allocated(), 0), total


@contextmanager
def _any_attention() -> Iterator[None]:
    """Ignore the choice of a backend, since the CPU lacks some of CUDA's."""
    yield


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _always(value: object) -> Callable[..., object]:
    return lambda *_args, **_kwargs: value


_EVERY_ACCELERATOR: dict[str, Any] = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "empty_cache": streams.nothing,
    **dict.fromkeys(("memory_allocated", "memory_reserved"), allocator.allocated),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), allocator.peak),
    "memory_stats": allocator.statistics,
    "reset_peak_memory_stats": allocator.reset_peaks,
    "reset_accumulated_memory_stats": allocator.reset_totals,
}
_IDENTITY: dict[str, Any] = {
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _target().card,
    "get_device_capability": lambda device=None: _target().capability,
    "get_arch_list": lambda: [_target().name],
    "is_tf32_supported": lambda: "tf32" in _target().tflops,
}
_DEVICE: dict[ModuleType, dict[str, Any]] = {
    torch.cuda: {
        **_EVERY_ACCELERATOR,
        **dict.fromkeys(("is_initialized", "is_bf16_supported"), _always(True)),
        **dict.fromkeys(("init", "ipc_collect"), streams.nothing),
        **dict.fromkeys(
            ("reset_max_memory_allocated", "reset_max_memory_cached"), allocator.reset_peaks
        ),
        "memory_stats_as_nested_dict": allocator.nested_statistics,
        **dict.fromkeys(("device", "_DeviceGuard"), streams.DeviceGuard),
        "device_of": streams.DeviceOf,
        "stream": lambda stream: stream or nullcontext(),
        **graphs.ANSWERS,
        "current_device": _always(0),
        "set_device": streams.set_device,
        "default_stream": _always(streams.DEFAULT_STREAM),
        "mem_get_info": _free_and_total,
        **generators.ANSWERS,
        **tensor_types.ANSWERS,
        "Stream": streams.Stream,
        "Event": streams.Event,
    },
    torch.accelerator: {
        **_EVERY_ACCELERATOR,
        "current_accelerator": _always(torch.device("cuda")),
        "get_memory_info": _free_and_total,
        "current_device_index": _always(0),
        "set_device_index": streams.set_device,
        "device_index": streams.DeviceGuard,
    },
    torch.cuda.nvtx: {
        **dict.fromkeys(("range_push", "range_pop", "mark"), streams.nothing),
        "range": lambda *_args, **_kwargs: ExitStack(),
    },
    torch.random: {"fork_rng": generators.fork_rng},
    # The code that Inductor writes imports these two.
    torch._C: {"_cuda_getCurrentRawStream": _always(0)},
    torch._C._dynamo.guards: {"_empty_strided_cuda": _empty_strided},
    torch.nn.attention: {"sdpa_kernel": lambda *_args, **_kwargs: _any_attention()},
}
if accelerator_random := getattr(torch.accelerator, "random", None):  # From torch 2.14.
    _DEVICE[accelerator_random] = {
        name: generators.ANSWERS[name]
        for name in ("initial_seed", "get_rng_state", "get_rng_state_all")
    }
_START_CUDA = {
    *("init", "synchronize", "current_device", "set_device", "current_stream", "default_stream"),
    *("mem_get_info", "get_device_properties", "get_device_name", "get_device_capability"),
}
_VERSIONS: dict[str, Callable[[], object]] = {
    "cuda": lambda: _CUDA_VERSION if _target().backend == "cuda" else None,
    "hip": lambda: _HIP_VERSION if _target().backend == "hip" else None,
}


def patch(undo: ExitStack) -> None:
    properties: dict[ModuleType, dict[str, property]] = {}
    for module, answers in _DEVICE.items():
        members = properties.setdefault(module, {})
        members |= {name: _callable(module, name, answer) for name, answer in answers.items()}
    for module in (torch.cuda.memory, torch.cuda.random, torch.cuda.graphs):
        shared = _DEVICE[torch.cuda].keys() & set(module.__all__)
        properties[module] = {x: _callable(module, x, _DEVICE[torch.cuda][x]) for x in shared}
    for name, answer in _IDENTITY.items():
        properties[torch.cuda][name] = _callable(torch.cuda, name, answer, beside_a_gpu=True)
    properties[torch.cuda]["default_generators"] = _property(
        torch.cuda, "default_generators", lambda: (generators.default(),), False
    )
    properties[torch.version] = {
        name: _property(torch.version, name, read, True) for name, read in _VERSIONS.items()
    }
    for module, members in properties.items():
        undo.callback(setattr, module, "__class__", type(module))
        module.__class__ = type(type(module).__name__, (type(module),), members)


def _callable(module: ModuleType, name: str, answer: Any, beside_a_gpu: bool = False) -> property:
    usual = vars(module).get(name, answer)

    @functools.wraps(usual)
    def function(*args: Any, **kwargs: Any) -> Any:  # A library may keep it past the block.
        if (cuda := active_cuda()) and name in _START_CUDA:
            cuda.require_own_process()
        return (answer if cuda else usual)(*args, **kwargs)

    return _property(
        module, name, _always(answer if isinstance(answer, type) else function), beside_a_gpu
    )


def _property(
    module: ModuleType, name: str, read: Callable[[], object], beside_a_gpu: bool
) -> property:
    names = vars(module)
    usual = names.get(name)

    def get(_module: ModuleType) -> object:
        cuda = active_cuda()
        answers = cuda is not None and (beside_a_gpu or cuda.places_tensors)
        if answers and names.get(name) is usual and not torch_is_asking():
            return read()
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return names[name]

    def put(_module: ModuleType, value: object) -> None:  # A test may patch it, and put it back.
        names[name] = usual if active_cuda() and value is read() else value

    return property(get, put, lambda _module: names.__delitem__(name))
