"""What the table of operations leaves out: every tie, warnings, options and worked cases."""

import math

import gfloat
import gfloat.formats
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import workbench as wb
from tests.findings import assert_finds
from tests.tiles import assert_gives, require_fp8_casts

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_bit_pattern_survives_a_bitcast_and_a_select(dtype):
    bits = torch.arange(-(2**15), 2**15).short().view(16, -1)
    assert_gives(
        "tl.where(y != 7, x, x).to(tl.int16, bitcast=True)", bits.view(dtype), bits, expected=bits
    )


NARROW = {
    "float16": (torch.float16, gfloat.formats.format_info_binary16),
    "bfloat16": (torch.bfloat16, gfloat.formats.format_info_bfloat16),
    "float8e4nv": (torch.float8_e4m3fn, gfloat.formats.format_info_ocp_e4m3),
    "float8e5": (torch.float8_e5m2, gfloat.formats.format_info_ocp_e5m2),
}


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return codes.view(dtype).view(4, -1)


def around_every_tie(dtype):
    values = every_value(dtype).double().flatten().sort().values
    ties = ((values + values.roll(1)) / 2).float()
    return torch.stack([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])


@pytest.mark.parametrize(
    ("name", "rounding"),
    [(name, "rtne") for name in NARROW] + [(name, "rtz") for name in NARROW if "e4" not in name],
)
def test_narrow_floats_round_as_gfloat_does(name, rounding):
    dtype, info = NARROW[name]
    assert_gives("x.to(tl.float32)", every_value(dtype), expected=every_value(dtype).float())

    x = torch.cat([around_every_tie(dtype), around_every_tie(dtype) * 1.25])
    mode = gfloat.RoundMode.TiesToEven if rounding == "rtne" else gfloat.RoundMode.TowardZero
    saturates = dtype.itemsize == 1 and rounding == "rtne"
    rounded = gfloat.round_ndarray(info, x.double().numpy(), mode, sat=saturates)
    expression = f"x.to(tl.{name}, fp_downcast_rounding='{rounding}').to(tl.float32)"
    assert_gives(expression, x, expected=torch.from_numpy(rounded).float())


@triton.jit
def biased(x_ptr, out_ptr, least):
    index = tl.arange(0, 4)
    x = tl.load(x_ptr + index)
    codes = x.to(tl.uint8) + 127
    tl.store(out_ptr + index, codes, x >= least)


@pytest.mark.parametrize(
    ("target", "expected"), [("sm_90", [127, 127, 127, 129]), ("gfx950", [124, 126, 127, 129])]
)
def test_a_negative_float_as_uint8_has_the_targets_value_and_warns_if_it_is_used(target, expected):
    def run(least):
        with wb.emulate(target) as gpu:
            out = torch.zeros(4, dtype=torch.uint8, device="cuda")
            biased[(1,)](torch.tensor([-3.0, -1.0, -0.5, 2.0], device="cuda"), out, least)
            return out.tolist(), gpu.findings

    values, findings = run(-9.0)
    assert values == expected
    finding = assert_finds(findings, "undefined_cast", biased, "tl.uint8", "out_ptr")
    assert (finding.severity, finding.count) == ("warning", 2)
    assert "0 on NVIDIA and 253 on AMD" in finding.message
    assert not run(-0.5)[1]


@pytest.mark.parametrize(
    ("target", "expression", "x", "expected", "warns"),
    [
        ("sm_90", "x.to(tl.int32)", [math.nan, 3e9], [0, 2**31 - 1], False),
        ("sm_90", "x.to(tl.uint8)", [1, 448], [1, 192], True),
        ("sm_90", "x.to(tl.int16)", [7e4, 1], [32767, 1], True),
        ("gfx942", "x.to(tl.int16)", [7e4, 1], [4464, 1], True),
        ("sm_90", "x.to(tl.int64)", [math.nan, 1], [-(2**63), 1], True),
        ("sm_80", "x.to(tl.float8e5)", [1.125, 57344], [1.25, 57344], False),
        ("sm_80", "x.to(tl.float8e5)", [1e5, math.nan], [math.inf, 0], True),
        ("sm_89", "x.to(tl.float8e4nv)", [1.0626, 1e5], [1, 448], False),
        ("sm_90", "x.to(tl.float8e4nv)", [1.0626, 1e5], [1.125, 448], False),
        ("gfx942", "x.to(tl.float16).to(tl.float8e4nv)", [470, 480], [math.nan, 448], True),
        ("sm_90", "0 / tl.exp2(x)", [-127, -126], [math.nan, 0], False),
        ("sm_90", "x % 0.1", [1, 0.125], [-(2**-26), 0.125 - 13421773 * 2**-27], False),
        ("sm_90", "tl.clamp(x / x, -448.0, 448.0)", [0, 1], [448, 1], False),
    ],
)
def test_worked_cases(target, expression, x, expected, warns):
    if "float8" in expression:
        require_fp8_casts(target)
    x, expected = torch.tensor([x], dtype=torch.float32), torch.tensor([expected]).double()
    with wb.emulate(target) as gpu:
        wide = ".to(tl.float32)" if "float8" in expression else ""
        assert_gives(expression + wide, x, expected=expected)
    assert [finding.kind for finding in gpu.findings] == ["undefined_cast"] * warns


@triton.jit
def tiny(x_ptr):
    tl.store(x_ptr, tl.exp2(tl.load(x_ptr)))
    tl.store(x_ptr + 1, tl.load(x_ptr + 1) * 2.0**-3)


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("sm_90", {}, [0, 2**-128]),
        ("sm_90", {"enable_reflect_ftz": False}, [2**-127, 2**-128]),
        ("gfx942", {"allow_flush_denorm": True}, [0, 0]),
    ],
)
def test_the_launch_options_on_subnormals(target, options, expected):
    with wb.emulate(target):
        x = torch.tensor([-127, 2**-125], device="cuda")
        tiny[(1,)](x, **options)
        assert x.tolist() == expected


@triton.jit
def store_argument(out_ptr, value: tl.bfloat16):
    tl.store(out_ptr, value)


def test_a_bf16_argument_is_cut_short():
    out = torch.zeros(1, device="cuda")
    store_argument[(1,)](out, 0.1)
    assert out.item() == 204 / 2048  # 0.1 is 204.8 of these.


@triton.jit
def extremes(x_ptr, least, most):
    x = tl.load(x_ptr + tl.program_id(0) * 128 + tl.arange(0, 128)).reshape(8, 16)
    least.atomic_min([0, 0], x)
    most.atomic_max([0, 0], x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_a_descriptors_atomic_min_and_max(dtype):
    x = (torch.randn(5, 8, 16) * 9).to("cuda", dtype)
    least, most = x[0].clone(), x[0].clone()
    extremes[(5,)](x, *(TensorDescriptor.from_tensor(each, [8, 16]) for each in (least, most)))
    assert torch.equal(least, x.amin(0))
    assert torch.equal(most, x.amax(0))
