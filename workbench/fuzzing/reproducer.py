"""Write the pytest test that shows a failure."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

from workbench.fuzzing.changes import Changes
from workbench.fuzzing.judging import GRADIENT_CODE, Judge
from workbench.fuzzing.naming import Code, Namespace
from workbench.fuzzing.recipes import Recipe, Writer, own_values

_BACKWARD = """\
def both_ways(*inputs):
    output = torch.utils._pytree.tree_leaves({function}(*inputs))
    parts = [y for y in output if getattr(y, "grad_fn", None)]
    torch.autograd.backward(parts, [torch.empty_like(y) for y in parts])
"""


class Reproducer:
    """`keywords` are those of `wb.assert_matches` that the user has passed."""

    def __init__(self, judge: Judge, writer: Writer, keywords: Mapping[str, Any]) -> None:
        self._judge, self._writer, self._keywords = judge, writer, keywords
        self._example, self._target = judge.example, judge.definition.target

    def test(self, changes: Changes, sentence: str, number: int) -> str:
        judge, names = self._judge, Namespace(taken=self._example.shapes)
        placed = any(x.is_on_gpu for x in self._example.operands.values())
        moves = self._target and not (
            placed or judge.has_reference or judge.definition.keeps_cpu_inputs
        )
        recipe = self._writer.recipe(changes, on_gpu=True if moves else None)
        assert recipe
        lines = [
            f"torch.manual_seed({judge.seed})",
            *self._own_values(recipe, names),
            *recipe.lines,
        ]
        constants = {name: Code(names.of(x, name)) for name, x in self._example.constants.items()}
        variables = {name: Code(name) for name in self._example.shapes} | constants
        arguments = ", ".join(map(repr, self._example.arguments(variables)))
        function = names.of(judge.variant.function, "function")
        if recipe.is_huge:
            lines += self._inspection(names, function, arguments)
        elif judge.has_reference:
            lines += self._gate(recipe, names, function, arguments)
            lines = self._in_a_block(lines, "") if placed and self._target else lines
        else:
            lines = self._alone(recipe, names, lines, function, arguments)
        name = re.sub(r"\W", "", getattr(judge.variant.function, "__name__", "function"))
        comment = textwrap.wrap(
            f"It is {sentence}.", 94, initial_indent="# ", subsequent_indent="# "
        )
        body = textwrap.indent("\n".join([*comment, *lines]), "    ")
        return f"{names.preamble()}\n\n\ndef test_{name}_{number}():\n{body}\n"

    def _own_values(self, recipe: Recipe, names: Namespace) -> list[str]:
        return [
            f"{own_values(name)} = {names.of(self._example.operands[name].values, name)}"
            for name in sorted(self._writer.kept)
            if not recipe.is_huge
        ]

    def _gate(self, recipe: Recipe, names: Namespace, function: str, arguments: str) -> list[str]:
        variant = self._judge.variant_for(recipe)
        reference = names.of(self._judge.definition.reference, "reference")
        if recipe.gradient:
            names.add("import functools", GRADIENT_CODE.format(line=recipe.gradient))
            function, reference = (f"rearranging_the_gradient({x})" for x in (function, reference))
        own = {name: getattr(variant, name) for name in ("precision", "waive", "overwrites")}
        own["waive"] += self._judge.definition.waive
        keywords = {"target": self._target, **self._keywords}
        if variant.prepare:
            function = (
                f"wb.Variant({function}{_written({'prepare': variant.prepare, **own}, names)})"
            )
        else:
            keywords |= own
        keywords["allow_weak_gate"] = True
        return [
            f"wb.assert_matches({function}, {reference}, {arguments}{_written(keywords, names)})"
        ]

    def _inspection(self, names: Namespace, function: str, arguments: str) -> list[str]:
        lines = ["# Meta tensors need no memory, and are enough to follow the offsets."]
        if self._judge.definition.backward:
            names.add("import torch", _BACKWARD.format(function=function))
            floats = (x for x, y in self._example.operands.items() if y.values.is_floating_point())
            lines += [f"{name}.requires_grad_()" for name in floats]
            function = "both_ways"
        target = _written({"target": self._target}, names)
        return [
            *lines,
            f"for code in wb.inspect({function}, {arguments}{target}):",
            "    assert not code.obstacles, code.obstacles",
            "    assert not any(x.startswith('Overflow') for x in code.warnings), code.warnings",
        ]

    def _alone(
        self, recipe: Recipe, names: Namespace, lines: list[str], function: str, arguments: str
    ) -> list[str]:
        lines = [*lines, f"inputs = ({arguments},)"]
        if prepare := self._judge.variant.prepare:
            function = f"(lambda *xs: {function}(*{names.of(prepare, 'prepare')}(*xs)))"
        names.add("from torch.utils._pytree import tree_map_only")
        dense = "x.detach().clone(memory_format=torch.contiguous_format)"
        lines.append(f"copies = tree_map_only(torch.Tensor, lambda x: {dense}, inputs)")
        if any(x.is_numpy for x in self._example.operands.values()):
            names.add("import numpy as np")
            lines.append("copies = tree_map_only(np.ndarray, np.ndarray.copy, copies)")
        lines += [
            "# What is left unwritten is NaN, which is close to nothing.",
            f"output, expected = {function}(*inputs), {function}(*copies)",
            "torch.testing.assert_close(output, expected)",
            "torch.testing.assert_close(inputs, copies, equal_nan=True)",
        ]
        return self._in_a_block(lines, "gpu.assert_ok()") if self._target else lines

    def _in_a_block(self, lines: list[str], ending: str) -> list[str]:
        waive = self._judge.variant.waive
        opening = f"with wb.emulate({self._target!r}{f', waive={waive!r}' * bool(waive)}) as gpu:"
        return [opening, *(f"    {line}" for line in lines), *filter(None, [ending])]


def _written(keywords: Mapping[str, Any], names: Namespace) -> str:
    stated = {key: x for key, x in keywords.items() if x is not None and x is not False and x != ()}
    return "".join(f", {key}={names.of(value, key)}" for key, value in stated.items())
