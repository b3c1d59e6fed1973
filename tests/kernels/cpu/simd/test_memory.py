"""Loads, stores, masks and `exp` against NumPy and torch, in each instruction set of this CPU."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

from tests.mx_oracle import assert_same_bits
from tests.simd_harness import run
from workbench.kernels.cpu.simd import (
    HOST_ISAS,
    Access,
    Pointer,
    astype,
    bits_of,
    exp,
    first_lanes,
    gather,
    load,
    masked_load,
    masked_store,
    step_of,
    store,
)

each_isa = pytest.mark.parametrize("isa", HOST_ISAS, ids=lambda isa: isa.name)


def copy(task: int, scratch: Pointer, x: Pointer, out: Pointer):
    store(out, task * step_of(x), load(x, task * step_of(x)))


def through(body, x, dtype, isa):
    arrays = {"x": x, "out": torch.empty_like(x, dtype=dtype)}
    lanes = isa.vector_bits // 32
    names = {name: str(each.dtype).removeprefix("torch.") for name, each in arrays.items()}
    accesses = {name: Access(each, lanes, isa=isa) for name, each in names.items()}
    run(body, len(x) // lanes, accesses, arrays)
    return arrays["out"]


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_is_loaded_exactly(isa, dtype):
    x = torch.arange(1 << 16).to(torch.int16).view(dtype)
    assert_same_bits(through(copy, x, torch.float32, isa), x.float())


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stores_round_to_nearest_even_and_keep_every_nan(isa, dtype):
    # Low halves at and around the ties of both dtypes. 0x7FFFFFFF and 0x7F800001 are among these.
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(1 << 16)[:, None] << 16 | low).to(torch.int32).view(torch.float32).flatten()
    assert_same_bits(through(copy, x, dtype, isa), x.to(dtype))


def exponentiate(task: int, scratch: Pointer, x: Pointer, out: Pointer):
    store(out, task * step_of(x), exp(load(x, task * step_of(x)), out))


@each_isa
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 2e-14)])
def test_exp(isa, dtype, error):
    x = torch.cat([torch.tensor([0, -torch.inf, torch.nan]), -16 * torch.rand(4093)]).to(dtype)
    expected = np.exp(x.double().numpy())
    np.testing.assert_allclose(through(exponentiate, x, dtype, isa), expected, rtol=error)


def copy_some(task: int, scratch: Pointer, x: Pointer, padded: Pointer, out: Pointer, count: int):
    mask = first_lanes(x, count)
    values = masked_load(x, 0, mask, 99)
    store(padded, 0, values)
    masked_store(out, 0, values, mask)


def before_a_guard_page(dtype):
    """Memory of which one more byte cannot be touched."""
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[: mmap.PAGESIZE].view(dtype)


@each_isa
@pytest.mark.parametrize("name", ["float32", "float64", "bfloat16", "float16", "uint8"])
def test_masked_lanes_are_not_touched(isa, name):
    access = Access(name, isa.vector_bits // bits_of(name), 2, any_order=True, isa=isa)
    dtype, step = getattr(torch, name), 2 * access.lanes
    source, target, padded = (before_a_guard_page(dtype) for _ in range(3))
    source.copy_(torch.arange(len(source)) % 90 + 1)
    for count in [-(2**32) + 1, *range(step + 2), 2**32]:
        kept = min(max(count, 0), step)
        x, out = (each[-max(kept, 1) :] for each in (source, target.zero_()))
        arguments = {"x": x, "padded": padded, "out": out, "count": count}
        run(copy_some, 1, dict.fromkeys(("x", "padded", "out"), access), arguments)
        assert padded[:step].tolist() == [*x[:kept].tolist(), *[99] * (step - kept)]
        assert target.tolist() == [*[0] * (len(target) - kept), *x[:kept].tolist()]


def gather_five(task: int, scratch: Pointer, x: Pointer, out: Pointer):
    store(out, 0, gather(x, 3, 5, out))


def test_a_gather_repeats_its_last_element():
    arrays = {"x": np.arange(200, 213, dtype=np.uint8), "out": np.zeros(8, np.int32)}
    run(gather_five, 1, {"x": Access("uint8"), "out": Access("int32", 4, 2)}, arrays)
    assert arrays["out"].tolist() == [200, 203, 206, 209, 212, 212, 212, 212]


def copy_by_bytes(task: int, scratch: Pointer, x: Pointer, out: Pointer, index: int):
    narrow = astype(index, "uint8")
    store(out, narrow, load(x + index - narrow, narrow))


def test_a_narrow_index_does_not_wrap():
    x, out, access = np.arange(1024), np.zeros(1024, np.int64), Access("int64", 4, 2)
    run(copy_by_bytes, 1, {"x": access, "out": access}, {"x": x, "out": out, "index": 254})
    assert out.tolist() == [value if 254 <= value < 262 else 0 for value in x]
