"""The gate for one set of inputs: their reference result, and whatever judges an output by it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Definition
from workbench.experiment.gate.custom import CustomGate
from workbench.experiment.gate.expected import Precision
from workbench.experiment.gate.outputs import WithGradients
from workbench.experiment.gate.sensitivity import Noise
from workbench.experiment.gate.tolerance import ByOutput, ToleranceGate
from workbench.experiment.operands import Arguments, arrays, as_tensor
from workbench.verdict import Verdict


@dataclass(frozen=True)
class Rules:
    """What is the same for any inputs of a case. `beat` comes before each call of users' code."""

    definition: Definition
    reference: Callable[..., Any] | None
    rtol: ByOutput
    atol: ByOutput
    beat: Callable[[], None]

    def copy(self, inputs: Arguments) -> Arguments:
        with self.definition.running():  # A copy of a stand-in GPU tensor must be one too.
            return operands.private_copy(inputs)

    def result(self, inputs: Arguments, noise: Noise | None = None) -> object:
        if self.reference is None:
            return None
        copies = self.copy(inputs)
        self.beat()
        noisy = noise.on(copies) if noise else nullcontext()
        with torch_settings.restored(), self.definition.running(), noisy:
            return self.reference(*copies)


class Gate:
    """With a check, the default gate is left with the gradients, if there are any."""

    def __init__(self, rules: Rules, inputs: Arguments) -> None:
        self.rules, self.inputs, self.expected = rules, inputs, rules.result(inputs)
        self._custom = self._default = None
        check, probe = rules.definition.check, partial(_probe, rules, inputs)
        if check is not None:
            self._custom = CustomGate(check, inputs, _forward(self.expected))
        if check is None or isinstance(self.expected, WithGradients):
            expected = _for_default(rules, self.expected)
            scalars = _scalar_dtype(inputs)
            self._default = ToleranceGate(expected, rules.rtol, rules.atol, scalars, probe, inputs)

    @property
    def probes(self) -> int:
        """They widen the tolerance."""
        return self._default.probes if self._default else 0

    def judge(self, output: object, precision: Precision = None) -> Verdict:
        self.rules.beat()
        verdict = Verdict()
        if self._custom:
            with torch_settings.restored(), self.rules.definition.running():
                verdict = self._custom.judge(_forward(output))
        if self._default and verdict.ok:
            verdict = self._default.judge(_for_default(self.rules, output), precision).then(verdict)
        return verdict

    def passing_controls(self, output: object, precision: Precision) -> list[str]:
        """The plainly wrong outputs that would have passed in place of `output`, a right one."""
        controls = []
        if self._custom:
            with torch_settings.restored(), self.rules.definition.running():
                controls += self._custom.passing_controls(_forward(output))
        if self._default:
            controls += self._default.passing_controls(_for_default(self.rules, output), precision)
        taken = (i for i, _ in enumerate(arrays(self.inputs)) if self._takes(i, output, precision))
        if not controls and any(not self._is_a_copy(i, output, precision) for i in taken):
            controls.append("an input")
        return controls

    def ignores(self, index: int) -> bool:
        """Whether the reference gives the same result with this one of the input arrays wiped."""
        try:
            copies = self.rules.copy(self.inputs)
            operands.poison(arrays(copies)[index])
            return ToleranceGate(self.expected, 0, 0).judge(self.rules.result(copies)).ok
        except Exception:  # The reference did look at it.
            return False

    def _takes(self, index: int, output: object, precision: Precision) -> bool:
        """Whether an input would pass for the output."""
        array, output = arrays(self.inputs)[index], _forward(output)
        is_like = any(x.shape == array.shape and 0 not in x.shape for x in arrays(output))
        if not (is_like and operands.is_numeric(array)):
            return False
        if self._custom is None:
            assert self._default is not None
            return self._default.would_take(as_tensor(array), output, precision)
        if not (self._custom.is_quick and type(output) is type(array)):
            return False
        (fake,) = self.rules.copy((array,))
        with torch_settings.restored(), self.rules.definition.running():
            return self._custom.passes(fake)

    def _is_a_copy(self, index: int, output: object, precision: Precision) -> bool:
        """Whether that input would pass whatever it held. Then it is simply the right answer."""
        copies, generator = self.rules.copy(self.inputs), torch.Generator().manual_seed(0)

        def scattered(values: torch.Tensor) -> torch.Tensor:
            return 10 * torch.randn(values.shape, generator=generator, device="cpu")

        with suppress(Exception):
            operands.overwrite(arrays(copies)[index], scattered)
            return Gate(self.rules, copies)._takes(index, output, precision)
        return False


def _probe(rules: Rules, inputs: Arguments, noise: Noise) -> object:
    return _for_default(rules, rules.result(inputs, noise))


def _forward(result: object) -> object:
    return result.output if isinstance(result, WithGradients) else result


def _for_default(rules: Rules, result: object) -> object:
    if rules.definition.check is not None and isinstance(result, WithGradients):
        return replace(result, output=())
    return result


def _scalar_dtype(inputs: Arguments) -> torch.dtype:
    """A Python float made from f32 or narrower inputs was most likely summed in f32."""
    narrow = [x for x in arrays(inputs) if "float" in str(x.dtype) and x.itemsize < 8]
    return torch.float32 if narrow else torch.float64
