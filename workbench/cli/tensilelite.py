"""One GEMM as TensileLite's CPU driver states it: seeded column-major buffers, and two paths."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from workbench.formats.elements import E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS
from workbench.formats.tensor_cores import TF32_FRACTION_BITS
from workbench.mx import MXTensor
from workbench.mx.checking.bound import unsigned
from workbench.mx.epilogue import Epilogue, round_once
from workbench.mx.matmul import gemm_with
from workbench.reference.dense_gemm import dense_gemm

_DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}
_SMALL_FLOATS = {"f4": E2M1, "f8": E4M3, "bf8": E5M2, "f8fnuz": E4M3FNUZ, "bf8fnuz": E5M2FNUZ}
TYPES = (*_DTYPES, "tf32", *_SMALL_FLOATS)
_SCALE_EXPONENTS = 8
_SCALE_PADDING_ELEMENTS = 128
_EPILOGUE_ROUNDINGS = 8


class Side(NamedTuple):
    """A or B. `rows` is M or N, and a `block` of 0 means no scales."""

    rows: int
    k_fastest: bool
    storage: str
    compute: str
    block: int


@dataclass(frozen=True)
class Specification:
    a: Side
    b: Side
    k: int
    batches: int
    alpha: float
    beta: float
    bias: bool
    relu: bool
    scale_alpha_vec: bool
    factor_dim: int
    scale_ab: str
    seed: int

    @property
    def is_fp4(self) -> bool:
        return self.a.storage == "f4"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batches, self.a.rows, self.b.rows

    @property
    def peak_bytes(self) -> int:
        """A generous estimate of the memory that generating, running and validating take."""
        operands = self.batches * (self.a.rows + self.b.rows) * self.k
        return (6 if self.is_fp4 else 40) * operands + 48 * math.prod(self.shape)


class Validation(NamedTuple):
    mismatches: int
    nans: int
    largest_difference: float


class Gemm:
    """The seeded operands of a specification, as [batch, rows, K], and its epilogue."""

    def __init__(self, specification: Specification) -> None:
        self._specification = specification
        random = np.random.default_rng(specification.seed)
        make = _fp4_operand if specification.is_fp4 else _dense_operand
        self.a, self.b = (
            make(random, side, specification.batches, specification.k)
            for side in (specification.a, specification.b)
        )
        self.epilogue = _epilogue(random, specification)

    def run(self, *, fast: bool) -> torch.Tensor:
        """D as [batch, M, N]: float32 for FP4, and float64 for the dense types."""
        a, b = self.a, self.b
        if isinstance(a, MXTensor) and isinstance(b, MXTensor):
            return gemm_with(a, b, self.epilogue, torch.float32, "fast" if fast else "slow")
        assert isinstance(a, torch.Tensor)
        assert isinstance(b, torch.Tensor)
        sums = a @ b.mT if fast else torch.from_numpy(dense_gemm(a.numpy(), b.numpy()))
        return self.epilogue.apply(sums)

    def validate(self, output: torch.Tensor, expected: torch.Tensor) -> Validation:
        """FP4 must agree in every bit, and dense sums as two orders of float64 additions can."""
        differences = (output.double() - expected).abs().masked_fill(output == expected, 0)
        if self._specification.is_fp4:
            agree = output.view(torch.int32) == expected.view(torch.int32)
        else:
            is_near = differences.isfinite() & (differences <= self._tolerance())
            agree = (output == expected) | is_near
        nans = output.isnan() | expected.isnan()
        largest = float(differences.max()) if differences.numel() else 0.0
        return Validation(int((nans | ~agree).sum()), int(nans.sum()), largest)

    def spoil(self, output: torch.Tensor) -> None:
        """Put the first element across zero and past its tolerance, however large alpha is."""
        tolerance = 0 if self._specification.is_fp4 else float(self._tolerance()[0, 0, 0])
        output[0, 0, 0] = -math.copysign(1 + 2 * tolerance, output[0, 0, 0])

    def _tolerance(self) -> torch.Tensor:
        assert isinstance(self.a, torch.Tensor)
        assert isinstance(self.b, torch.Tensor)
        sizes = unsigned(self.epilogue).apply(self.a.abs() @ self.b.abs().mT)
        return sizes * ((self._specification.k + _EPILOGUE_ROUNDINGS) * 2.0**-52)


def rounded_to(name: str, values: torch.Tensor) -> torch.Tensor:
    """float64 values, in the type of that name: truncated for tf32, as the driver does, and else
    rounded to nearest even. FP4 and FP8 saturate."""
    if name in _DTYPES:
        return round_once(values, _DTYPES[name]).double()
    if name == "tf32":
        places = (values.frexp().exponent.double() - 1 - TF32_FRACTION_BITS).exp2()
        return (values / places).trunc() * places
    element = _SMALL_FLOATS[name]
    saturated = values.clamp(-element.largest, element.largest).numpy()
    return torch.from_numpy(saturated.astype(element.dtype).astype(np.float64))


def _fp4_operand(random: np.random.Generator, side: Side, batches: int, k: int) -> MXTensor:
    """All 16 codes, and scales from 2^0 to 2^7. Their padding is NaN, and must not count."""
    shape = batches, side.rows, k
    data = random.integers(0, 256, (math.prod(shape) + 1) // 2, np.uint8)
    if not side.block:
        return MXTensor.from_column_major(data, None, shape, k_fastest=side.k_fastest)
    blocks = k // side.block
    padded = blocks + -blocks % max(1, _SCALE_PADDING_ELEMENTS // side.block)
    table = SCALE_BIAS + random.integers(0, _SCALE_EXPONENTS, (*shape[:2], padded), np.uint8)
    table[..., blocks:] = NAN_SCALE
    scales = (table if side.k_fastest else table.mT).flatten()
    return MXTensor.from_column_major(data, scales, shape, side.block, k_fastest=side.k_fastest)


def _dense_operand(random: np.random.Generator, side: Side, batches: int, k: int) -> torch.Tensor:
    shape = (batches, side.rows, k) if side.k_fastest else (batches, k, side.rows)
    stored = rounded_to(side.storage, torch.from_numpy(random.standard_normal(shape)))
    values = rounded_to(side.compute, stored)
    return values if side.k_fastest else values.mT


def _epilogue(random: np.random.Generator, specification: Specification) -> Epilogue:
    batches, m, n = shape = specification.shape

    def drawn(*sizes: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(sizes, np.float32)).expand(shape)

    along = (m, 1) if specification.factor_dim == 0 else (1, n)
    scale_sizes = {"Scalar": [(1, 1), (1, 1)], "Vector": [(m, 1), (1, n)]}
    sizes = scale_sizes.get(specification.scale_ab, [])
    factors = [drawn(*each) for each in sizes + [along] * specification.scale_alpha_vec]
    if factors or specification.alpha != 1:
        factors.insert(0, torch.tensor(specification.alpha, dtype=torch.float64).expand(shape))
    return Epilogue(
        factors=tuple(factors),
        beta=specification.beta,
        c=drawn(*shape) if specification.beta != 0 else None,
        bias=drawn(batches, *along) if specification.bias else None,
        relu=specification.relu,
    )
