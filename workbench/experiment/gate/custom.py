"""A gate that the user has written."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.cases import signature_of
from workbench.experiment.gate.tolerance import NEGATIVE_CONTROLS
from workbench.experiment.operands import Arguments, arrays
from workbench.verdict import Status, Verdict

_QUICK_CHECK_SECONDS = 0.1


class CustomGate:
    """`check(output, *inputs)`. A parameter named `expected` gets the reference's result."""

    def __init__(self, check: Callable[..., Any], inputs: Arguments, expected: object) -> None:
        self._check, self._inputs, self._keywords = check, inputs, {}
        self._seconds = 0.0
        self._can_fail = False
        signature = signature_of(check)
        if signature is not None and "expected" in signature.parameters and expected is not None:
            self._keywords = {"expected": expected}
            if list(signature.parameters)[1:] == ["expected"]:
                self._inputs = ()
        self._refusal = "check refused the output"
        if expected is not None and not self._keywords:
            self._refusal += "; to get the reference's result, it needs a parameter named expected"

    def judge(self, output: object) -> Verdict:
        start = time.perf_counter()
        verdict = self._ask(output)
        self._seconds = time.perf_counter() - start
        if verdict is None and not self._can_fail:
            fakes = {name: x for name, x in _controls(output).items() if _differs(x, output)}
            taken = [name for name, fake in fakes.items() if self.passes(fake)]
            if taken or not fakes:
                reason = f"also for {' and '.join(taken)}" if taken else "and cannot be tried"
                raise TypeError(
                    f"check returned None, {reason}; return a bool, or assert something."
                )
            self._can_fail = True
        return verdict or Verdict()

    def passing_controls(self, output: object) -> list[str]:
        """As for the default gate, where the output is one array and the check is quick."""
        is_array = isinstance(output, torch.Tensor | np.ndarray) and 0 not in output.shape
        if not (self.is_quick and is_array and all(map(operands.is_numeric, arrays(output)))):
            return []
        return [name for name, fake in _controls(output).items() if self.passes(fake)]

    @property
    def is_quick(self) -> bool:
        return self._seconds <= _QUICK_CHECK_SECONDS

    def passes(self, output: object) -> bool:
        try:
            verdict = self._ask(output)
        except Exception:  # Raising is one way to turn an control down.
            return False
        return verdict is None or verdict.ok

    def _ask(self, output: object) -> Verdict | None:
        try:
            answer = self._check(output, *self._inputs, **self._keywords)
        except AssertionError as error:
            return Verdict(Status.WRONG, str(error) or "an assertion of check failed")
        if answer is None:
            return None
        if isinstance(verdict := getattr(answer, "verdict", answer), Verdict):
            return verdict
        ok = getattr(answer, "ok", answer)
        if isinstance(ok, torch.Tensor | np.ndarray | np.generic) and math.prod(ok.shape) == 1:
            ok = ok.item()
        if not isinstance(ok, bool):
            raise TypeError(f"check returned {answer!r:.60}; return a bool, or an object with .ok.")
        size, errors = getattr(answer, "error", None), getattr(answer, "errors", None)
        return Verdict(
            Status.OK if ok else Status.WRONG,
            "" if ok else str(getattr(answer, "message", "") or self._refusal),
            error=math.nan if size is None else float(size),
            errors=errors if isinstance(errors, torch.Tensor) and not ok else None,
        )


def _controls(output: object) -> dict[str, object]:
    if isinstance(output, float | int | np.generic):
        return {"zeros": type(output)(0)}
    output = operands.as_tensor(output) if isinstance(output, torch.Tensor) else output
    fakes: dict[str, object] = {}
    for name, make in NEGATIVE_CONTROLS.items():
        if any(name == "zeros" or math.prod(array.shape) > 1 for array in arrays(output)):
            (fakes[name],) = operands.private_copy((output,))
            for array in arrays(fakes[name]):
                operands.overwrite(array, make)
    return fakes


def _differs(fake: object, output: object) -> bool:
    pairs = list(zip(arrays(fake), arrays(output), strict=True))
    return any(not operands.same_bits(*pair) for pair in pairs) if pairs else fake != output
