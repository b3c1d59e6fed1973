"""Hold the emulator's operations to the PTX that the compiler makes of them.

The PTX runs on the interpreter for inline assembly, which shares no arithmetic with them. Its
approximate instructions are exact there, so a bound allows for the compiler's polynomials alone.
"""

import inspect
import re
from functools import partial

import numpy as np
import pytest
from triton.language.extra import cuda

from tests import operation_table as table
from tests.arithmetic_oracle import BF16, E4M3, E5M2, F16, F32, F64, last_place
from tests.operation_table import Row
from tests.table_runs import differences, emulated_and_compiled
from workbench.triton_support.targets import TARGETS


def every_code(source, target):
    x = np.arange(2**16).astype(f"u{source.itemsize}").view(source)
    results = [*table.FLOATS, *table.fp8_types(target) * (source.kind not in "iu")]
    if source in (E4M3, E5M2):
        results = [F16, BF16, F32]
    elif source.kind not in "iu":
        results += table.INTEGERS
    return [Row("x", (x,), None, dtype) for dtype in results]


def small_types(target):
    for source in (F16, BF16, *table.fp8_types(target), *table.INTEGERS[:4]):
        yield from every_code(source, target)


TYPES = {"fp32": F32, "fp64": F64, "int1": np.dtype("i1")}
SIGNATURE = re.compile(r'\(((?:\s*core\.dtype\("\w+"\),?)+)\s*\):\s*\("\w+", core\.dtype\("(\w+)"')


def operands_of(dtypes):
    """Special values, moderate ones, and then any bits at all."""
    for position, dtype in enumerate(dtypes):
        random = np.random.default_rng(position)
        x = (table.floats if dtype.kind == "f" else table.integers)(dtype)[position % 3].copy()
        if dtype.kind == "f":
            x[-256:] = np.frombuffer(random.bytes(256 * dtype.itemsize), dtype)
        elif F32 in dtypes or F64 in dtypes:  # An exponent or an order.
            x = random.integers(-40, 40, len(x)).astype(dtype)
        yield x


BOUNDS = {  # In units of the last place, where the usual 4 do not do. SciPy's f64 adds to some.
    **dict.fromkeys(("erfcinv", "erfinv", "normcdfinv", "cyl_bessel_i1"), 8),
    **dict.fromkeys(("erfc", "erfcx", "normcdf", "pow", "fast_expf", "fast_exp10f"), 128),
    "fast_powf": 256,
}
ABSOLUTE = ("j0", "j1", "jn", "y0", "y1", "yn", "lgamma")  # As in CUDA's manual.
NO_SUBNORMALS = "cbrt rcbrt ilogb logb ldexp scalbn pow fast_powf rhypot normcdfinv tgamma lgamma"
EXACT = re.compile(
    r".*_r[nzud]|abs|ceil|floor|trunc|round|rint|nearbyint|fm[ao]d?|copysign|remainder|nextafter|ldexp|scalbn|logb|fdim|saturatef|.*_as_.*"
)


def limits_of(name, dtypes):
    """The sizes of operands beyond which the emulator does not follow the compiled code."""
    if name == "pow" and dtypes[1].kind == "i":  # It multiplies, and may overflow midway.
        return 0.25, 8
    if re.fullmatch("[jy][01n]", name):  # libdevice or SciPy loses every digit.
        return 2.0**-8, 1e6
    # Compiled to flush, these give neither a subnormal's result nor zero's.
    return (2.0**-126, np.inf) if name in NO_SUBNORMALS.split() else None


def libdevice(is_wide, _target):
    for name, function in inspect.getmembers(cuda.libdevice, inspect.isfunction):
        for given, result in SIGNATURE.findall(inspect.getsource(function)):
            names = [*re.findall(r'"(\w+)"', given), result]
            *dtypes, dtype = (np.dtype(TYPES.get(x, x)) for x in names)
            if (F64 in (*dtypes, dtype)) != is_wide or name == "rcp64h":
                continue
            operands = list(operands_of(dtypes))
            if (limits := limits_of(name, dtypes)) is not None:
                for x in (x for x in operands if x.dtype.kind == "f"):
                    is_outside = (np.abs(x) < limits[0]) | (np.abs(x) > limits[1])
                    x[is_outside & np.isfinite(x) & ((x != 0) | (name in ("jn", "yn")))] = 1
            call = f"libdevice.{name}({', '.join('xyzu'[: len(dtypes)])})"
            ulps = 0 if EXACT.fullmatch(name) else BOUNDS.get(name, 4)
            yield Row(call, tuple(operands), None, dtype, ulps)


GROUPS = table.GROUPS | {
    "every code of the small types": small_types,
    "libdevice": partial(libdevice, False),
    "libdevice in f64": partial(libdevice, True),
}
TARGETS_BY_GROUP = {
    "fp8|every code": "sm_80 sm_89 sm_90 sm_100",
    "casts from|arithmetic on (b?float16|float32)": "sm_80 sm_90 sm_100",
    "": "sm_90",
}
MARKS = {
    "libdevice": pytest.mark.slow,
    "libdevice in f64": pytest.mark.slowest,
}
CASES = [
    pytest.param(group, target, marks=MARKS.get(group, ()))
    for group in GROUPS
    for target in next(v for k, v in TARGETS_BY_GROUP.items() if re.match(k, group)).split()
]


def faults(row, ours, compiled):
    ulps = row.ulps + row.card_ulps
    if row.expression.startswith(tuple(f"libdevice.{name}(" for name in ABSOLUTE)):
        bound = 2.0**-18 if row.dtype == F32 else 2.0**-37
        ulps = bound * np.fmax(np.abs(compiled), 1) / last_place(compiled.astype(F64), row.dtype)
    if (row.expression, row.dtype) == ("x", np.uint8):  # It warns that these spoil the next one.
        spills = ~(row.operands[0].astype(F64) < 256) & (row.operands[0].dtype.kind not in "iu")
        compiled = np.ma.array(compiled, mask=np.roll(spills, 1))
    return differences(row, ours, compiled, ulps)


@pytest.mark.parametrize(("group", "target"), CASES)
def test_the_emulator_gives_what_the_compiled_code_does(group, target):
    with np.errstate(all="ignore"):
        rows = list(GROUPS[group](TARGETS[target]))
        results = zip(rows, *emulated_and_compiled(rows, target), strict=True)
        found = [fault for each in results for fault in faults(*each)]
    assert rows
    assert not found, "\n".join(["The emulator's value comes first.", *found])
