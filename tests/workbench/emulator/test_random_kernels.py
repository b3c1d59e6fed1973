"""Random small kernels against NumPy. Their programs branch and loop apart, and meet again."""

import random

import numpy as np
import pytest
import torch

from tests.tiles import jit

SIDE, PROGRAMS = 8, 7
# Each expression in Triton and in NumPy, on int32 tiles, where both are exact and wrap alike.
EXPRESSIONS = [
    ("{} + {}", "{} + {}"),
    ("{} - {} * 3", "{} - {} * 3"),
    ("{} * {}", "{} * {}"),
    ("{} ^ ({} >> 2)", "{} ^ ({} >> 2)"),
    ("{} % (({} & 15) + 1)", "np.fmod({}, ({} & 15) + 1)"),
    ("tl.maximum({}, {})", "np.maximum({}, {})"),
    ("tl.where({} > rows, {}, columns)", "np.where({} > rows, {}, columns)"),
    ("tl.trans({}) + {}", "{}.T + {}"),
    ("{} + tl.sum({}, 1)[:, None]", "{} + {}.sum(1, np.int32)[:, None]"),
    ("{} - tl.min({}, 0)[None, :]", "{} - {}.min(0)"),
    ("tl.cumsum({}, 1) + {}", "{}.cumsum(1, np.int32) + {}"),
    ("{}.to(tl.int8) + {}", "{}.astype(np.int8) + {}"),
    ("(({} & 255).to(tl.float16) * 0.75).to(tl.int32) + {}", "({} & 255) * 3 // 4 + {}"),
    (
        "{} + tl.load(x_ptr + ({} & 63), rows < pid, other=5)",
        "{} + np.where(rows < pid, x_ptr[{} & 63], 5)",
    ),
]
HEADS = [
    "if pid % {n} == 0:",
    "if (pid > {n}) & (pid < 6):",
    "for i{depth} in range(pid % {n}):",
    "for i{depth} in range({n}, pid, 2):",
]


def statements(rng, depth=1):
    """Pairs of a line in Triton and the same in NumPy."""
    indent = "    " * depth
    for _ in range(rng.randint(2, 4)):
        if depth < 3 and rng.random() < 0.4:
            head = rng.choice(HEADS).format(n=rng.randint(2, 4), depth=depth)
            for line in (head, "else:")[: 1 + head.startswith("if")]:
                yield (indent + line,) * 2
                yield from statements(rng, depth + 1)
        else:
            name, *operands = rng.choices("abc", k=3)
            yield tuple(f"{indent}{name} = {x.format(*operands)}" for x in rng.choice(EXPRESSIONS))


START = f"""
    rows, columns = arange(0, {SIDE})[:, None], arange(0, {SIDE})[None, :]
    cells = pid * {SIDE * SIDE} + rows * {SIDE} + columns
"""


@pytest.mark.parametrize("seed", range(24))
def test_a_random_kernel(gpu, seed):
    in_triton, in_numpy = map("\n".join, zip(*statements(random.Random(seed)), strict=True))
    kernel = jit(
        "@triton.jit\ndef kernel(x_ptr, out_ptr):\n    pid = tl.program_id(0)"
        f"{START.replace('arange', 'tl.arange')}"
        f"    a = tl.load(x_ptr + cells)\n    b, c = cells, a * a\n{in_triton}\n"
        "    tl.store(out_ptr + cells, a + 2 * b + 3 * c)\n"
    )
    names = {"np": np, "arange": lambda *ends: np.arange(*ends, dtype=np.int32)}
    exec(
        f"def program(x_ptr, pid):{START}    a = x_ptr[cells]\n    b, c = cells, a * a\n"
        f"{in_numpy}\n    return a + 2 * b + 3 * c",
        names,
    )
    x = np.random.default_rng(seed).integers(-1000, 1000, PROGRAMS * SIDE * SIDE, np.int32)
    out = torch.empty(PROGRAMS, SIDE, SIDE, dtype=torch.int32, device="cuda")
    kernel[(PROGRAMS,)](torch.from_numpy(x).cuda(), out)
    expected = [names["program"](x, pid) for pid in range(PROGRAMS)]
    np.testing.assert_array_equal(out.cpu().numpy(), expected, err_msg=in_triton)
