"""The interpreter's instructions, against Python's integers, gfloat and worked cases.

test_against_ptx.py covers those that the compiler itself emits.
"""

import math
import struct
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import pytest

from workbench.emulator.assembly import amdgcn, ptx
from workbench.emulator.assembly.machine import Machine
from workbench.emulator.assembly.program import AssemblyError, maybe_unset

NAMES = {name: name for name in "dabce"}
ONES = 2**32 - 1


def parse(text, target="gfx950"):
    is_amd = text.startswith(("v_", "s_"))
    return amdgcn.parse(text, NAMES, target) if is_amd else ptx.parse(text, NAMES)


def run(text, *operands, target="gfx950"):
    """What register d holds, given a, b, c and e."""
    program = parse(text, target)
    registers = {
        name: np.array(x, np.uint64, ndmin=1) for name, x in zip("abce", operands, strict=False)
    }
    with np.errstate(all="ignore"):
        (machine := Machine(program, registers)).run(0, len(program))
    return machine.read("d", np.uint64)


def f32(x):
    return struct.unpack("I", struct.pack("f", x))[0]


def signed(x, bits=32):
    return (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def field(x, start, length):
    return x >> start & (1 << length) - 1


def permuted(a, b, c):
    picked = [
        (field(b << 32 | a, 8 * field(c, 4 * i, 3), 8), field(c, 4 * i + 3, 1)) for i in range(4)
    ]
    return sum((255 * (x >> 7) if sign else x) << 8 * i for i, (x, sign) in enumerate(picked))


def signed_field(a, start, length):
    length = min(length, 32 - start) if start < 32 else length
    return signed(field(signed(a), start, length), length) if length else 0


INTEGERS = {
    "prmt.b32 d, a, b, c": permuted,
    "prmt.b32.f4e d, a, b, c": lambda a, b, c: (b << 32 | a) >> 8 * (c % 4),
    "lop3.b32 d, a, b, c, (0xF0 & 0xCC) | ~0xAA & 0xFF": lambda a, b, c: a & b | ~c,
    "shf.l.wrap.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 d, a, b, c": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "shl.b32 d, a, b": lambda a, b, c: a << min(b, 32),
    "shr.s32 d, a, b": lambda a, b, c: signed(a) >> min(b, 32),
    "bfe.u32 d, a, b, c": lambda a, b, c: field(a, b % 256, c % 256),
    "bfe.s32 d, a, b, c": lambda a, b, c: signed_field(a, b % 256, c % 256),
    "bfi.b32 d, a, b, c, 9": lambda a, b, c: b & ~(511 << c % 256) | a % 512 << c % 256,
    "bfind.s32 d, a": lambda a, b, c: (a ^ ONES * (a >> 31)).bit_length() - 1,
    "bmsk.clamp.b32 d, a, b": lambda a, b, c: (1 << min(b, 32)) - 1 << min(a, 32),
    "szext.wrap.s32 d, a, b": lambda a, b, c: signed_field(a, 0, b % 32),
    "mad.hi.s32 d, a, b, c": lambda a, b, c: (signed(a) * signed(b) >> 32) + c,
    "mul24.hi.s32 d, a, b": lambda a, b, c: signed(a, 24) * signed(b, 24) >> 16,
    "sub.sat.s32 d, a, b": lambda a, b, c: max(min(signed(a) - signed(b), 2**31 - 1), -(2**31)),
    "add.cc.u32 d, a, b; addc.cc.u32 d, b, c; addc.u32 d, 0, 0": lambda a, b, c: (
        (a + b >> 32) + b + c >> 32
    ),
    "sub.cc.u32 d, a, b; subc.cc.u32 d, b, c; subc.u32 d, 0, 0": lambda a, b, c: -(b - c < (a < b)),
    "max.s16x2.relu d, a, b": lambda a, b, c: sum(
        max(signed(a >> i, 16), signed(b >> i, 16), 0) << i for i in (0, 16)
    ),
    "dp4a.s32.u32 d, a, b, c": lambda a, b, c: (
        c + sum(signed(a >> i, 8) * field(b, i, 8) for i in (0, 8, 16, 24))
    ),
    "cvt.s32.s8 d, a": lambda a, b, c: signed(a, 8),
    "cvt.sat.s8.u32 d, a": lambda a, b, c: min(a, 127),
    "cvt.pack.sat.u8.s32.b32 d, a, b, c": lambda a, b, c: (
        c << 16 | max(min(signed(a), 255), 0) << 8 | max(min(signed(b), 255), 0)
    ),
    "{.reg .pred p, q; setp.lo.u32 p|q, a, b; set.lt.or.u32.s32 d, b, c, !q;}": lambda a, b, c: (
        -(signed(b) < signed(c) or a < b)
    ),
    "slct.b32.s32 d, a, b, c": lambda a, b, c: b if c >> 31 else a,
    ".reg .b32 x; mov.b32 x, 010; {.reg .b32 x; mov.b32 x, 1U;} add.s32 d, x, b": lambda a, b, c: (
        b + 8
    ),
    "v_and_or_b32 d, a, b, 0x6400": lambda a, b, c: a & b | 0x6400,
    "v_ashrrev_i32 d, a, b": lambda a, b, c: signed(b) >> a % 32,
    "v_lshl_add_u32 d, a, b, c": lambda a, b, c: (a << b % 32) + c,
    "v_alignbit_b32 d, a, b, c": lambda a, b, c: (a << 32 | b) >> c % 32,
    "v_bfe_i32 d, a, b, c": lambda a, b, c: signed_field(a, b % 32, c % 32),
    "v_bitop3_b32 d, a, b, c bitop3:0xca": lambda a, b, c: a & b | ~a & c,
    "v_bcnt_u32_b32 d, a, b": lambda a, b, c: a.bit_count() + b,
    "v_ffbl_b32 d, a": lambda a, b, c: (a & -a).bit_length() - 1,
    "v_pack_b32_f16 d, a, b op_sel:[1,0,0]": lambda a, b, c: a >> 16 | b << 16,
    "v_med3_i32 d, a, b, c": lambda a, b, c: sorted(map(signed, (a, b, c)))[1],
    "v_mad_i32_i24 d, a, b, c": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "v_pk_sub_u16 d, a, b op_sel:[1,0] op_sel_hi:[0,1]": lambda a, b, c: (
        ((a >> 16) - b) % 2**16 | a - (b >> 16) << 16
    ),
    "v_cmp_lt_u32 vcc, a, b\nv_cndmask_b32 d, a, c, vcc": lambda a, b, c: c if a < b else a,
}


@pytest.mark.parametrize("text", INTEGERS)
def test_integers(text):
    random = np.random.default_rng(0)
    pool = [
        0,
        1,
        31,
        32,
        33,
        2**31,
        2**31 - 1,
        ONES,
        *range(4, 28, 5),
        *random.integers(0, 2**32, 20),
    ]
    operands = random.choice(np.array(pool, np.int64), (3, 2000))
    expected = [INTEGERS[text](*each) % 2**32 for each in operands.T.tolist()]
    assert (run(text, *operands) % 2**32).tolist() == expected


SMALL = {
    name: getattr(gfloat.formats, f"format_info_ocp_{name}")
    for name in ("e4m3", "e5m2", "e2m1", "e2m3", "e3m2")
}
MODES = {"rn": "TiesToEven", "rz": "TowardZero", "rm": "TowardNegative", "rp": "TowardPositive"}


@pytest.mark.parametrize("name", SMALL)
def test_small_floats_both_ways(name):
    info, width = SMALL[name], 4 if name == "e2m1" else 8
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[~np.isnan(x)]
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, 2 * x)])
    rounded = gfloat.round_ndarray(info, x.astype(float), sat=True)
    codes = gfloat.encode_ndarray(info, rounded)
    packed = run(f"cvt.rn.satfinite.{name}x2.f32 d, a, b", x.view("u4"), x[::-1].view("u4"))
    np.testing.assert_array_equal(packed, codes << width | codes[::-1])
    halves = run(f"cvt.rn.f16x2.{name}x2 d, a", packed).astype("u4").view(np.float16)
    np.testing.assert_array_equal(halves.reshape(-1, 2).T, [rounded[::-1], rounded])


@pytest.mark.parametrize("mode", MODES)
def test_a_fused_multiply_add_rounds_once(mode):
    random = np.random.default_rng(0)
    x = (random.normal(size=(3, 300)) * 2.0 ** random.integers(-70, 70, (3, 300))).astype("f4")
    x[2, :50] = -x[0, :50].astype(float).clip(-1e15, 1e15) * x[1, :50].clip(-1e15, 1e15)
    found = run(f"fma.{mode}.f32 d, a, b, c", *x.view("u4")).astype("u4").view("f4")
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    for (a, b, c), result in zip(x.T.tolist(), found.tolist(), strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        if abs(exact) < 2**127:
            exponent = math.frexp(exact)[1] - (abs(exact) < 2 ** Fraction(math.frexp(exact)[1] - 1))
            step = Fraction(2) ** (max(exponent, -125) - 24)
            assert result == whole(exact / step) * step


@pytest.mark.parametrize(("kind", "width"), [("e4m3x4", 8), ("e2m1x4", 4)])
def test_stochastic_rounding_is_unbiased_in_each_element(kind, width):
    random = np.arange(2**16, dtype=np.uint64)
    random = random * 0x10001 if width == 8 else (random & 255 | random >> 8 << 16) * 0x101
    x = [1.03125, -2.25, 0.4375, 3.0]
    packed = run(f"cvt.rs.satfinite.{kind}.f32 d, {{{', '.join(map(str, x))}}}, a", random)
    codes = [packed >> width * i & (1 << width) - 1 for i in (3, 2, 1, 0)]
    assert [gfloat.decode_ndarray(SMALL[kind[:4]], each).mean() for each in codes] == x


NAN, TINY = 0x7FFFFFFF, 0x00400000
WORKED = [
    ("cvt.rn.satfinite.e2m1x2.f32 d, a, b", [f32(-math.nan), f32(-math.inf)], 0x7F),
    ("cvt.rn.satfinite.relu.e4m3x2.f16x2 d, a", [0xFE00BC00], 0x7F00),
    ("cvt.rp.satfinite.ue8m0x2.f32 d, a, b", [f32(math.inf), f32(-3)], 0xFE81),
    ("cvt.rz.ue8m0x2.f32 d, a, b", [f32(math.inf), 0x007FFFFF], 0xFF00),
    ("cvt.rp.ue8m0x2.f32 d, a, 0.0", [0x007FFFFF], 0x0100),
    ("cvt.rn.bf16x2.ue8m0x2 d, a", [0xFF00], 0x7FFF0040),
    ("cvt.rn.scaled::n2::ue8m0.bf16x2.e2m1x2 d, a, b", [0xF1, 0x807E], 0xC1403E80),
    ("cvt.rna.tf32.f32 d, a", [f32(1 + 2**-11)], f32(1 + 2**-10)),
    ("cvt.rn.tf32.f32 d, a", [f32(1 + 2**-11)], f32(1)),
    ("cvt.rs.f16x2.f32 d, a, a, b", [f32(1 + 2**-12), 0x180017FF], 0x3C013C00),
    ("cvt.rn.satfinite.f16.f32 d, a", [f32(-1e9)], 0xFBFF),
    ("cvt.rmi.s8.f32 d, a", [f32(-0.5)], 2**64 - 1),
    ("add.rm.f32 d, a, b", [f32(1), f32(-1)], f32(-0.0)),
    ("add.rz.f32 d, a, a", [f32(3e38)], 0x7F7FFFFF),
    ("add.sat.f32 d, a, 0f7FC00000", [f32(1)], 0),
    ("mul.ftz.f32 d, a, 4.0", [TINY], 0),
    ("mul.f32 d, a, 4.", [TINY], f32(2**-125)),
    ("mul.f32x2 d, a, a", [f32(2) << 32 | f32(3)], f32(4) << 32 | f32(9)),
    ("fma.rn.relu.bf16x2 d, a, a, b", [0x40004000, 0x3F80C100], 0x40A00000),
    ("min.f32 d, a, b", [0, f32(-0.0)], f32(-0.0)),
    ("max.f32 d, a, b, c", [NAN, f32(-1), f32(-2)], f32(-1)),
    ("max.NaN.xorsign.abs.f32 d, a, b", [f32(-3), f32(-2)], f32(3)),
    ("min.NaN.f32 d, a, b", [f32(-math.nan), 0], NAN),
    ("div.approx.f32 d, a, a", [f32(3e38)], 0),
    ("tanh.approx.f16x2 d, a", [0x7C003800], 0x3C003765),
    ("set.ltu.f16x2.f16x2 d, a, b", [0x7E003C00, 0], 0x3C000000),
    ("{.reg .pred p; testp.subnormal.f32 p, a; @p mov.b32 d, 1; @!p mov.b32 d, 2;}", [TINY], 1),
    ("v_rcp_f32 d, -|a|", [f32(-4)], f32(-0.25)),
    ("v_exp_f32_e32 d, a", [f32(-127)], 0),
    ("v_sin_f32 d, a", [f32(0.25)], f32(1)),
    ("v_rndne_f32 d, a", [f32(2.5)], f32(2)),
    ("v_mov_b32 d, 1.0\nv_fmac_f32 d, a, a", [f32(3)], f32(10)),
    ("v_add_f32 d, a, 0.5 clamp", [f32(3)], f32(1)),
    ("v_pk_mul_f16 d, a, 2.0 op_sel_hi:[1,0] neg_hi:[1,0]", [0x3C004000], 0xC0004400),
    ("v_perm_b32 d, a, b, 0x0d0c0904", [0x11223344, 0x80000000], 0xFF00FF44),
    ("v_cvt_i32_f32 d, a", [f32(-1e10)], 2**31),
    ("v_cvt_pkrtz_f16_f32 d, a, b", [f32(1e9), f32(1 + 2**-10 - 2**-20)], 0x3C007BFF),
    ("v_cvt_f32_fp8_sdwa d, a src0_sel:BYTE_2", [0x380000], f32(1)),
    ("v_cvt_pk_f32_bf8 d, a", [0x3CC0], f32(1) << 32 | f32(-2)),
    ("v_mov_b32 d, 5\nv_cvt_pk_fp8_f32 d, a, b op_sel:[0,0,1]", [f32(1), f32(500)], 0x7F380005),
    ("v_cvt_scalef32_pk_fp4_bf16 d, a, 2.0 op_sel:[0,0,1,1]", [0xC1004000], 0xE2000000),
    (
        "v_cvt_scalef32_pk_f32_fp4 d, a, b op_sel:[0,1,0]",
        [0x910000, f32(7)],
        f32(-2) << 32 | f32(2),
    ),
]


@pytest.mark.parametrize(("text", "operands", "expected"), WORKED, ids=[each[0] for each in WORKED])
def test_worked_cases(text, operands, expected):
    assert hex(run(text, *operands).item()) == hex(expected)


def test_gfx942_has_its_own_fp8():
    assert run("v_cvt_f32_fp8 d, a", 0x38, target="gfx942").item() == f32(0.5)


@pytest.mark.parametrize(
    ("text", "unset"),
    [
        ("@a mov.b32 d, 1; @!a mov.b32 d, 2;", ""),
        ("@a mov.b32 d, 1; not.pred a, a; @!a mov.b32 d, 2;", "d"),
        ("@a mov.b32 b, 1; @a mov.b32 c, b; mov.b32 d, c;", "c"),
        ("@a bra one; mov.b32 d, 1; bra end; one: mov.b32 d, 2; end:", ""),
        ("@a bra end; mov.b32 d, 1; end:", "d"),
    ],
)
def test_which_registers_may_be_unset(text, unset):
    assert maybe_unset(parse(text), "a", "d") == set(unset)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vote.sync.ballot.b32 d, a, -1;", "vote.sync.ballot.b32, in"),
        ("fma.rn.oob.f16 d, a, b, c;", "with the modifier .oob"),
        ("add.rn.f32.f16 d, a, b;", "with the modifier .f16"),
        ("mul.rn.e4m3x4 d, a, b;", "on this type"),
        ("atom.global.inc.u32 d, [a], 9;", "with this operation"),
        ("mov.b32 d, global_smem;", "with the operand global_smem"),
        ("bra elsewhere;", "to a label outside"),
        ("v_add_f32 d, a, b mul:2", "with the modifier mul"),
        ("v_add_u32 d, a, b clamp", "with the modifier clamp"),
        ("v_add_f32 d, a, b row_mirror", "v_add_f32 with these operands"),
        ("v_cmp_lt_f32 d, a, b", "with the operand d"),
        ("v_readlane_b32 d, a, 0", "v_readlane_b32, in"),
    ],
)
def test_what_is_lacking_is_named(text, words):
    with pytest.raises(AssemblyError, match=words):
        parse(text)
