"""Say what kind of failure an output is: where it lies, and how large it is."""

import math
from collections.abc import Callable

import torch

from workbench.experiment.gate.expected import Expected, Precision, widened
from workbench.experiment.operands import INTEGER_POISON

Score = Callable[[torch.Tensor, Precision], float]
"""The worst error of some values over their tolerance, at a precision or the variant's own."""

_FEW = 8  # Scattered errors as few as these fall into some box by chance.
_FULL = 0.25
_LARGEST_ROUNDING = 0.05  # As an rtol.
_NEAR_MISS = 4


def kind_of_failure(
    found: torch.Tensor, expected: Expected, errors: torch.Tensor, score: Score
) -> str:
    wrong, wanted = errors > 1, expected.flat.reshape(expected.shape)
    region = _region(wrong)
    if unwritten := _unwritten(found[wrong.to(found.device)]):
        return ", ".join(filter(None, (unwritten, region)))
    if region or not (found.is_floating_point() and errors.max().isfinite()):
        return region
    return _scale(found, wanted, score) or _rounding(found, expected, errors, score)


def _unwritten(values: torch.Tensor) -> str:
    if widened(values).isnan().all():
        return "they are NaN: unwritten, or made of something that was"
    is_integer = not (values.is_floating_point() or values.is_complex()) and len(values) > 1
    as_bytes = values.view(torch.uint8)  # Free blocks are filled with bytes of 255.
    if is_integer and ((values == INTEGER_POISON).all() or (as_bytes == 255).all()):
        return "they are unwritten"
    return "" if widened(values).any() else "they are zero: unwritten, or dropped"


def _region(wrong: torch.Tensor) -> str:
    """The box that holds every wrong element, if it is a small part of the output, and full."""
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


def _scale(found: torch.Tensor, wanted: torch.Tensor, score: Score) -> str:
    ratios = widened(found) / widened(wanted)
    if wanted.is_complex() or found.numel() < _FEW:
        return ""
    sizes = widened(wanted).abs().nan_to_num(0.0, 0.0, 0.0)
    ratio = float(ratios[sizes > sizes.max() / 8].median()) if sizes.any() else 0.0
    if ratio and f"{ratio:.4g}" != "1" and score(widened(found) / ratio, None) <= 1:
        return f"every value is {ratio:.4g} times the reference's"
    return ""


def _rounding(found: torch.Tensor, expected: Expected, errors: torch.Tensor, score: Score) -> str:
    wanted = widened(expected.flat)
    shares = (widened(found).reshape(-1) - wanted).abs() / (wanted.abs() + expected.rms)
    needed = float(shares.nan_to_num_(0.0, 0.0, 0.0).max())
    rtol = f"rtol={_round_up(needed):g}" if expected.stated.atol is None else "a larger atol"
    also = f" or {rtol}" if needed <= _LARGEST_ROUNDING else ""
    if expected.stated == (None, None):
        for precision in _coarser(found.dtype):
            if score(found, precision) <= 1:
                name = f'"{precision}"' if isinstance(precision, str) else precision
                is_tf32 = precision == "tf32" and (errors > 1).float().mean() > _FULL
                size = "TF32's size" if is_tf32 else "rounding size"
                return f"of {size}: precision={name}{also} would pass"
    if errors.max() <= _NEAR_MISS and needed <= _LARGEST_ROUNDING:
        return f"of rounding size: {rtol} would pass"
    return ""


def _coarser(dtype: torch.dtype) -> list[torch.dtype | str]:
    """A 16-bit type counts as coarser than itself: stated, it also covers intermediate results."""
    halves: list[torch.dtype | str] = [torch.float16, torch.bfloat16]
    if dtype.itemsize <= 2:
        return halves[halves.index(dtype) :] if dtype in halves else []
    return [torch.float32, "tf32", torch.bfloat16]


def _round_up(value: float) -> float:
    """To one digit, with room for the next inputs."""
    unit = 10.0 ** math.floor(math.log10(1.5 * value)) if value else 1.0
    return float(f"{math.ceil(1.5 * value / unit) * unit:.1g}")
