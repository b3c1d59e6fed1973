"""List the public names and command-line flags of a release.

At a release, copy its notebooks here, and in its checkout run
`python tests/release/surface.py > tests/release/surface.json`.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

NOTEBOOKS = Path(__file__).with_name("notebooks")
PACKAGES = ["", ".mx", ".lanes", ".codegen", ".experiment", ".machine"]


def code_of(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def resolve(name):
    """`f().x` is the attribute x of the class that f returns."""
    first, *rest = name.split("()")
    value = pkgutil.resolve_name(first)
    for attribute in rest:
        value = returned_class(value)
        value = getattr(value, attribute[1:]) if attribute else value
    return value


def returned_class(function):
    kind = getattr(function, "__annotations__", {}).get("return")
    kind = function.__globals__.get(kind) if isinstance(kind, str) else kind
    return kind if inspect.isclass(kind) and kind.__module__.startswith("workbench") else None


def parameters(value):
    """Each as its name, its kind, and its default: None without one, "..." for one not plain."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return None
    try:
        signature = inspect.signature(value)
    except ValueError:  # A built-in's subclass.
        return None
    plain = str | int | float | tuple | None

    def default(given):
        if given is inspect.Parameter.empty:
            return None
        return (
            repr(given) if isinstance(given, plain) or "torch" in type(given).__module__ else "..."
        )

    return [[p.name, p.kind.name, default(p.default)] for p in signature.parameters.values()]


def members(kind):
    """Its own public attributes, with the fields that have no default."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("workbench")]
    names = {
        name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))
    }
    return sorted(name for name in names if not name.startswith("_"))


def used_by_notebooks():
    for code in map(code_of, sorted(NOTEBOOKS.glob("*.ipynb"))):
        for module, names in re.findall(r"^from (workbench\.studies\S*) import (.*)", code, re.M):
            for name, _, alias in (each.partition(" as ") for each in names.split(", ")):
                if module == "workbench.studies":
                    used = re.findall(rf"(?<![\w.]){alias or name}\.(\w+)", code)
                    yield from (f"{module}.{name}:{attribute}" for attribute in used)
                else:
                    yield f"{module}:{name}"


def names():
    modules = [importlib.import_module(f"workbench{package}") for package in PACKAGES]
    exported = [f"{module.__name__}:{name}" for module in modules for name in module.__all__]
    found, classes = {}, set()

    def add(name, value, is_built_by_users=True):
        found[name] = {"parameters": parameters(value) if is_built_by_users else None}
        if inspect.isclass(value):
            classes.add(value)
            found[name]["members"] = members(value)
            for member in members(value):
                if parameters(getattr(value, member, None)) is not None:
                    found[f"{name}.{member}"] = {"parameters": parameters(getattr(value, member))}

    for name in (*exported, *used_by_notebooks()):
        if not (inspect.isclass(resolve(name)) and resolve(name) in classes):
            add(name, resolve(name))
        found.setdefault(name, {"parameters": None})
    for name in exported:
        if (kind := returned_class(resolve(name))) and kind not in classes:
            add(f"{name}()", kind, is_built_by_users=False)
    return found


def flags(package="workbench.cli", commands=None):
    found = {}
    for name in commands or importlib.import_module("workbench.cli.main").COMMANDS:
        module = importlib.import_module(f"{package}.{name}")
        if hasattr(module, "COMMANDS"):
            found |= {f"{name} {k}": v for k, v in flags(module.__name__, module.COMMANDS).items()}
            continue
        parser = argparse.ArgumentParser()
        module.add_arguments(parser)
        found[name] = sorted(flag for action in parser._actions for flag in action.option_strings)
    return found


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    entries = names() | {f"$ {command}": each for command, each in flags().items()}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
