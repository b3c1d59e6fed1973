"""`tl.dot` under a target, against recordings of real cards and against the plain model."""

import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.tiles import apply, require_fp8_casts
from workbench.reference import tensor_core as model
from workbench.triton_support.targets import TARGETS

RECORDINGS = Path(__file__).parents[4] / "shared" / "data" / "tensor_cores.npz"
TYPES = {
    "f16": (torch.float16, -14, "f16"),
    "bf16": (torch.bfloat16, -126, "f16"),
    "tf32": (torch.float32, -126, "tf32"),
    "e4m3": (torch.float8_e4m3fn, -6, "fp8"),
    "e5m2": (torch.float8_e5m2, -14, "fp8"),
}
RECORDED = [
    *(
        (target, name)
        for target in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100")
        for name in ("f16", "bf16", "tf32")
    ),
    *((target, name) for target in ("sm_89", "sm_90") for name in ("e4m3", "e5m2")),
]


def dot(target, a, b, c, options=""):
    with wb.emulate(target, waive="tf32") as gpu:
        out = apply(f"tl.dot(x, y, z, out_dtype=z.dtype{options})", a, b, c, like=c)
    assert not gpu.findings
    return out


def plain(a, b, c, least, adder, **options):
    operands = ([model.operand(x, least) for x in row.double().tolist()] for row in (a, b))
    return model.dot(*operands, float(c), adder, **options)


@pytest.mark.parametrize(("target", "name"), RECORDED)
def test_recorded_results_bit_for_bit(target, name):
    """Khattak and Mikaitis's recordings. Each is the diagonal of a tile, padded with zeros."""
    if not RECORDINGS.exists():
        pytest.skip("the recordings of real cards are not beside this checkout")
    dtype, least, unit = TYPES[name]
    with np.load(RECORDINGS) as data:
        a, b, c, d = (torch.from_numpy(data[f"{target}.{name}.{part}"]) for part in "abcd")
    left, right = (
        torch.nn.functional.pad(x, (0, 32 - x.shape[1], 0, 24)).view(16, 64, 32).to(dtype)
        for x in (a, b)
    )
    totals = torch.nn.functional.pad(c, (0, 24)).view(16, 64).diag_embed()
    found = dot(target, left, right.mT, totals).diagonal(0, 1, 2).flatten()[:1000]
    assert torch.equal(found.view(torch.int32), d.view(torch.int32))
    if name == "tf32":
        a, b = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
    assert [plain(a[i], b[i], c[i], least, TARGETS[target].adders[unit]) for i in range(100)] == d[
        :100
    ].tolist()


def spread_out(*shape, dtype, span):
    """Over many exponents, with zeros and subnormals."""
    x = torch.randn(shape) * 2.0 ** torch.randint(-span, 3, shape) * (torch.rand(shape) > 0.2)
    return x.to(dtype)


@pytest.mark.parametrize(
    ("target", "name"),
    [*RECORDED[:3], *RECORDED[9:12], *RECORDED[15:], ("sm_100", "e4m3"), ("sm_120", "e5m2")],
)
def test_the_compiled_model_is_the_plain_one(target, name):
    dtype, least, unit = TYPES[name]
    a, b = spread_out(2, 2, 64, 64, dtype=dtype, span=min(-least + 4, 70))
    c = spread_out(2, 64, 64, dtype=torch.float32, span=140)
    found = dot(target, a, b.mT, c)
    if name == "tf32":
        a, b = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
    for i in range(64):
        assert found[1, i, -i] == plain(
            a[1, i], b[1, -i], c[1, i, -i], least, TARGETS[target].adders[unit]
        )


def test_an_f16_accumulator_rounds_to_nearest():
    a, b, c = spread_out(3, 1, 32, 32, dtype=torch.float16, span=12)
    found = dot("sm_90", a, b.mT, c)
    for i in range(32):
        assert found[0, i, i] == plain(
            a[0, i], b[0, i], c[0, i, i], -14, TARGETS["sm_90"].adders["f16"], in_f16=True
        )


def test_inf_nan_and_overflow():
    a, b = torch.ones(2, 1, 16, 16, dtype=torch.bfloat16)
    a[0, 0, 0], a[0, 1, 0], a[0, 2, :2], a[0, 3] = (
        torch.inf,
        torch.nan,
        torch.tensor([torch.inf, -torch.inf]),
        -3e38,
    )
    found = dot("sm_90", a, b, torch.zeros(1, 16, 16))[0, :5, 0]
    torch.testing.assert_close(
        found, torch.tensor([torch.inf, torch.nan, torch.nan, -torch.inf, 16]), equal_nan=True
    )


def test_hoppers_short_fp8_accumulator_and_its_promotion():
    a, b = torch.rand(2, 1, 64, 1024).to(torch.float8_e4m3fn)
    exact = a.double() @ b.double().mT

    def error(target, options=""):
        with wb.emulate(target, waive="cannot_launch"):
            found = apply(f"tl.dot(x, y{options})", a, b.mT, like=exact.float())
        return float((found / exact - 1).abs().mean())

    assert error("sm_90") > 5e-3
    assert (
        1e-5
        < error("sm_90", ", max_num_imprecise_acc=32")
        < error("sm_90", ", max_num_imprecise_acc=128")
        < 2e-3
    )
    assert error("sm_90", ", max_num_imprecise_acc=0") < 1e-5  # Triton then multiplies in f16.
    assert error("gfx950") < 1e-6


@pytest.mark.parametrize(
    ("target", "rows", "columns", "unit"),
    [
        ("sm_89", 32, 32, "fp8"),
        ("sm_90", 32, 32, "f16"),
        ("sm_90", 64, 8, "f16"),
        ("sm_90", 64, 16, "fp8"),
        ("sm_100", 64, 8, "f16"),
        ("sm_100", 128, 128, "fp8"),
        ("sm_120", 32, 32, "fp8"),
        ("gfx90a", 32, 32, "f16"),
        ("gfx950", 32, 32, "fp8"),
    ],
)
def test_the_unit_is_the_one_that_triton_picks(target, rows, columns, unit):
    require_fp8_casts(target)
    a, b = (torch.zeros(1, n, 128).to(torch.float8_e4m3fn) for n in (rows, columns))

    def launch():
        apply("tl.dot(x, y)", a, b.mT, like=torch.zeros(1, rows, columns))

    with wb.emulate(target) as gpu:
        launch()
    (instruction,) = wb.inspect(launch, target=target)[0].matrix_ops
    assert gpu.launches[f"flops_{unit}"].item() == 2 * rows * columns * 128
    assert (unit == "fp8") == ("e4m3" in instruction or "f8f6f4" in instruction)


@pytest.mark.parametrize(
    ("target", "widen"), [("sm_80", ""), ("sm_90", ""), ("sm_90", ".to(tl.float16)")]
)
def test_widened_fp8_is_dealt_out_to_the_instructions_in_pairs(target, widen):
    a, b = spread_out(2, 1, 16, 64, dtype=torch.float8_e5m2, span=14)
    with wb.emulate(target):
        found = apply(f"tl.dot(x{widen}, y{widen})", a, b.mT, like=torch.zeros(1, 16, 16))[0]

    def in_order(order):
        rows, adder = [x[0].float()[:, order] for x in (a, b)], TARGETS[target].adders["f16"]
        return [[plain(x, y, 0, -14, adder) for y in rows[1]] for x in rows[0]]

    assert found.tolist() == in_order(sorted(range(64), key=lambda k: (k // 32, k % 4 >= 2)))
    assert found.tolist() != in_order(list(range(64)))


@pytest.mark.parametrize(
    ("target", "rows", "in_xf32"),
    [("gfx942", 16, True), ("gfx942", 8, False), ("gfx950", 16, False)],
)
def test_an_f32_product_on_gfx942_is_xf32_if_its_tile_fits_the_instruction(target, rows, in_xf32):
    a, b = torch.full((1, rows, 16), 1 + 2**-10 + 2**-11), torch.eye(16)[None]
    with wb.emulate(target) as gpu:
        found = apply("tl.dot(x, y)", a, b, like=a)
    assert found.unique().tolist() == [1 + 2**-10 + 2**-11 * (not in_xf32)]
    assert [finding.kind for finding in gpu.findings] == ["tf32"] * in_xf32


@pytest.mark.parametrize(("target", "expected"), [("gfx90a", 0), ("gfx942", 2**-11)])
def test_gfx90a_takes_a_subnormal_factor_as_zero(target, expected):
    a, b = torch.full((1, 16, 16), 2**-15).half(), torch.ones(1, 16, 16).half()
    assert dot(target, a, b, torch.zeros(1, 16, 16)).unique().tolist() == [expected]


@pytest.mark.parametrize(
    ("target", "wide", "options", "expected"),
    [
        ("sm_90", "bf16", "", [0, 2.0**-25, 2.0**15, math.nan]),
        ("sm_90", "bf16", ", fast_math=True", [0, 2.0**-25, 2.0**15, math.inf]),
        ("sm_90", "fp16", "", [0, 0, math.inf, math.nan]),
        ("gfx942", "fp16", "", [0, 0, math.inf, math.nan]),
        ("gfx950", "bf16", "", [2.0**-128, 2.0**-25, 2.0**15, math.nan]),
        ("gfx950", "fp16", "", [0, 0, 2.0**15, math.nan]),
    ],
)
def test_a_decomposed_scaled_product_scales_in_16_bits(target, wide, options, expected):
    """Each result is the mean of 64 halves, times the scale of its column."""
    a = torch.full((1, 32, 64), 1 / 64, dtype=torch.float16 if wide == "fp16" else torch.bfloat16)
    halves = torch.full((1, 32, 32), 0x11, dtype=torch.uint8)
    scales = torch.tensor([0, 103, 143, 255], dtype=torch.uint8).repeat(1, 2, 8).mT
    with wb.emulate(target):
        expression = f"tl.dot_scaled(x, None, '{wide}', y, z, 'e2m1'{options})"
        found = apply(expression, a, halves, scales, like=torch.zeros(1, 32, 32))
    np.testing.assert_array_equal(found[0, 0, :4], expected)


@pytest.mark.parametrize("element", ["e2m1", "e4m3"])
def test_blackwells_scaled_products(element):
    scales = torch.randint(100, 140, (2, 1, 128, 4), dtype=torch.uint8)
    if element == "e2m1":
        codes = torch.randint(0, 256, (2, 1, 128, 64), dtype=torch.uint8)
        values, adder = wb.mx.MXTensor(codes, None).dequantize(), TARGETS["sm_100"].adders["fp4"]
    else:
        codes = values = spread_out(2, 1, 128, 128, dtype=torch.float8_e4m3fn, span=9)
        adder = TARGETS["sm_100"].adders["fp8"]
    with wb.emulate("sm_100"):
        expression = f"tl.dot_scaled(x, y, '{element}', z, u, '{element}')"
        found = apply(
            expression, codes[0], scales[0], codes[1].mT, scales[1], like=torch.zeros(1, 128, 128)
        )

    def row(side, i):
        for x, scale in zip(
            values[side, 0, i].double().tolist(),
            scales[side, 0, i].repeat_interleave(32).tolist(),
            strict=True,
        ):
            own = 0 if element == "e2m1" else model.operand(x, -6).exponent
            yield model.Operand(Fraction(x) * Fraction(2) ** (scale - 127), own + scale - 127)

    for i in range(32):
        assert found[0, i, i] == model.dot([*row(0, i)], [*row(1, i)], 0.0, adder)
