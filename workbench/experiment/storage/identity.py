"""Digest all that a value uses: its code, the globals that the code names, objects and arrays.

A digest is equal from one process to the next, and new after an edit. What cannot be read stands
for the whole script or notebook, since a false "changed" is the safe error. The walk does not
follow names that are looked up at run time; resuming runs a case again for those.
"""

import contextvars
import copyreg
import ctypes
import functools
import gc
import hashlib
import os
import re
import sys
import uuid
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from workbench.experiment.cases import is_plain, stable_text
from workbench.experiment.operands import arrays, as_tensor
from workbench.experiment.storage import sources
from workbench.notebook_host import shell

_MOST_OBJECTS = 50_000
_MOST_PARTS = 2_000_000  # Numbers and tuples too.
_ADDRESS = sys.intern("_torchdynamo_wrapper_id")  # It differs from process to process.
# What Numba, Triton and functools hold beside their caches.
_WRAPPED = ("py_func", "_dispatcher", "_pyfunc", "fn", "__wrapped__")
_WRAPPER_OPTIONS = (
    *("targetoptions", "locals", "configs", "values", "keys", "do_not_specialize"),
    *("restore_value", "reset_to_zero", "early_config_prune", "noinline", "debug"),
)
_CODE_FILE = re.compile(r"\.(so|dylib|onnx|pt2|cu|cuh|cpp|c|h|ptx|cubin)$")
# They cannot be pickled, and say nothing of what is computed.
_INERT = re.compile(r"lock|RLock|\w+_descriptor|_tuplegetter|TextIOWrapper|OutStream|_local")
_UNSTATED = ("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl")


def outline(value: object) -> str:
    """Digest only the immutable plain values and the functions' own code, which is quick."""

    def reduced(value: Any) -> object:
        if isinstance(value, functools.partial):
            return reduced((value.func, value.args, tuple(value.keywords.items())))
        if isinstance(value, tuple):
            return tuple(map(reduced, value))
        if isinstance(value, FunctionType):
            return value.__code__
        return repr(value) if is_plain(value) and not isinstance(value, list) else None

    return Digester().digest(reduced(value))


class Digester:
    def __init__(self) -> None:
        self.imported: list[str] = []
        """The modules that the code which was reached imports when it runs."""
        self._arrays: dict[int, tuple[object, str]] = {}

    def digest(self, value: object) -> str:
        hasher, pending, part_count = hashlib.sha256(), [value], 0
        seen: dict[int, tuple[int, object]] = {}
        while pending:
            value = pending.pop()
            if type(value) in (type(None), bool, int, float, complex, str, bytes):
                is_file = type(value) is str and _CODE_FILE.search(value)
                token = repr(value) + (sources.file_digest(str(value)) if is_file else "")
            elif id(value) in seen and type(value) is not tuple:
                token = f"#{seen[id(value)][0]}"
            elif len(seen) > _MOST_OBJECTS or part_count > _MOST_PARTS:
                return uuid.uuid4().hex[:16]
            else:
                if type(value) is not tuple:
                    seen[id(value)] = len(seen), value
                try:
                    parts = list(self._parts(value))
                except Exception:
                    parts = [_whole_script()]
                token = f"{type(value).__name__} of {len(parts)}"
                pending += parts
                part_count += len(parts)
            hasher.update(f"{token}\0".encode(errors="backslashreplace"))
        return hasher.hexdigest()[:16]

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (tuple, list):
            return value  # type: ignore[no-any-return]
        if value is os.environ or value is sys.modules:
            return ()
        if type(value) is dict:
            return [x for item in value.items() if item[0] is not _ADDRESS for x in item]
        if isinstance(value, set | frozenset):
            return sorted(value, key=stable_text)
        if isinstance(value, torch.Tensor | np.ndarray) and arrays(value):
            return type(value), self._contents(value), getattr(value, "__dict__", None) or None
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts, value.co_varnames
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, ModuleType | type):
            return _namespace(value)
        return _object(value)

    def _contents(self, array: Any) -> str:
        if id(array) not in self._arrays:
            if isinstance(array, np.ndarray):
                strides, memory = array.strides, np.ascontiguousarray(array).reshape(-1)
            else:
                dense = as_tensor(array).resolve_conj().resolve_neg().cpu().contiguous()
                strides, memory = array.stride(), dense.reshape(-1).view(torch.uint8).numpy()
            mark = hashlib.sha256(memory.view(np.uint8).data).hexdigest()
            self._arrays[id(array)] = array, f"{array.dtype} {tuple(array.shape)} {strides} {mark}"
        return self._arrays[id(array)][1]

    def _function(self, function: FunctionType) -> Iterable[object]:
        code, namespace = function.__code__, function.__globals__
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is not filled yet.
                yield cell.cell_contents
        if not sources.is_users_file(code.co_filename) or _is_a_compiler(namespace):
            yield sources.package_digest(str(namespace.get("__name__")).partition(".")[0])
            return
        names = dict.fromkeys(name for inner in sources.codes(code) for name in inner.co_names)
        self.imported += (imported := sources.imports(code, namespace.get("__package__") or ""))
        yield [x for x in map(sys.modules.get, imported) if sources.is_users(x)]  # As loaded.
        yield function.__annotations__
        yield {name: namespace[name] for name in names if name in namespace}
        for operator in sorted(torch._C._dispatch_get_all_op_names()) if "ops" in names else ():
            if names.keys() >= set(operator.partition(".")[0].split("::")):
                yield from _operator(operator.partition(".")[0])


def _is_a_compiler(namespace: Mapping[str, object]) -> bool:
    """A checkout of torch or Triton is known by its files, and not by all that it holds."""
    return str(namespace.get("__name__")).partition(".")[0] in sources.COMPILERS


def _namespace(value: ModuleType | type) -> Iterable[object]:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    yield getattr(value, "__qualname__", value.__name__)
    if module is not None and (not sources.is_users(module) or _is_a_compiler(vars(module))):
        yield sources.package_digest(module.__name__.partition(".")[0])
    elif isinstance(value, ModuleType):
        yield sources.file_digest(sources.file_of(value))
        yield {k: v for k, v in vars(value).items() if not k.startswith(("__", "@"))}
    else:
        yield value.__bases__, {k: v for k, v in vars(value).items() if k not in _UNSTATED}


def _object(value: Any) -> Iterable[object]:
    yield type(value)
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule | torch.ScriptMethod):
        graph: Any = value.inlined_graph  # type: ignore[union-attr]
        yield re.sub(r" # .*|___torch_mangle_\d+\.", "", str(graph))
        yield arrays([node.output().toIValue() for node in graph.findAllNodes("prim::Constant")])
        yield dict(value.state_dict()) if isinstance(value, torch.jit.ScriptModule) else None
    elif isinstance(value, CustomOpDef):
        yield value._init_fn, value._backend_fns, value._backward_fn, value._setup_context_fn
    elif isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        yield from (str(value), *_operator("::".join(str(value).split(".")[:2])))
    elif isinstance(value, ctypes.CDLL):
        yield sources.file_digest(value._name)
    elif isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        yield getattr(value, "__name__", None), value._objects
    elif isinstance(value, property | staticmethod | classmethod):
        yield [getattr(value, name, None) for name in ("fget", "fset", "__func__")]
    elif isinstance(value, MappingProxyType | weakref.ref | contextvars.ContextVar):
        yield value.get(None) if isinstance(value, contextvars.ContextVar) else None
        yield value() if isinstance(value, weakref.ref) else gc.get_referents(value)
    elif _is_a_compilers_wrapper(value):
        yield [getattr(value, name, None) for name in (*_WRAPPED, *_WRAPPER_OPTIONS)]
        if not getattr(value, "_can_compile", True):  # A Numba function with stated signatures.
            yield str(value.nopython_signatures)
    else:
        yield from _state(value)


def _is_a_compilers_wrapper(value: object) -> bool:
    home = type(value).__module__.partition(".")[0]
    return home in ("numba", "triton", "functools") and any(hasattr(value, x) for x in _WRAPPED)


def _state(value: Any) -> Iterable[object]:
    """Return what pickle would keep of an object, or else its text."""
    try:
        recipe = copyreg.dispatch_table.get(type(value), lambda x: x.__reduce_ex__(4))(value)
    except Exception:
        if _INERT.fullmatch(type(value).__name__):
            return ()
        return stable_text(value), dict(getattr(value, "__dict__", {})), _whole_script()
    if isinstance(recipe, str):  # A name, as of a built-in function.
        return recipe, sys.modules.get(getattr(value, "__module__", None) or "")
    return *recipe[:3], *(list(items or ()) for items in recipe[3:5])


def _operator(name: str) -> Iterable[object]:
    """A kernel that a `torch.library.Library` holds is out of reach, and could be anywhere."""
    if name in OPDEFS:
        yield OPDEFS[name]
    elif name.partition("::")[0] not in ("aten", "prims"):
        yield _whole_script(), sorted(torch.ops.loaded_libraries)


def _whole_script() -> str:
    """Digest the script's file, or a notebook's cells in the order in which each last ran."""
    if script := sources.file_of(sys.modules.get("__main__")):
        return sources.file_digest(script)
    if shell():
        return "\n".join(dict.fromkeys(reversed(shell().history_manager.input_hist_raw)))
    return uuid.uuid4().hex
