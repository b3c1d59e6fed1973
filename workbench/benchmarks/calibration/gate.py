"""Count how often the default gate fails a right result, and passes a small planted mistake."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from workbench.benchmarks.calibration.mistakes import Operator, planted
from workbench.benchmarks.scorecard import Scorecard
from workbench.experiment import Variant
from workbench.experiment.analysis.tables import as_text
from workbench.experiment.definition import Definition, Options
from workbench.experiment.harness import Candidate, Harness
from workbench.experiment.records import Row
from workbench.verdict import FlagKind

RIGHT = "right"


def judged(operators: Mapping[str, Operator], seed: int = 0) -> pd.DataFrame:
    """Return a row for each operator, dtype, pass and variant, with the gate's verdict."""
    records = [
        {"operator": name, "dtype": str(dtype).removeprefix("torch."), "backward": backward} | row
        for name, operator in operators.items()
        for dtype in operator.dtypes
        for backward in (False, True)[: 1 + operator.has_backward]
        for row in _judged(operator, dtype, backward, seed)
    ]
    return pd.DataFrame(records)


def _judged(operator: Operator, dtype: Any, backward: bool, seed: int) -> Iterator[dict[str, Any]]:
    inputs, target = partial(operator.inputs, dtype), operator.target
    definition = Definition(
        inputs, {}, operator.exact, target=target, backward=backward, configs="first"
    )
    harness = Harness(definition, {}, Options(seed=seed))
    right_answer = None
    for name, function in {RIGHT: operator.function, **planted(operator, backward)}.items():
        candidate = Candidate(Variant(function), Row("{}", name))
        with candidate.guarded():
            harness.judge(candidate)
        answer = candidate.state and candidate.state.answer
        if name == RIGHT:
            right_answer = answer
            harness.recheck([candidate])
        elif answer and answer == right_answer:
            continue  # The mistake has changed no bit, as where all the rows are equal.
        verdict = candidate.row.verdict
        is_weak = any(flag.kind is FlagKind.WEAK_GATE for flag in verdict.flags)
        # A mistake that raises has not been caught by the gate.
        is_correct = verdict.ok if name == RIGHT else verdict.status == "wrong" or is_weak
        row = {"variant": name, "is_correct": is_correct, "is_weak": is_weak}
        yield row | {"status": verdict.status.value, "error": verdict.error, "why": verdict.message}


def score_gate(card: Scorecard, sets: Mapping[str, Mapping[str, Operator]], seed: int) -> None:
    """Score the gate on each set of operators, and list what it has got wrong."""
    for title, operators in sets.items():
        frame = judged(operators, seed)
        right, mistakes = frame[frame.variant == RIGHT], frame[frame.variant != RIGHT]
        title = f"{len(operators)} {title}"
        card.rate(
            f"{title}: a right result passes", right.is_correct.sum(), len(right), at_least=99.5
        )
        caught = mistakes.is_correct.sum()
        card.rate(f"{title}: a planted mistake fails", caught, len(mistakes), at_least=99)
        flagged = (mistakes.is_weak & (mistakes.status != "wrong")).sum()
        heading = (
            f"{title}: a weak gate is flagged on {right.is_weak.sum()} right results, and is all "
            f"that catches {flagged} mistakes."
        )
        missed = frame.loc[
            ~frame.is_correct, ["operator", "dtype", "backward", "variant", "status"]
        ]
        print(as_text(missed.astype(str), [heading]) if len(missed) else heading, flush=True)
