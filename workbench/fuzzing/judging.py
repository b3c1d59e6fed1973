"""Judge one input: the reference says whether it is allowed, and the gate whether it is right."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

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
from workbench.experiment.gate.outputs import named_inputs, parts
from workbench.experiment.operands import Arguments
from workbench.experiment.seeding import seeded
from workbench.fuzzing.example import Example
from workbench.fuzzing.outcomes import Outcome, of_exception, of_verdict
from workbench.fuzzing.recipes import Recipe
from workbench.observation import observe
from workbench.verdict import Verdict, wrong

_LEAST_WORK = 2**26  # The reference may make this many elements, or several times the example's.
_GROWTH = 16
_ELEMENTS_AN_OPERATION = 2**12  # An operation takes as long as this many elements, however small.
VIEW_RTOL = 1e-4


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
        self.gradient_axes = 0
        if not self.has_reference:
            return self.alone(inputs)
        verdict, launches, written = asserting.judged(self.definition, self.variant, inputs)
        asserting.require_pass(verdict, allow_weak_gate)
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

    def accepts(self, recipe: Recipe) -> bool:
        """Whether the reference takes these shapes. Without one, whether the function does."""
        if not self.has_reference:
            return (outcome := self.judge(recipe)) is not None and outcome.status == "ok"
        try:
            self._expected(self._placed(self._make(recipe)), Work(self._most_work), backward=False)
        except Exception:
            return False
        return True

    def judge(self, recipe: Recipe) -> Outcome | None:
        """Return None if the input is not allowed."""
        try:
            inputs = self._make(recipe)
        except (RuntimeError, IndexError, NotImplementedError):  # An edit may not suit a shape.
            return None
        if self.where and not self._is_wanted(inputs, recipe):
            return None
        if recipe.is_huge:
            return self._judge_offsets(inputs)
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

    def _is_wanted(self, inputs: Arguments, recipe: Recipe) -> bool:
        assert self.where
        try:
            with self.definition.running():
                return bool(self.where(*inputs))
        except (RuntimeError, NotImplementedError):
            if recipe.is_huge:  # It has asked for values, and these inputs have none.
                return False
            raise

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
            if not _extremes(results, _largest(inputs)) <= self._example_has:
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
            given, dense = operands.private_copy(inputs), _contiguous(inputs)
        output, verdict, launches = call(given)
        before, after, copies = (named_inputs(variant.function, x) for x in (inputs, given, dense))
        changed = [x for x in before if is_written(after[x], before[x])]
        for name, part in parts(output).items():
            is_float = isinstance(part, torch.Tensor) and part.is_floating_point()
            if is_float and part.itemsize > 1 and poison.holds_poison(part).any():
                verdict = verdict.then(wrong(f"part of {name} is unwritten"))
        if verdict.ok and recipe and recipe.has_views:
            expected = call(dense)[0], [copies[x] for x in changed]
            rtol = max(VIEW_RTOL, 4 * max(map(_eps, _floats(inputs)), default=0))
            same = Comparison(expected, rtol).judge((output, [after[x] for x in changed])).verdict
            reason = f"a view and its copy give different results: {same.reason}"
            verdict = verdict.then(same if same.ok else replace(same, reason=reason))
        return self._outcome(verdict, launches, changed)

    def _judge_offsets(self, inputs: Arguments) -> Outcome | None:
        """Only an overflow or a grid that is too large counts. A launcher may well need values."""
        from workbench.emulator.overflow import known_integers, overflows
        from workbench.emulator.tracing import trace_launches
        from workbench.triton_support.targets import DEFAULT_TARGET, find_target

        name, function = self.definition.target, self.variant.function
        if self.definition.backward:
            Backward(
                self.definition.reference or function, inputs, self.definition.backward
            ).tracked(inputs)
            function = with_backward(function)
        try:
            prepared = self.variant.prepare(*inputs) if self.variant.prepare else inputs
            target = find_target(name) if name else DEFAULT_TARGET
            launches = trace_launches(lambda: function(*prepared), inputs, target)
        except Exception:
            return None
        known, waived = (
            known_integers(launches, inputs),
            (*self.variant.waive, *self.definition.waive),
        )
        found = [finding for launch in launches for finding in overflows(launch, known)]
        outcome = of_verdict(Verdict().with_findings(x for x in found if x.kind not in waived))
        for launch in launches if "cannot_launch" not in waived else ():
            if not outcome.failed and (reasons := launch.obstacles()):
                message = f"{launch.kernel.name} cannot launch: {reasons[0]}"
                return Outcome("error", message, f"{launch.kernel.name} cannot launch")
        return outcome


def with_backward(function: Function) -> Function:
    def call(*inputs: Any) -> None:
        outputs = [y for y in pytree.tree_leaves(function(*inputs)) if getattr(y, "grad_fn", None)]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])

    return call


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
    def dense(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            return array.detach().clone(memory_format=torch.contiguous_format)
        return array.copy() if operands.arrays(array) else array

    return tuple(pytree.tree_map(dense, inputs))


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _floats(inputs: Arguments) -> list[torch.dtype]:
    kinds = (operands.as_tensor(x).dtype for x in operands.arrays(inputs) if operands.is_numeric(x))
    return [kind for kind in kinds if kind.is_floating_point and kind.itemsize > 1]


def _largest(inputs: Arguments) -> float:
    """A result must fit the narrowest of the inputs' floats, since the function may return that."""
    return min(torch.finfo(kind).max for kind in (torch.float64, *_floats(inputs)))


def _extremes(results: dict[str, torch.Tensor], largest: float) -> set[str]:
    found = set()
    for name, x in results.items():
        wide = x.float() if x.itemsize == 1 else x
        if x.is_floating_point() or x.is_complex():
            found |= {f"NaN in {name}"} if wide.isnan().any() else set()
            found |= {f"inf in {name}"} if (wide.abs().double() > largest).any() else set()
    return found
