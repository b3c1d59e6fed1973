"""How often the default gate fails torch's own result, and passes a small planted bug."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from workbench.benchmarks.calibration.operators import OPERATORS, Operator
from workbench.benchmarks.scorecard import Scorecard
from workbench.experiment import Variant
from workbench.experiment.definition import Definition, Options
from workbench.experiment.harness import Harness
from workbench.studies.softmax_shapes import DTYPES

RIGHT = "torch"
_BLOCK = 16


def _without_tail(x: Tensor) -> Tensor:
    """What lies past the last whole block of a row is zero."""
    tail = x.shape[-1] % _BLOCK if x.shape[-1] > _BLOCK else 0
    return x * (torch.arange(x.shape[-1]) < x.shape[-1] - (tail or 1))


def _with_a_wrong_row(y: Tensor) -> Tensor:
    """One row in the middle repeats its neighbour."""
    rows = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1).clone()
    rows[len(rows) // 3] = rows[len(rows) // 3 - 1]
    return rows.reshape(y.shape)


def _too_large(y: Tensor) -> Tensor:
    return y * 1.05


def _forward_bugs(operator: Operator) -> dict[str, Callable[..., Tensor]]:
    function = operator.function
    bugs = {
        "dropped tail": lambda x, *rest: function(_without_tail(x), *rest),
        "wrong row": lambda *inputs: _with_a_wrong_row(function(*inputs)),
        "5% scale": lambda *inputs: _too_large(function(*inputs)),
    }
    return bugs | ({"mask off by one": operator.off_by_one} if operator.off_by_one else {})


def _backward_bugs(operator: Operator) -> dict[str, Callable[..., Tensor]]:
    """Their forward passes are right."""

    def spoiled(change: Callable[[Tensor], Tensor], x: Tensor, *rest: Tensor) -> Tensor:
        (alias := x.view_as(x)).register_hook(change)
        return operator.function(alias, *rest)

    def misled(*inputs: Any) -> Tensor:
        assert operator.off_by_one is not None
        output = operator.off_by_one(*inputs).clone()
        output.data.copy_(operator.function(*inputs))
        return output

    changes = {
        "dropped tail": _without_tail,
        "wrong row": _with_a_wrong_row,
        "5% scale": _too_large,
    }
    bugs: dict[str, Callable[..., Tensor]] = {n: partial(spoiled, x) for n, x in changes.items()}
    return bugs | ({"mask off by one": misled} if operator.off_by_one else {})


def _in_float64(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*(x.double() for x in inputs))


def _inputs(operator: Operator, dtype: torch.dtype) -> list[Tensor]:
    first, *rest = map(torch.randn, operator.shapes)
    return [x.to(dtype) for x in (operator.scale * first, *rest)]


def judged(names: Iterable[str] = OPERATORS, seed: int = 0) -> pd.DataFrame:
    """A row for each operator, dtype, pass and variant, with the gate's status and error."""
    records = []
    for name, dtype, backward in product(names, ("f32", "f16", "bf16"), (False, True)):
        operator = OPERATORS[name]
        inputs = partial(_inputs, operator, DTYPES[dtype])
        reference = partial(_in_float64, operator.function)
        definition = Definition(inputs, {}, reference, backward=backward)
        harness = Harness(definition, {}, Options(seed=seed))
        bugs = (_backward_bugs if backward else _forward_bugs)(operator)
        answers = []
        for variant, function in {RIGHT: operator.function, **bugs}.items():
            candidate = harness.check(variant, Variant(function))
            row = candidate.row
            if candidate.state and candidate.state.answer in answers:
                continue  # It has changed no bit, as where all the rows are equal.
            answers += [candidate.state.answer] if candidate.state else []
            case = {"operator": name, "dtype": dtype, "backward": backward, "variant": variant}
            records.append(
                case | {"status": row.status, "error": row.verdict.error, "why": row.message}
            )
    return pd.DataFrame(records)


def score_gate(card: Scorecard, names: Iterable[str]) -> None:
    """Score the gate on those operators, in three dtypes, forward and backward."""
    frame = judged(names)
    right = frame.variant == RIGHT
    passed, caught = frame.status[right] == "ok", frame.status[~right] == "wrong"
    event = f"torch's own result passes, on {frame.operator.nunique()} operators"
    card.rate(event, passed.sum(), len(passed), at_least=99)
    card.rate("a planted bug fails", caught.sum(), len(caught), at_least=99)
