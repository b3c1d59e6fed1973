"""Find the code by which a test can name a value: an import, a literal, or a function's source."""

import ast
import functools
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch


class Code(str):
    """It shows as it is, inside a container or a signature."""

    def __repr__(self) -> str:
        return str(self)


class Namespace:
    """It collects the imports and the definitions that its expressions need."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._imports = {"import torch", "import workbench as wb"}
        self._definitions: list[str] = []
        self._bound: dict[str, object] = {name: object() for name in taken}

    def add(self, statement: str, definition: str | None = None) -> None:
        self._imports.add(statement)
        self._definitions += [definition.rstrip()] if definition else []

    def preamble(self) -> str:
        imports = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n\n".join(["\n".join(imports), *dict.fromkeys(self._definitions)])

    def of(self, value: Any, wanted: str) -> str:
        """Return an expression. What has none is left to the reader, under the name `wanted`."""
        if literal := _literal(value):
            return literal
        if isinstance(value, functools.partial):
            self._imports.add("import functools")
            parts = [self.of(x, wanted) for x in (value.func, *value.args)]
            parts += [f"{key}={self.of(x, key)}" for key, x in value.keywords.items()]
            return f"functools.partial({', '.join(parts)})"
        if isinstance(value, MethodType):
            return f"{self.of(value.__self__, 'instance')}.{value.__name__}"
        path = _import_path(value) or _global_path(value)
        name = path[-1] if path else str(getattr(value, "__name__", "")).rpartition(".")[2]
        return self._bind(name if name.isidentifier() else wanted, value, path)

    def _bind(self, name: str, value: Any, path: list[str] | None) -> str:
        """The test may go into the same script or notebook, so it takes no name that is in use."""
        while (vars(sys.modules["__main__"]) | self._bound).get(name, value) is not value:
            name += "_"
        if name in self._bound:
            return name
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._imports.add(_aliased(f"import {value.__name__}", value.__name__, name))
        elif path:
            module, first, *rest = path
            if module == "__main__":
                own = ".".join(path[1:])
                self._definitions += [f"{name} = {own}"] * (own != name)
            elif rest:
                self._imports.add(f"import {module}")
                self._definitions.append(f"{name} = {'.'.join(path)}")
            else:
                self._imports.add(_aliased(f"from {module} import {first}", first, name))
        elif isinstance(value, FunctionType) and (node := _definition(value.__code__)):
            self._copy_source(name, value, node)
        elif _literal(value) or isinstance(value, functools.partial | MethodType):
            self._definitions.append(f"{name} = {self.of(value, name)}")
        else:
            self._definitions.append(f"# Define {name}, a {type(value).__name__}, as for wb.fuzz.")
        return name

    def _copy_source(
        self, name: str, function: FunctionType, node: ast.Lambda | ast.FunctionDef
    ) -> None:
        """Its globals are named and not copied, so that the test sees a fix to one."""
        cells, module = inspect.getclosurevars(function).nonlocals, function.__module__
        is_importable = getattr(sys.modules.get(module), "__dict__", None) is function.__globals__
        visible = {**function.__globals__, **cells}
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        body: list[ast.stmt] = (
            [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        )
        for used in (x for statement in body for x in ast.walk(statement)):
            field = "arg" if isinstance(used, ast.arg) else "id"
            if (each := getattr(used, field, None)) in visible and each not in own:
                home = [module, each] if is_importable and each not in cells else None
                path = _import_path(visible[each]) or home
                setattr(used, field, self._bind(each, visible[each], path))
        parameters = [
            each.replace(
                annotation=each.empty,
                default=each.default
                if each.default is each.empty
                else Code(self.of(each.default, each.name)),
            )
            for each in inspect.signature(function, follow_wrapped=False).parameters.values()
        ]
        lines = textwrap.indent(ast.unparse(ast.Module(body, [])), "    ")
        self._definitions.append(f"def {name}{inspect.Signature(parameters)}:\n{lines}")


def _literal(value: Any) -> str | None:
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if type(value) is float:
        return _with_extremes(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return f"torch.tensor({_with_extremes(value.tolist())}, dtype={value.dtype})"
    with suppress(ValueError, SyntaxError, RuntimeError):
        if type(ast.literal_eval(repr(value))) is type(value):
            return repr(value)
    return None


def _with_extremes(numbers: object) -> str:
    return repr(numbers).replace("inf", "torch.inf").replace("nan", "torch.nan")


def _global_path(value: object) -> list[str] | None:
    """Look for it in the script or notebook, and in the module that defines it or its class."""
    for module in ("__main__", str(getattr(value, "__module__", None))):
        for name, each in getattr(sys.modules.get(module), "__dict__", {}).items():
            if each is value and not name.startswith("_"):
                return [module, name]
    return None


def _aliased(statement: str, own: str, name: str) -> str:
    return statement if own == name else f"{statement} as {name}"


def _import_path(value: Any) -> list[str] | None:
    """Return a module and the attributes that lead from it to `value`."""
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type) and (path := _import_path(owner)):  # As `Function.apply` is.
        return [*path, value.__name__]
    module = str(getattr(value, "__module__", None) or "torch")
    for name in map(str, (getattr(value, "__qualname__", ""), getattr(value, "__name__", ""))):
        with suppress(AttributeError, KeyError):
            if functools.reduce(getattr, name.split("."), sys.modules[module]) is value:
                return [module, *name.split(".")]
    return None


def _definition(code: CodeType) -> ast.Lambda | ast.FunctionDef | None:
    """Return the innermost function of the source that holds all of the code's instructions."""
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if d and (a, c) != (b, d)]
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda | ast.FunctionDef) and isinstance(node, kind)
        if getattr(node, "name", code.co_name) == code.co_name
        if all(
            (node.lineno, node.col_offset) <= span[:2]
            and span[2:] <= (node.end_lineno, node.end_col_offset)
            for span in spans
        )
    ]
    return found[-1] if found and spans else None
