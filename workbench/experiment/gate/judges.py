"""Decide whether an output is right, and whether that decision means anything."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from workbench.experiment.cases import signature_of
from workbench.experiment.operands import Arguments, as_tensor, leaves

# In units of eps · (|reference| + its rms), torch's own kernels need up to 84 in f32, where sums
# round at every step, and 0.5 in 16 bits, where only the result is rounded.
WIDE_ROUNDINGS, NARROW_ROUNDINGS = 256, 2
_CHUNK = 2**17  # elements compared at once: the temporaries stay in cache, whatever the output
_QUICK_CHECK_SECONDS = 0.1


@dataclass(frozen=True)
class Judgement:
    ok: bool
    error: float = math.nan
    abs_error: float = math.nan
    message: str = ""


class ToleranceGate:
    """Holds each element within `atol + rtol · |reference|`.

    `rtol` defaults to a few roundings of the output's dtype, and `atol` to `rtol` times the
    reference's root mean square. `scalar_dtype` is the precision behind a bare Python float.
    """

    def __init__(
        self,
        expected: object,
        rtol: float | None = None,
        atol: float | None = None,
        scalar_dtype: torch.dtype = torch.float64,
    ) -> None:
        self._rtol, self._atol, self._scalar_dtype = rtol, atol, scalar_dtype
        self._expected = _parts(expected, torch.float64)
        self._tensors = {p: x for p, x in self._expected.items() if isinstance(x, torch.Tensor)}
        if not self._tensors:
            raise TypeError(
                f"reference returned {type(expected).__name__}, which holds no numbers; "
                "return arrays, or pass check=."
            )
        self._rms = {path: _rms(tensor) for path, tensor in self._tensors.items()}

    def judge(self, output: object) -> Judgement:
        parts = _parts(output, self._scalar_dtype)
        if list(parts) != list(self._expected):
            found, wanted = ([f"output{path}" for path in p] for p in (parts, self._expected))
            return _mismatch(f"returned {', '.join(found)}; the reference has {', '.join(wanted)}")
        judgements = [self._judge_part(path, part) for path, part in parts.items()]
        worst = max(judgements, key=lambda judgement: judgement.error)
        distance = max(judgement.abs_error for judgement in judgements)
        return Judgement(worst.ok, worst.error, distance, worst.message)

    def blind_spots(self, output: object) -> list[str]:
        """The plainly wrong outputs that would have passed in place of `output`, a right one."""
        parts = _parts(output, self._scalar_dtype)
        return [
            f"{name}{f' in output{path}' if path else ''}"
            for path, expected in self._tensors.items()
            for name, impostor in _IMPOSTORS.items()
            if self._would_pass(path, impostor, parts[path].dtype, expected)
        ]

    def _would_pass(
        self, path: str, impostor: "_Impostor", dtype: torch.dtype, expected: torch.Tensor
    ) -> bool:
        if expected.numel() < 2 and impostor is _shuffled:
            return False
        rtol, atol = self._tolerance(path, dtype)
        errors = (_errors(impostor(part), part, rtol, atol)[0] for part in _chunks(expected))
        return all(error.max() <= 1 for error in errors)

    def _tolerance(self, path: str, dtype: torch.dtype) -> tuple[float, float]:
        reference_dtype = self._tensors[path].dtype
        rounded = [d for d in (dtype, reference_dtype) if d.is_floating_point or d.is_complex]
        rtol, floor = self._rtol or 0.0, 0.0
        if self._rtol is None and dtype in rounded:
            info = max(map(torch.finfo, rounded), key=lambda info: info.eps)
            rtol = info.eps * (WIDE_ROUNDINGS if info.bits >= 32 else NARROW_ROUNDINGS)
            floor = info.smallest_normal * info.eps
        return rtol, rtol * self._rms[path] + floor if self._atol is None else self._atol

    def _judge_part(self, path: str, output: Any) -> Judgement:
        expected, name = self._expected[path], f"output{path}"
        if not (isinstance(output, torch.Tensor) and isinstance(expected, torch.Tensor)):
            if type(output) is type(expected) and output == expected:
                return Judgement(True, 0.0, 0.0)
            return _mismatch(f"{name} is {output!r:.60}; the reference has {expected!r:.60}")
        if output.shape != expected.shape:
            shapes = tuple(output.shape), tuple(expected.shape)
            return _mismatch(f"{name} has shape {shapes[0]}; the reference has {shapes[1]}")

        rtol, atol = self._tolerance(path, output.dtype)
        worst, distance, wrong, start, example = 0.0, 0.0, 0, 0, ""
        for found, wanted in zip(_chunks(output), _chunks(expected), strict=True):
            errors, largest_distance = _errors(found.to(wanted.device), wanted, rtol, atol)
            error, distance = float(errors.max()), max(distance, largest_distance)
            if error > 1:
                wrong += int((errors > 1).sum())
            if error > max(worst, 1):
                at = int(errors.argmax())
                index = [int(i) for i in np.unravel_index(start + at, output.shape)]
                example = f"at {index} it is {found[at].item():.7g}, not {wanted[at].item():.7g}"
            worst, start = max(worst, error), start + len(found)
        message = f"{wrong:,} of {output.numel():,} values of {name} are off: {example}"
        return Judgement(not wrong, worst, distance, message if wrong else "")


class CustomGate:
    """The user's `check(output, *inputs)`. A parameter named `expected` gets the reference's."""

    def __init__(self, check: Callable[..., Any], inputs: Arguments, expected: object) -> None:
        self._check, self._inputs, self._keywords = check, inputs, {}
        self._seconds = 0.0
        signature = signature_of(check)
        if signature is not None and "expected" in signature.parameters and expected is not None:
            self._keywords = {"expected": expected}
            if list(signature.parameters)[1:] == ["expected"]:
                self._inputs = ()
        self._refusal = "check refused the output"
        if expected is not None and not self._keywords:
            self._refusal += "; to get the reference's result, it needs a parameter named expected"

    def judge(self, output: object) -> Judgement:
        start = time.perf_counter()
        try:
            answer = self._check(output, *self._inputs, **self._keywords)
        except AssertionError as error:
            return Judgement(False, message=str(error) or "an assertion of check failed")
        self._seconds = time.perf_counter() - start
        ok = getattr(answer, "ok", answer)
        if isinstance(ok, torch.Tensor | np.ndarray | np.generic) and math.prod(ok.shape) == 1:
            ok = ok.item()
        if not isinstance(ok, bool):
            raise TypeError(
                f"check returned {answer!r:.60}; return a bool (True, after assertions), "
                "or an object with .ok."
            )
        size = getattr(answer, "error", None)
        message = "" if ok else str(getattr(answer, "message", "") or self._refusal)
        return Judgement(ok, math.nan if size is None else float(size), message=message)

    def blind_spots(self, output: object) -> list[str]:
        """As for the default gate, where the output is one array and the check is quick."""
        if self._seconds > _QUICK_CHECK_SECONDS or not isinstance(
            output, torch.Tensor | np.ndarray
        ):
            return []
        tensor, spots = as_tensor(output), []
        for name, impostor in _IMPOSTORS.items():
            if tensor.numel() > 1 or impostor is not _shuffled:
                fake = impostor(tensor.reshape(-1)).reshape(tensor.shape)
                if self._passes(fake if isinstance(output, torch.Tensor) else fake.numpy()):
                    spots.append(name)
        return spots

    def _passes(self, output: object) -> bool:
        try:
            return self.judge(output).ok
        except Exception:  # Raising is one way to turn an impostor down.
            return False


def _shuffled(values: torch.Tensor) -> torch.Tensor:
    # A rotation moves every value, which a random order of a few values may not.
    return values.roll(1)


_Impostor = Callable[[torch.Tensor], torch.Tensor]
_IMPOSTORS: dict[str, _Impostor] = {"zeros": torch.zeros_like, "a shuffled reference": _shuffled}


def _parts(value: object, scalar_dtype: torch.dtype) -> dict[str, Any]:
    parts = dict(leaves(value))
    for path, leaf in parts.items():
        if type(leaf) is float:
            parts[path] = torch.tensor(leaf, dtype=scalar_dtype)
        elif isinstance(leaf, torch.Tensor | np.ndarray | np.generic | Number | list):
            parts[path] = as_tensor(leaf)
    return parts


def _mismatch(message: str) -> Judgement:
    return Judgement(False, math.inf, math.inf, message)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat, size = tensor.reshape(-1), _CHUNK if tensor.is_cpu else 64 * _CHUNK
    return (flat[start : start + size] for start in range(0, len(flat), size))


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _rms(tensor: torch.Tensor) -> float:
    """Of the finite values, scaled so that squares neither overflow nor vanish."""
    norm = 0.0
    for chunk in _chunks(tensor):
        sizes = _widened(chunk).abs().nan_to_num_(0.0, 0.0, 0.0)
        if peak := float(sizes.max()):
            share = float(sizes.div_(peak).norm()) / math.sqrt(tensor.numel())
            norm = math.hypot(norm, peak * share)
    return norm


def _errors(
    found: torch.Tensor, wanted: torch.Tensor, rtol: float, atol: float
) -> tuple[torch.Tensor, float]:
    """Each element's error over its tolerance, and the largest absolute error."""
    wide_found, wide_wanted = _widened(found), _widened(wanted)
    distance = (wide_found - wide_wanted).abs()
    if not any(x.is_floating_point() or x.is_complex() for x in (found, wanted)):
        # float64 cannot tell large integers apart.
        distance = distance.maximum((found.long() != wanted.long()).double())
    errors = distance / wide_wanted.abs().mul_(rtol).add_(atol)
    if not errors.max().isfinite():
        agree = (distance == 0) | (wide_found.isnan() & wide_wanted.isnan())
        if found.is_floating_point() and not wanted.is_complex():
            agree |= wide_found.isinf() & (wide_found == wanted.to(found.dtype).double())
        errors, distance = (
            x.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0) for x in (errors, distance)
        )
    return errors, float(distance.max())
