"""Judge one input: the reference says whether it is allowed, and the gate whether it is right."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from workbench import poison
from workbench.experiment import asserting, emulated, operands
from workbench.experiment.definition import Definition, Function, Variant
from workbench.experiment.errors import is_out_of_memory
from workbench.experiment.gate.backward import Backward
from workbench.experiment.gate.buffers import is_written
from workbench.experiment.gate.comparison import Comparison
from workbench.experiment.gate.gate import Rules
from workbench.experiment.gate.noise import ReferenceMode
from workbench.experiment.gate.outputs import Outcome as Result
from workbench.experiment.gate.outputs import named_inputs, parts
from workbench.experiment.operands import Arguments
from workbench.experiment.seeding import seeded
from workbench.fuzzing.example import Example, Shapes
from workbench.fuzzing.offsets import judge_offsets
from workbench.fuzzing.outcomes import Outcome, of_exception, of_verdict
from workbench.fuzzing.recipes import Recipe
from workbench.observation import observe
from workbench.verdict import FlagKind, Verdict, wrong

_LEAST_WORK = 2**26  # The reference may make this many elements, or several times the example's.
_GROWTH = 16
_ELEMENTS_AN_OPERATION = 2**12  # An operation takes as long as this many elements, however small.
_VIEW_RTOL = 1e-4


class Work(ReferenceMode):
    """Stop a reference that grows too costly, at the same point in every run."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.done, self._limit = 0, limit

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not func.is_view
        self.done += _ELEMENTS_AN_OPERATION + (result.numel() if is_new else 0)
        if self.done > self._limit:
            raise MemoryError("The reference is too costly at this size.")
        return result


@dataclass
class Judge:
    """Without a reference, the definition holds the function in its place."""

    example: Example
    definition: Definition
    variant: Variant
    has_reference: bool
    where: Callable[..., object] | None
    seed: int

    def start(self, inputs: Arguments, allow_weak_gate: bool) -> Outcome:
        """Judge the example, and note its result, since an allowed input's must be no worse."""
        self.gradient_axes, self.doubts = 0, list[str]()
        if not self.has_reference:
            return self.alone(inputs)
        verdict, launches, written = asserting.judged(self.definition, self.variant, inputs)
        flags = asserting.require_pass(verdict, allow_weak_gate)
        self.doubts = [flag.text for flag in flags if flag.kind is not FlagKind.FINDING]
        work = Work(math.inf)
        results = self._expected(self._placed(inputs), work)
        self._most_work = max(_LEAST_WORK, _GROWTH * work.done)
        self._example_has = _extremes(results, _largest(inputs))
        outputs = (x.ndim for name, x in results.items() if name.startswith("output"))
        self.gradient_axes = max(outputs, default=0) if self.definition.backward else 0
        return self._outcome(verdict, launches, written)

    def _outcome(self, verdict: Verdict, launches: list[Any], written: list[str]) -> Outcome:
        names = frozenset(filter(None, map(self.example.identifiers.get, written)))
        return replace(of_verdict(verdict), written=names).after(launches)

    def answer(self, recipe: Recipe) -> Shapes | None:
        """The shapes of the reference's results, or None if it does not take these inputs.

        Without a reference, only whether the function takes them is told.
        """
        if not self.has_reference:
            return {} if (outcome := self.judge(recipe)) and outcome.status == "ok" else None
        try:
            inputs = self._placed(self._make(recipe))
            results = self._expected(inputs, Work(self._most_work), backward=False)
        except Exception:
            return None
        return {name: tuple(x.shape) for name, x in results.items()}

    def judge(self, recipe: Recipe) -> Outcome | None:
        """Return None if the input is not allowed."""
        try:
            inputs = self._make(recipe)
        except (RuntimeError, IndexError, NotImplementedError):  # An edit may not suit a shape.
            return None
        if not self._is_wanted(inputs):
            return None
        if recipe.is_huge:
            return judge_offsets(self.definition, self.variant, inputs)
        if self.has_reference and not self._is_allowed(inputs, recipe):
            return None
        try:
            with seeded(self.seed):
                return (
                    self._gate(inputs, recipe) if self.has_reference else self.alone(inputs, recipe)
                )
        except (Exception, SystemExit) as error:
            return None if is_out_of_memory(error) else of_exception(error)

    def variant_for(self, recipe: Recipe) -> Variant:
        """A kernel may compute in the coarser of the example's dtype and the new one."""
        floats = [x.values.dtype for x in self.example.operands.values() if x.values.itemsize > 1]
        kinds = [x for x in (*floats, recipe.dtype) if x and x.is_floating_point]
        if recipe.dtype is None or (coarsest := max(kinds, key=_eps)).itemsize > 2:
            return self.variant
        stated = self.variant.precision
        if isinstance(stated, torch.dtype) and _eps(stated) > _eps(coarsest):
            return self.variant
        return replace(self.variant, precision=coarsest)

    def _make(self, recipe: Recipe) -> Arguments:
        with self.definition.running():
            return recipe.make(self.example, self.seed)

    def _placed(self, inputs: Arguments) -> Arguments:
        if self.definition.target is None or self.definition.keeps_cpu_inputs:
            return inputs
        with self.definition.running():
            return emulated.on_the_gpu(inputs)

    def _is_wanted(self, inputs: Arguments) -> bool:
        """`where` took the example. It may raise for an empty array, or one that has no values."""
        try:
            with self.definition.running():
                return self.where is None or bool(self.where(*inputs))
        except Exception:
            return False

    def _expected(
        self, inputs: Arguments, work: Work, backward: bool = True
    ) -> dict[str, torch.Tensor]:
        reference = self.definition.reference
        assert reference
        if backward and self.definition.backward:
            reference = Backward(reference, inputs, self.definition.backward).of_reference(
                reference
            )
        rules = Rules(self.definition, reference, None, None, lambda: None)
        found = parts(rules.outcome(inputs, mode=work))
        return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}

    def _is_allowed(self, inputs: Arguments, recipe: Recipe) -> bool:
        try:
            results = self._expected(self._placed(inputs), Work(self._most_work))
            if not (results and _extremes(results, _largest(inputs)) <= self._example_has):
                return False
            if recipe.unedited is None:
                return True
            usual = self._expected(self._placed(self._make(recipe.unedited)), Work(self._most_work))
            return all(torch.equal(x, results[name]) for name, x in usual.items())
        except Exception:
            return False

    def _gate(self, inputs: Arguments, recipe: Recipe) -> Outcome:
        """A tolerance that suits the example may not suit others, so the default counts too."""
        definition, variant = self.definition, self.variant_for(recipe)
        if recipe.gradient:
            assert definition.reference
            definition = replace(
                definition, reference=_with_gradient(definition.reference, recipe.gradient)
            )
            variant = replace(variant, function=_with_gradient(variant.function, recipe.gradient))
        outcome = self._first_call(inputs, definition, variant)
        if outcome.symptom == "values" and (definition.rtol, definition.atol) != (None, None):
            by_default = self._first_call(
                inputs, replace(definition, rtol=None, atol=None), variant
            )
            return outcome if by_default.failed else by_default
        return outcome

    def _first_call(self, inputs: Arguments, definition: Definition, variant: Variant) -> Outcome:
        return self._outcome(*asserting.judged(definition, variant, inputs, recheck=False))

    def alone(self, inputs: Arguments, recipe: Recipe | None = None) -> Outcome:
        """Without a reference there are the findings, and a view must give what its copy gives."""
        inputs, variant = self._placed(inputs), self.variant

        def call(arguments: Arguments) -> tuple[object, Verdict, list[Any]]:
            with observe() as seen, self.definition.running(variant.waive), seeded(self.seed):
                prepared = variant.prepare(*arguments) if variant.prepare else arguments
                output = variant.function(*operands.as_arguments(prepared))
            return output, Verdict().with_findings(seen.findings), seen.launches

        with self.definition.running():
            given, dense = operands.private_copy(inputs), _contiguous(operands.private_copy(inputs))
        output, verdict, launches = call(given)
        before, after, copies = (named_inputs(variant.function, x) for x in (inputs, given, dense))
        changed = [x for x in before if is_written(after[x], before[x])]
        for name, part in parts(output).items():
            is_float = isinstance(part, torch.Tensor) and part.is_floating_point()
            if is_float and part.itemsize > 1 and poison.holds_poison(part).any():
                verdict = verdict.then(wrong(f"part of {name} is unwritten"))
        if verdict.ok and recipe and recipe.has_views:
            numeric = [name for name, x in before.items() if operands.is_numeric(x)]
            expected = Result(call(dense)[0], effects={x: copies[x] for x in numeric})
            found = Result(output, effects={x: after[x] for x in numeric})
            rtol = max(_VIEW_RTOL, 4 * max(map(_eps, _floats(inputs)), default=0))
            same = Comparison(expected, rtol).judge(found).verdict
            reason = f"a view and its copy give different results: {same.reason}"
            verdict = verdict.then(same if same.ok else replace(same, reason=reason))
        return self._outcome(verdict, launches, changed)


GRADIENT_CODE = """\
def rearranging_the_gradient(function):
    def rearrange(gradient):
        {line}
        return gradient

    @functools.wraps(function)
    def call(*inputs):
        output = function(*inputs)
        parts = [y for y in torch.utils._pytree.tree_leaves(output) if getattr(y, "grad_fn", None)]
        max(parts, key=torch.Tensor.dim).register_hook(rearrange)
        return output

    return call
"""


def _with_gradient(function: Function, line: str) -> Function:
    names: dict[str, Any] = {"torch": torch, "functools": functools, "__name__": __name__}
    exec(GRADIENT_CODE.format(line=line), names)
    return names["rearranging_the_gradient"](function)  # type: ignore[no-any-return]


def _contiguous(inputs: Arguments) -> Arguments:
    """An array that is passed twice stays one array."""
    copies: dict[int, Any] = {}

    def dense(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            copy = array.detach().clone(memory_format=torch.contiguous_format)
            return copies.setdefault(id(array), copy.requires_grad_(array.requires_grad))
        return copies.setdefault(id(array), array.copy())

    return tuple(pytree.tree_map_only((torch.Tensor, np.ndarray), dense, inputs))


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _floats(inputs: Arguments) -> list[torch.dtype]:
    kinds = (operands.as_tensor(x).dtype for x in operands.arrays(inputs) if operands.is_numeric(x))
    return [kind for kind in kinds if kind.is_floating_point and kind.itemsize > 1]


def _largest(inputs: Arguments) -> float:
    """A result must fit the narrowest of the inputs' floats, since the function may return that."""
    return min(torch.finfo(kind).max for kind in (torch.float64, *_floats(inputs)))


def _extremes(results: dict[str, torch.Tensor], largest: float) -> set[str]:
    """A result that is wholly under f32's normal numbers has no digits to be right about."""
    found = set()
    for name, x in results.items():
        if x.is_floating_point() or x.is_complex():
            sizes = (x.float() if x.itemsize == 1 else x).abs().double()
            has = {
                "NaN": sizes.isnan().any(),
                "inf": (sizes > largest).any(),
                "underflow": sizes.any() and (sizes < torch.finfo(torch.float32).tiny).all(),
            }
            found |= {f"{extreme} in {name}" for extreme, is_so in has.items() if is_so}
    return found
