"""Judge an output by the user's `check=` function."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.cases import signature_of
from workbench.experiment.operands import Arguments, arrays, leaves
from workbench.verdict import Status, Verdict


def _shuffled(values: torch.Tensor) -> torch.Tensor:
    # A rotation moves every value, which a random order of a few values may not.
    flat = values.reshape(-1)
    return torch.cat([flat[-1:], flat[:-1]]).reshape(values.shape)


SHUFFLED = "a shuffled reference"
NEGATIVE_CONTROLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "zeros": lambda values: values.new_zeros(()).expand(values.shape),
    SHUFFLED: _shuffled,
}
"""Each makes a plainly wrong output of a right one. A gate that would pass it is weak."""


class CustomGate:
    """This calls `check(output, *inputs)`, and passes the reference's result as `expected`.

    A check that answers with a `Verdict` is trusted to say for itself when it is weak. Any other is
    tried on the negative controls, once for each kind of output.
    """

    def __init__(self, check: Callable[..., Any], inputs: Arguments, expected: object) -> None:
        self._check, self._inputs, self._keywords = check, inputs, {}
        self._gives_verdicts = False
        self._passing: dict[object, list[str]] = {}
        signature = signature_of(check)
        if signature is not None and "expected" in signature.parameters and expected is not None:
            self._keywords = {"expected": expected}
            if list(signature.parameters)[1:] == ["expected"]:
                self._inputs = ()
        self._refusal = "check refused the output"
        if expected is not None and not self._keywords:
            self._refusal += "; to get the reference's result, it needs a parameter named expected"

    def judge(self, output: object) -> Verdict:
        """The check gets a copy where one can be made, since it may write over its argument."""
        is_plain = all(type(leaf) in (torch.Tensor, np.ndarray) for _, leaf in leaves(output))
        verdict = self._ask(operands.private_copy((output,))[0] if is_plain else output)
        if verdict is None:
            fakes = {name: x for name, x in _controls(output).items() if _differs(x[0], output)}
            taken = [name for name in self.passing_controls(output) if name in fakes]
            if taken or not fakes:
                reason = f"also for {' and '.join(taken)}" if taken else "and cannot be tried"
                raise TypeError(
                    f"check returned None, {reason}; return a bool, or assert something."
                )
        return verdict or Verdict()

    def passing_controls(self, output: object) -> list[str]:
        if self._gives_verdicts:
            return []
        kind = (type(output), *(x.dtype for x in arrays(output)))
        if kind not in self._passing:
            controls = _controls(output).items()
            self._passing[kind] = [n for n, fakes in controls if all(map(self.would_take, fakes))]
        return self._passing[kind]

    def would_take(self, fake: object) -> bool:
        try:
            verdict = Verdict(Status.WRONG) if self._gives_verdicts else self._ask(fake)
        except Exception:  # Raising is one way to turn a control down.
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
            self._gives_verdicts = True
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


def _controls(output: object) -> dict[str, list[object]]:
    """Spoil every array of the output, and then the first alone, as the rest may be operands."""
    if isinstance(output, float | int | np.generic):
        return {"zeros": [type(output)(0)]}
    output = operands.as_tensor(output) if isinstance(output, torch.Tensor) else output
    sizes = [math.prod(array.shape) for array in arrays(output) if operands.is_numeric(array)]
    controls: dict[str, list[object]] = {}
    for name, make in NEGATIVE_CONTROLS.items():
        for count in sorted({len(sizes), 1}, reverse=True):
            if max(sizes[:count], default=0) > (name == SHUFFLED):
                with suppress(TypeError, RuntimeError):  # It holds something that cannot be copied.
                    (fake,) = operands.private_copy((output,))
                    for array in list(filter(operands.is_numeric, arrays(fake)))[:count]:
                        operands.overwrite(array, make)
                    controls.setdefault(name, []).append(fake)
    return controls


def _differs(fake: object, output: object) -> bool:
    pairs = list(zip(arrays(fake), arrays(output), strict=True))
    return any(not operands.same_bits(*pair) for pair in pairs) if pairs else fake != output
