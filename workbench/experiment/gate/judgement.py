"""What a gate says of one output."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Judgement:
    ok: bool
    error: float = math.nan
    abs_error: float = math.nan
    message: str = ""
    errors: torch.Tensor | None = None
    """For a failure: each element's error over its tolerance, in the worst output."""


def mismatch(message: str) -> Judgement:
    return Judgement(False, math.inf, math.inf, message)
