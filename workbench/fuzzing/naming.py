"""Find the code by which a test can name a value: an import, a literal, or a function's source."""

import ast
import functools
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch


class Namespace:
    """It collects the imports and the definitions that its expressions need."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._imports = {"import torch", "import workbench as wb"}
        self._definitions: list[str] = []
        self._bound: dict[str, object] = dict.fromkeys(taken)

    def add(self, statement: str, definition: str | None = None) -> None:
        self._imports.add(statement)
        self._definitions += [definition.rstrip()] if definition else []

    def preamble(self) -> str:
        imports = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n\n".join(["\n".join(imports), *dict.fromkeys(self._definitions)])

    def of(self, value: Any, wanted: str) -> str:
        """Return an expression. What has none is left to the reader, under the name `wanted`."""
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            numbers = repr(value.tolist()).replace("inf", "torch.inf").replace("nan", "torch.nan")
            return f"torch.tensor({numbers}, dtype={value.dtype})"
        if isinstance(value, functools.partial):
            self._imports.add("import functools")
            parts = [self.of(x, wanted) for x in (value.func, *value.args)]
            parts += [f"{key}={self.of(x, key)}" for key, x in value.keywords.items()]
            return f"functools.partial({', '.join(parts)})"
        with suppress(ValueError, SyntaxError, RuntimeError):
            if type(ast.literal_eval(repr(value))) is type(value):
                return repr(value)
        name = getattr(value, "__name__", wanted)
        name = name.rpartition(".")[2] if isinstance(name, str) and name != "<lambda>" else wanted
        while self._bound.get(name, value) is not value:
            name += "_"
        self._bind(name, value)
        return name

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound and self._bound[name] is value:
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._imports.add(_aliased(f"import {value.__name__}", value.__name__, name))
        elif path := _import_path(value):
            module, first, *rest = path
            if module == "__main__":  # The test goes into the same script or notebook.
                own = ".".join(path[1:])
                self._definitions += [f"{name} = {own}"] * (own != name)
            elif rest:
                self._imports.add(f"import {module}")
                self._definitions.append(f"{name} = {'.'.join(path)}")
            else:
                self._imports.add(_aliased(f"from {module} import {first}", first, name))
        elif not (isinstance(value, FunctionType) and self._copy_source(name, value)):
            self._definitions.append(f"# Define {name}, a {type(value).__name__}, as for wb.fuzz.")

    def _copy_source(self, name: str, function: FunctionType) -> bool:
        if (node := _definition(function.__code__)) is None:
            return False
        cells = inspect.getclosurevars(function).nonlocals
        visible = {**function.__globals__, **cells}
        used = [x.id for x in ast.walk(node) if isinstance(x, ast.Name)]
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for each in dict.fromkeys(x for x in used if x in visible and x not in own):
            if callable(visible[each]) or isinstance(visible[each], ModuleType):
                self._bind(each, visible[each])
            elif (expression := self.of(visible[each], each)) != each:
                self._definitions.append(f"{each} = {expression}")
        if isinstance(node, ast.Lambda):
            self._definitions.append(f"def {name}({ast.unparse(node.args)}):")
            self._definitions[-1] += f"\n    return {ast.unparse(node.body)}"
        else:
            node.name = name
            self._definitions.append(textwrap.dedent(ast.unparse(node)))
        return True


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
