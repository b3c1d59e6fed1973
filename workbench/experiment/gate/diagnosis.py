"""Say what kind of failure an output is: where it lies, and how large it is."""

import math
from dataclasses import replace

import numpy as np
import torch

from workbench import poison
from workbench.experiment.gate.arithmetic import Precision
from workbench.experiment.gate.expected import finite, widened
from workbench.experiment.gate.tolerance import Score, Tolerance

_FEW = 8  # Scattered errors as few as these fall into some box by chance.
_FULL = 0.25
_LARGEST_ROUNDING = 0.05  # No larger rtol is suggested.
_NEAR_MISS = 4


def explain(
    name: str, found: torch.Tensor, tolerance: Tolerance, score: Score
) -> tuple[str, torch.Tensor]:
    """Describe a failure, and return each element's error over its tolerance."""
    wanted = tolerance.expected.tensor
    found = found.to(wanted.device, copy=True)  # A thread may still be writing it.
    errors = tolerance.errors(found)
    wrong = errors > 1
    if not wrong.any():
        return _bias(name, found, tolerance, score), errors.cpu()
    at = int(errors.argmax())
    index = [int(i) for i in np.unravel_index(at, found.shape)]
    values = (_number(x.reshape(-1)[at].item()) for x in (found, wanted))
    message = (
        f"{int(wrong.sum()):,} of {found.numel():,} values of {name} are off: "
        f"at {index} it is {', not '.join(values)}"
    )
    kind = ", ".join(filter(None, (_unwritten(found[wrong]), _region(wrong))))
    if not kind and tolerance.codes and tolerance.is_default:
        kind = _reordered(found, wanted) or _scale(found, tolerance)
        kind = kind or _next_code(found[wrong], wanted[wrong], tolerance.codes)
    elif not kind and found.is_floating_point() and errors.max().isfinite():
        kind = _scale(found, tolerance) or _rounding(found, tolerance, errors)
    return "; ".join(filter(None, (message, kind))), errors.cpu()


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _bias(name: str, found: torch.Tensor, tolerance: Tolerance, score: Score) -> str:
    error, share, is_offset, row = score.bias
    if error <= 1:
        return f"{name} changed while it was being judged"
    if row is not None:
        start = np.unravel_index(row * tolerance.expected.width, found.shape)
        name = f"the row of {name} that starts at {[int(i) for i in start]}"
    digits = 1 - math.floor(math.log10(abs(share))) if 0 < abs(share) < 0.1 else 2
    amount = f"{1 + share:.{digits}f} times the reference's"
    if is_offset:
        amount = f"too {'high' if share > 0 else 'low'} by {abs(share):.{digits}f} of their size"
    return (
        f"{name} is biased: on average its values are {amount}, which rounding cannot explain. "
        "Look for a padded count, a missing term or a wrong constant"
    )


def _unwritten(values: torch.Tensor) -> str:
    is_nan = bool(widened(values).isnan().all())
    # A few bytes may hold the pattern by chance, and every fp8 NaN is the same.
    if values.nbytes >= 2 * (1 if is_nan else _FEW) and poison.holds_poison(values).all():
        return (
            "they are NaN: unwritten, or made of something that was"
            if is_nan
            else "they are unwritten"
        )
    if is_nan and values.itemsize == 1:
        return "they are NaN: too large for their type, or unwritten"
    if is_nan:
        return "they are NaN, made by arithmetic such as inf - inf, 0 / 0 or 0 * inf"
    return "" if widened(values).any() else "they are zero: unwritten, or dropped"


def _reordered(found: torch.Tensor, wanted: torch.Tensor) -> str:
    if not (found.ndim and widened(found).sort().values.equal(widened(wanted).sort().values)):
        return ""
    return (
        "each row has the right values in another order. A tie may go either way only where the "
        "reference returns the indices of torch's sort or topk"
    )


def _next_code(found: torch.Tensor, wanted: torch.Tensor, codes: torch.dtype) -> str:
    found, wanted = widened(found), widened(wanted)
    step: torch.Tensor | float = 1.0
    if codes.is_floating_point:
        info = torch.finfo(codes)
        step = info.eps * wanted.abs().clamp(min=info.smallest_normal)
    if codes is torch.bool or not ((found - wanted).abs() <= step).all():
        return ""
    if len(found) >= _FEW and (found.abs() < wanted.abs()).all():
        return "each is the next code toward zero: it truncates where the reference rounds"
    return (
        "each is the next code, though not at a tie; if it computes in 16 bits before it rounds, "
        "pass that dtype as precision="
    )


def _region(wrong: torch.Tensor) -> str:
    """Name the box that holds every wrong element, if it is small and mostly wrong."""
    box = []
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
        box.append(range(int(hit[0]), int(hit[-1]) + 1))
    count, volume = int(wrong.sum()), math.prod(map(len, box))
    if 2 * volume > wrong.numel() or count < _FULL * volume:
        return ""
    # An axis counts as whole where a few elements at its ends are right by chance.
    cut = [axis for axis, size in enumerate(wrong.shape) if len(box[axis]) < 0.75 * size]
    where = ", ".join(
        ":" if axis not in cut else f"{at.start}:{at.stop}" if len(at) > 1 else str(at.start)
        for axis, at in enumerate(box)
    )
    last = wrong.ndim - 1
    is_row = 0 < last not in cut and all(len(box[axis]) == 1 for axis in range(last))
    at_end = bool(cut) and all(box[axis].stop == wrong.shape[axis] for axis in cut)
    if count == 1 and not at_end:
        return ""
    if is_row:
        kind = "one row, the last" if at_end else "one row"
    elif at_end:
        kind = "a tail"
    elif cut == [last] and last:
        kind = "some columns"
    else:
        kind = "some rows" if last not in cut else "a tile"
    return f"confined to {kind}, [{where}]"


def _scale(found: torch.Tensor, tolerance: Tolerance) -> str:
    wanted = widened(tolerance.expected.tensor)
    if wanted.is_complex() or found.is_complex() or found.numel() < _FEW:
        return ""
    sizes, ratios = finite(wanted.abs()), widened(found) / wanted
    ratio = float(ratios[sizes > sizes.max() / 8].median()) if sizes.any() else 0.0
    if ratio and f"{ratio:.4g}" != "1" and tolerance.score(widened(found) / ratio, 1).worst <= 1:
        return f"every value is {ratio:.4g} times the reference's"
    return ""


def _rounding(found: torch.Tensor, tolerance: Tolerance, errors: torch.Tensor) -> str:
    expected = tolerance.expected
    wanted = widened(expected.tensor)
    needed = float(finite((widened(found) - wanted).abs() / (wanted.abs() + expected.rms)).max())
    rtol = f"rtol={_round_up(needed):g}" if expected.stated.atol is None else "a larger atol"
    also = f" or {rtol}" if needed <= _LARGEST_ROUNDING else ""
    for precision in _coarser(found.dtype) if tolerance.is_default else ():
        arithmetic = replace(tolerance.arithmetic, precision=precision)
        if replace(tolerance, arithmetic=arithmetic).passes(found):
            name = f'"{precision}"' if isinstance(precision, str) else precision
            is_tf32 = precision == "tf32" and (errors > 1).float().mean() > _FULL
            size = "TF32's size" if is_tf32 else "rounding size"
            return f"of {size}: precision={name}{also} would pass"
    if errors.max() <= _NEAR_MISS and needed <= _LARGEST_ROUNDING:
        return f"of rounding size: {rtol} would pass"
    return ""


def _coarser(dtype: torch.dtype) -> list[Precision]:
    """A 16-bit type counts as coarser than itself: stated, it also covers intermediate results."""
    halves: list[Precision] = [torch.float16, torch.bfloat16]
    if dtype.itemsize <= 2:
        return halves[halves.index(dtype) :] if dtype in halves else []
    return [torch.float32, "tf32", torch.bfloat16]


def _round_up(value: float) -> float:
    """Round up to one digit, with room for the next inputs."""
    unit = 10.0 ** math.floor(math.log10(1.5 * value)) if value else 1.0
    return float(f"{math.ceil(1.5 * value / unit) * unit:.1g}")
