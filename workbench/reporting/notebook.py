"""Find and read the notebooks of a report, and set their parameters."""

import ast
import copy
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode

from workbench.arguments import UsageError
from workbench.reporting import shipped

RESULTS_PARAMETER = "results_dir"
INJECTED_TAG = "injected-parameters"
_WORDS = {"true": True, "false": False, "null": None, "none": None, "inf": math.inf}
_TRUTHS = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_SIZES = ("small", "default", "full")


@dataclass(frozen=True)
class Notebook:
    name: str
    path: Path
    working_folder: Path
    document: NotebookNode
    defaults: dict[str, ast.expr | None]

    def with_parameters(self, given: Mapping[str, str], results: Path) -> NotebookNode:
        """Return a copy with a new cell that overrides what the `parameters` cell declares.

        papermill's own injection would turn a tuple into text.
        """
        lines = [
            f"{name} = {as_source(text, self.defaults[name])}"
            for name, text in given.items()
            if name in self.defaults
        ]
        if RESULTS_PARAMETER in self.defaults:
            lines.append(f"{RESULTS_PARAMETER} = {str(results)!r}")
        document = copy.deepcopy(self.document)
        if lines:
            cell = nbformat.v4.new_code_cell("\n".join(lines), metadata={"tags": [INJECTED_TAG]})
            tagged = [i for i, old in enumerate(document.cells) if has_tag(old, "parameters")]
            document.cells.insert(tagged[-1] + 1, cell)
        return document


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def cell_numbers(document: NotebookNode) -> dict[int, int]:
    """For the index of each cell that runs, the number in its `In[...]`, which findings cite."""
    runs = (
        index
        for index, cell in enumerate(document.cells)
        if cell.cell_type == "code" and cell.source.strip() and not has_tag(cell, "skip-execution")
    )
    return {index: number for number, index in enumerate(runs, 1)}


def read_notebooks(requests: Iterable[str]) -> list[Notebook]:
    """Read each requested notebook once, and give it a name that no other page has."""
    notebooks: dict[Path, Notebook] = {}
    taken = {"index"}
    for path, working_folder in map(_find, requests):
        if path not in notebooks:
            name = next(name for name in numbered(path.stem) if name.casefold() not in taken)
            taken.add(name.casefold())
            document = _read(path)
            notebooks[path] = Notebook(name, path, working_folder, document, _defaults(document))
    return list(notebooks.values())


def numbered(name: str) -> Iterable[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def check_parameters(given: Mapping[str, str], notebooks: Sequence[Notebook]) -> None:
    if RESULTS_PARAMETER in given:
        raise UsageError(f"the report sets {RESULTS_PARAMETER} itself; pass --out DIR instead.")
    known = {name for notebook in notebooks for name in notebook.defaults} - {RESULTS_PARAMETER}
    if unknown := [name for name in given if name not in known]:
        choices = f"choose from {', '.join(sorted(known))}"
        raise UsageError(
            f"unknown parameter {unknown[0]!r} for {', '.join(n.name for n in notebooks)}; "
            f"{choices if known else 'assign it in a cell tagged `parameters`'}."
        )
    for notebook in notebooks:
        for name in given.keys() & notebook.defaults.keys():
            try:
                as_source(given[name], notebook.defaults[name])
            except ValueError as error:
                raise UsageError(f"-p {name} {given[name]}: in {notebook.name}, {error}") from None
        if notebook.path.parent == shipped.folder() and given.get("size", "full") not in _SIZES:
            raise UsageError(
                f"-p size {given['size']} is no size; choose from {', '.join(_SIZES)}."
            )


def as_source(text: str, default: ast.expr | None) -> str:
    """Turn a value from the command line into a Python literal, or else into quoted text.

    The default settles what is unclear: a text parameter stays text, and a list stays a list.
    Bare text for a switch or a number is a ValueError, since any text would count as true.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            value = _WordsAsValues().visit(ast.parse(text.strip(), mode="eval")).body
        ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError):
        value = ast.Constant(text)
    if isinstance(default, ast.Constant) and isinstance(default.value, str):
        quoted = isinstance(value, ast.Constant) and isinstance(value.value, str)
        value = value if quoted else ast.Constant(text)
    elif isinstance(default, ast.Constant) and isinstance(default.value, bool):
        value = ast.Constant(_TRUTHS[word]) if (word := text.strip().lower()) in _TRUTHS else value
        if not (isinstance(value, ast.Constant) and isinstance(value.value, bool | None)):
            raise ValueError(f"its default is {default.value}; pass true or false.")
    elif default and _is_number(default) and ast.literal_eval(value) in (text, text.strip()):
        raise ValueError(f"its default is {ast.unparse(default)}; pass a number, or quoted text.")
    elif isinstance(default, ast.List | ast.Tuple):
        is_none = isinstance(value, ast.Constant) and value.value is None
        if isinstance(value, ast.Constant | ast.UnaryOp) and not is_none:
            value = ast.List([value])
    return ast.unparse(value)


def _is_number(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


class _WordsAsValues(ast.NodeTransformer):
    """Read JSON's words, and let `[f32,bf16]` do without the quotes that a shell would eat."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def _find(request: str) -> tuple[Path, Path]:
    """Return a notebook's path and the folder to run it in, which for a user's is its own."""
    ours, path = shipped.notebooks(), Path(request)
    if request not in ours and path.is_file():
        return path.resolve(), path.resolve().parent
    if (name := request.removesuffix(".ipynb")) in ours:
        return ours[name], Path.cwd()
    raise UsageError(
        f"no notebook {request!r}; pass the path of an .ipynb file, or one of: {', '.join(ours)}."
    )


def _read(path: Path) -> NotebookNode:
    """Read a notebook, and drop its outputs."""
    try:
        # Old notebooks lack cell ids, which the upgrade adds.
        with warnings.catch_warnings(action="ignore"):
            document: NotebookNode = nbformat.v4.upgrade(nbformat.read(path, as_version=4))
            nbformat.validate(document)
    except Exception as error:  # What nbformat raises depends on how the file is broken.
        reason = str(error).partition("\n")[0][:200]
        raise UsageError(
            f"{path} is not a readable notebook ({reason}); pass an .ipynb file."
        ) from error
    document.cells = [cell for cell in document.cells if not has_tag(cell, INJECTED_TAG)]
    for cell in document.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return document


def _defaults(document: NotebookNode) -> dict[str, ast.expr | None]:
    """Return each name that a `parameters` cell assigns, with the value written there."""
    defaults: dict[str, ast.expr | None] = {}
    for cell in document.cells:
        if cell.cell_type != "code" or not has_tag(cell, "parameters"):
            continue
        try:
            statements = ast.parse(TransformerManager().transform_cell(cell.source)).body
        except SyntaxError:
            continue  # Running the cell reports this, with its number.
        for statement in statements:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        direct = node in ast.iter_child_nodes(statement)
                        defaults[node.id] = statement.value if direct else None
    return defaults
