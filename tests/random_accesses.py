"""Random kernels that load, store and update tiles, and random launches of them.

Most launches are wrong somewhere: they race, overrun, leave a view, wrap an offset, or use what is
masked or unwritten. `outcome` is all that the emulator says of one.
"""

import random
from functools import cache

import torch

import workbench as wb
from tests.tiles import jit

SIZE = 1 << 14
_DTYPES = (torch.float32, torch.bfloat16, torch.int8, torch.int64)
_OFFSETS = (
    "{p} + (rows * {s} + columns * {t} + {o})",
    "{p} + rows * {s} + columns + {o}",
    "{p} + {o} + rows.to(tl.int64) * {s} + columns * {t}",
    "{p} + ((rows * COLUMNS + columns) * {t} + {o}).to(tl.int64)",
    "{p} + (columns * {s} + {o}) + rows",
    "{p} + (rows * {s} - columns + {o})",
    "{p} + (rows * {s} + columns // 4 + {o})",
    "{p} + (rows * {s} + columns + {o}) % 1000",
)
_MASKS = (
    "None",
    "(rows < {m}) & (columns < {n})",
    "columns < {n}",
    "rows < {m}",
    "rows * COLUMNS + columns < {m} * {n}",
    "(rows * COLUMNS + columns >= {n}) & (columns % 3 != 0)",
)
_STATEMENTS = (
    *["value += tl.load({at}, {mask}{other})"] * 3,
    "value = tl.load({at}, {mask}{other})",
    *["tl.store({at}, value, {mask})"] * 3,
    "tl.store({at}, 1, {mask})",
    "tl.debug_barrier()",
    "tl.debug_barrier()",
    "tl.atomic_add(count_ptr + columns + rows * 0, 1, {mask})",
    "value += (tl.atomic_add(count_ptr + 200, 1) < 0).to(value.dtype)",
)
_HEADS = ("", "", "", "for step in range(pid % 3):", "if pid % 2 == 0:")
_PLACES = 3  # The sets of strides, offsets and bounds that a launch has.


@cache
def kernel(seed):
    rng, lines = random.Random(seed), []
    forms = [(rng.choice(_OFFSETS), rng.choice(_MASKS)) for _ in range(_PLACES)]
    for _ in range(6):
        place, head = rng.randrange(_PLACES), rng.choice(_HEADS)
        names = {x: f"{x}{place}" for x in "stomn"} | {"p": rng.choice(["x_ptr", "y_ptr"])}
        at, mask = (form.format(**names) for form in forms[place])
        other = "" if mask == "None" else rng.choice(["", ", 2", ", 2"])
        statement = rng.choice(_STATEMENTS).format(at=at, mask=mask, other=other)
        lines += [head, f"    {statement}"] if head else [statement]
    numbers = [f"{x}{place}" for place in range(_PLACES) for x in "stomn"]
    lines = [
        *(f"{name} = tl.load(numbers_ptr + {i})" for i, name in enumerate(numbers)),
        "pid = tl.program_id(0)",
        "rows = pid * ROWS + tl.arange(0, ROWS)[:, None]",
        "columns = tl.arange(0, COLUMNS)[None, :]",
        "value = (rows + columns).to(x_ptr.dtype.element_ty)",
        *lines,
        "tl.store(out_ptr + rows * COLUMNS + columns, value)",
    ]
    return jit(
        "@triton.jit\ndef kernel(x_ptr, y_ptr, out_ptr, count_ptr, numbers_ptr, "
        "ROWS: tl.constexpr, COLUMNS: tl.constexpr):\n" + "".join(f"    {x}\n" for x in lines)
    )


def _tensor(rng, dtype):
    kind = rng.choice(["random"] * 4 + ["ones", "empty", "half empty", "view"])
    x = torch.empty(SIZE, dtype=dtype, device="cuda")
    if kind != "empty":
        part = x[: SIZE // 16] if kind == "half empty" else x
        part.copy_(torch.ones(len(part)) if kind == "ones" else torch.randint(-9, 9, part.shape))
    return x.view(-1, 128)[:, : rng.choice([64, 100])] if kind == "view" else x


def outcome(kernel_seed, seed):
    """The findings, the memory and the counts."""
    rng, dtype = random.Random(f"{kernel_seed} {seed}"), _DTYPES[kernel_seed % len(_DTYPES)]
    rows, columns = ((4, 64), (16, 16), (2, 128))[kernel_seed % 3]
    programs, numbers = rng.randint(1, 7), []
    is_wild = rng.random() < 0.5
    for _ in range(_PLACES):
        strides = [columns, 128, 128] + [0, 1, 17, 100, 5000, 2**30] * is_wild
        steps, starts = [1, 1, 1] + [0, 2, -1, 128] * is_wild, [0, 0, 128] + [-3, 5, 16] * is_wild
        last = [SIZE - 300, 2**31 - 40] * is_wild
        bounds = (rng.choice([n, n, rng.randint(0, n)]) for n in (rows * programs, columns))
        numbers += [rng.choice(strides), rng.choice(steps), rng.choice(starts + last), *bounds]
    torch.manual_seed(seed)
    with wb.emulate("sm_90") as gpu:
        x = _tensor(rng, dtype)
        y = x if rng.random() < 0.2 else _tensor(rng, dtype)
        out = torch.empty(programs, rows, columns, dtype=dtype, device="cuda")
        count = torch.zeros(256, dtype=torch.int32, device="cuda")
        given = torch.tensor(numbers, dtype=torch.int32, device="cuda")
        kernel(kernel_seed)[(programs,)](x, y, out, count, given, rows, columns)
    storages = (torch.empty(0, dtype=torch.uint8).set_(z.untyped_storage()) for z in (x, y, out))
    counts = gpu.launches.loc[0, ["bytes_read", "bytes_written", "unique_bytes", "sectors"]]
    return list(gpu.findings), [z.numpy().tobytes() for z in storages], counts.tolist()
