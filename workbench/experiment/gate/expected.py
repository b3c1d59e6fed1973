"""One array of the reference's result, and the tolerance of each of its elements."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from workbench.experiment.operands import sampled

# In units of eps, times the element and times its sensitivity. In 32 bits a sum rounds at every
# step, and torch's own need up to 84; in 16 bits only results are rounded.
WIDE_ROUNDINGS, NARROW_ROUNDINGS = 256, 2
_NARROW_SENSITIVITIES = 1.5
_CANCELLATIONS = 32  # What a sum that cancels may lose, in f32's eps times its sensitivity.
_MOST_CANCELLED = 2**-8  # Of the largest element. Beyond it, a probe has met a jump.
_AGAINST_ONE, _LARGEST_UNIT = 4, 16  # For 1 + tanh(x) and the like, inside one operation.
_SPREAD = 6
_STATED_ROOM = 4  # For a variant that states its precision.
_NOISE_OF_ZERO = 2**-30
_CHUNK = 2**17  # elements compared at once: the temporaries stay in cache, whatever the output
_TF32_EPS = 2**-10

Precision = torch.dtype | str | None
Tolerance = Callable[[slice, torch.Tensor], torch.Tensor]
"""Of some of the flat elements, given their sizes."""


class Stated(NamedTuple):
    rtol: float | None = None
    atol: float | None = None


class Expected:
    def __init__(self, tensor: torch.Tensor, stated: Stated) -> None:
        self.shape, self.flat, self.stated = tensor.shape, tensor.reshape(-1), stated
        self._changes: torch.Tensor | None = None  # The root of the probes' summed squares.
        self._probes, self._is_assumed = 0, False

    def is_sensitive_to_rounding(self, dtype: torch.dtype) -> bool:
        return self.stated == Stated() and (dtype.is_floating_point or dtype.is_complex)

    def add_probe(self, moved: torch.Tensor, amplitude: float) -> None:
        if self._is_assumed:
            return
        if self._changes is None:
            self._changes = torch.zeros_like(self.flat, dtype=torch.float64)
        moved = moved.reshape(-1)
        for part in self.chunks():
            change = (widened(moved[part]) - widened(self.flat[part])).abs().div_(amplitude)
            self._changes[part].hypot_(change.nan_to_num_(0.0, 0.0, 0.0))
        self._probes += 1
        vars(self).pop("_quartile", None)

    def assume_sensitivity(self) -> None:
        """Where no probe has moved it, take every element to be made of terms of the usual size."""
        if self._changes is None or not self._changes.any():
            size = self._usual_size / 2 * math.sqrt(self._probes + 1)
            self._changes = torch.full_like(self.flat, size, dtype=torch.float64)
            self._is_assumed = True
            vars(self).pop("_quartile", None)

    def chunks(self) -> Iterator[slice]:
        size = _CHUNK if self.flat.is_cpu else 64 * _CHUNK
        return (slice(start, start + size) for start in range(0, len(self.flat), size))

    def tolerance(self, dtype: torch.dtype, precision: Precision) -> Tolerance:
        """For an output of `dtype`. The default one only widens as probes are added."""
        rtol, atol = self.stated
        eps, roundings, least = self._arithmetic(dtype, precision)
        if not self.is_sensitive_to_rounding(dtype):
            floor = least if rtol is None else 0.0
            relative = roundings * eps if rtol is None else rtol
            absolute = relative * self.rms + floor if atol is None else atol
            return lambda _, sizes: sizes * relative + absolute

        wide_eps = min(eps, torch.finfo(torch.float32).eps)
        floor = roundings * least if roundings == NARROW_ROUNDINGS else least
        floor += _AGAINST_ONE * wide_eps * min(self._usual_size, _LARGEST_UNIT)
        if (changes := self._changes) is None:
            return lambda _, sizes: sizes * (roundings * eps) + floor

        scale, quartile = 1 / math.sqrt(self._probes + 1), self._quartile  # Few probes err low.
        # A kernel may round what the reference computes in one step, so an element is given its
        # usual neighbour's size too, unless the elements are spread over many sizes.
        usual = min(self._usual_size, _SPREAD * quartile) * 5 / 3
        most = math.inf if self.is_zero else self._peak
        is_narrow = roundings == NARROW_ROUNDINGS
        sensitivities = _NARROW_SENSITIVITIES if is_narrow else roundings
        # The inputs reach a kernel exactly, so their being ill-conditioned excuses little.
        room = _STATED_ROOM if precision else 1
        damping = 1.0
        if is_narrow and quartile and not self.is_zero:
            damping = min(room * self._usual_size / quartile, 1.0)

        def tolerance(part: slice, sizes: torch.Tensor) -> torch.Tensor:
            sensitivity = changes[part] * scale + quartile
            excused = (damping * sensitivity).clamp_(min(usual, room * most), room * most)
            cancelled = (_CANCELLATIONS * wide_eps * sensitivity).clamp_(max=_MOST_CANCELLED * most)
            return eps * (roundings * sizes + sensitivities * excused) + cancelled + floor

        return tolerance

    @property
    def is_zero(self) -> bool:
        """By its structure, as the gradient of a bias before a norm: the rest is f64's rounding."""
        return self._peak <= _NOISE_OF_ZERO * self._quartile

    @cached_property
    def _quartile(self) -> float:
        """The lower one, of the sensitivities that are not zero."""
        if self._changes is None:
            return 0.0
        moved = sampled(self._changes)[self._ordinary] / math.sqrt(self._probes + 1)
        return float(moved[moved > 0].quantile(0.25)) if moved.any() else 0.0

    def _arithmetic(self, dtype: torch.dtype, precision: Precision) -> tuple[float, int, float]:
        """The coarsest eps in play, how many of it are allowed, and the least subnormal."""
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0, 0, 0.0
        kinds = [x for x in (dtype, self.flat.dtype, precision) if isinstance(x, torch.dtype)]
        infos = [torch.finfo(x) for x in kinds if x.is_floating_point or x.is_complex]
        info = max(infos, key=lambda info: info.eps)
        least = info.smallest_normal * info.eps
        if precision == "tf32" and info.eps < _TF32_EPS:
            return _TF32_EPS, NARROW_ROUNDINGS, least
        return info.eps, WIDE_ROUNDINGS if info.bits >= 32 else NARROW_ROUNDINGS, least

    @cached_property
    def rms(self) -> float:
        shares = (_norm(_sizes(self.flat[part])) for part in self.chunks())
        return math.hypot(*shares) / math.sqrt(max(len(self.flat), 1))

    @cached_property
    def _peak(self) -> float:
        return max((float(_sizes(self.flat[part]).max()) for part in self.chunks()), default=0.0)

    @cached_property
    def _ordinary(self) -> torch.Tensor:
        """Which of the sampled elements are no fill, such as a mask's -1e9, far above the rest."""
        sizes = _sizes(sampled(self.flat))
        top = sizes.max() if len(sizes) else 0.0
        rest = sizes < top / 8
        has_fill = rest.any() and 0 < sizes[rest].max() < top / 64
        return rest if has_fill else torch.ones_like(rest)

    @cached_property
    def _usual_size(self) -> float:
        sizes = _sizes(sampled(self.flat))[self._ordinary]
        return _norm(sizes) / math.sqrt(max(len(sizes), 1))


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _sizes(values: torch.Tensor) -> torch.Tensor:
    return widened(values).abs().nan_to_num_(0.0, 0.0, 0.0)


def _norm(sizes: torch.Tensor) -> float:
    """Scaled, so that squares neither overflow nor vanish."""
    peak = float(sizes.max()) if len(sizes) else 0.0
    return peak * float((sizes / peak).norm()) if peak else 0.0
