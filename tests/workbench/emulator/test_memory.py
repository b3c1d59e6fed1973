"""Every way to reach memory, and that none leaves its allocation."""

import contextvars

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime._allocation import NullAllocator
from triton.tools.tensor_descriptor import TensorDescriptor

import workbench as wb
from tests.tiles import jit
from workbench.codegen import interpret_cpu_launches
from workbench.emulator import EmulationError, move_to_gpu, suspended

pytestmark = [
    pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated"),
    pytest.mark.usefixtures("cuda_by_default"),
]


@triton.jit
def copy(x_ptr, out_ptr, n, shift, MASK_STORE: tl.constexpr = True):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + index, index < n, other=7)
    tl.store(out_ptr + shift + index, x, index < n if MASK_STORE else None)


def test_a_store_past_the_end_is_reported_once_and_not_made():
    memory = bytearray(4 * 300)
    out = torch.frombuffer(memory, dtype=torch.float32, count=200)
    move_to_gpu(out)
    with wb.emulate() as gpu:
        for _ in range(2):
            copy[(4,)](torch.ones(200), out, 200, 0, False)
    assert out.eq(1).all()
    assert not any(memory[800:])
    (finding,) = gpu.findings
    assert (finding.kind, finding.severity, finding.kernel) == ("out_of_bounds", "error", "copy")
    assert (finding.file, finding.line) == (__file__, copy.starting_line_number + 4)
    assert (finding.argument, finding.count) == ("out_ptr", 2 * 56)
    assert finding.message == (
        "program (3, 0, 0) stores to out_ptr[200], but its allocation holds elements 0 to 199"
    )
    with pytest.raises(AssertionError, match=r"test_memory.py:\d+: out_of_bounds in copy"):
        gpu.assert_ok()


@pytest.mark.parametrize("shift", [-64, 2**31, -(2**40), -(2**46), 2**47, 2**60, "to the input"])
def test_no_offset_reaches_other_memory(shift):
    x, out = torch.ones(128), torch.zeros(64)
    if shift == "to the input":
        shift = (x.data_ptr() - out.data_ptr()) // 4 + 64
    x[64:] = 5
    with wb.emulate() as gpu:
        copy[(1,)](x, out, 64, shift)
    assert [finding.kind for finding in gpu.findings] == ["out_of_bounds"]
    assert x[64:].eq(5).all()
    assert not out.any()


def test_without_a_block_to_hold_it_a_finding_is_raised():
    with (
        suspended(),
        torch.device("cpu"),
        pytest.raises(EmulationError, match=r"loads x_ptr\[0\].*no elements"),
        interpret_cpu_launches(),
    ):
        copy[(1,)](torch.ones(0), torch.zeros(64), 64, 0)


def test_a_misaligned_access_is_not_made():
    x = torch.ones(260, dtype=torch.uint8)
    with wb.emulate() as gpu:
        copy[(1,)](triton.reinterpret(x[1:], tl.int32), torch.zeros(64), 64, 0)
    assert "misaligned" in gpu.findings[0].message


class Address:
    def __init__(self, address, dtype):
        self.data_ptr, self.dtype = lambda: address, dtype


def test_an_argument_with_only_an_address_and_a_dtype(gpu):
    x, out = torch.randn(100), torch.zeros(90)
    copy[(2,)](Address(x[10:].data_ptr(), x.dtype), out, 90, 0)
    assert torch.equal(out, x[10:])
    with wb.emulate() as inner:
        copy[(1,)](Address(4096, x.dtype), out, 2, 0)
    assert "address 0x1000, which is in no tensor" in inner.findings[0].message


@triton.jit
def gather_rows(table_ptr, out_ptr, addresses_ptr):
    row = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + tl.program_id(0) * 8 + tl.arange(0, 8), tl.load(row + tl.arange(0, 8)))
    tl.store(addresses_ptr + tl.program_id(0), (row + 1).to(tl.int64))


def test_pointers_from_a_table(gpu):
    rows = [torch.randn(8), torch.randn(20)[12:], torch.randn(8)]
    table, out = torch.tensor([row.data_ptr() for row in rows]), torch.zeros(3, 8)
    addresses = torch.zeros_like(table)
    gather_rows[(3,)](table, out, addresses)
    assert torch.equal(out, torch.stack(rows))
    assert torch.equal(addresses, table + 4)

    table[1], table[2] = 0, rows[2].data_ptr() + 4
    with wb.emulate() as inner:
        gather_rows[(3,)](table, out, addresses)
    assert inner.findings[0].count == 8 + 1


@triton.jit(do_not_specialize=["one"])
def choose(pair, out_ptr, one, scale, nothing, flag):
    index = tl.arange(0, 8)
    x = tl.load(tl.where(index % 2 == 0, pair[0], pair[1][0]) + index * one * pair[1][1])
    if nothing is None and flag:
        tl.store(out_ptr + index, x * scale.to(tl.float16) + pair[2])


def test_arguments_of_every_kind(gpu):
    x, y, out = torch.randn(3, 8)
    choose[(1,)]((x, (y, 1), 2**40), out, 1, 0.5, None, True)
    assert torch.equal(out, torch.where(torch.arange(8) % 2 == 0, x, y) * 0.5 + 2**40)


@triton.jit
def transpose_by_blocks(x_ptr, out_ptr, m, n):
    row = tl.program_id(0) * 16
    source = tl.make_block_ptr(x_ptr, (m, n), (n, 1), (row, 0), (16, 16), (1, 0))
    target = tl.make_block_ptr(out_ptr, (n, m), (m, 1), (0, row), (16, 16), (1, 0))
    for _ in range(0, n, 16):
        tl.store(target, tl.load(source, boundary_check=(0, 1)).T, boundary_check=(0, 1))
        source, target = tl.advance(source, (0, 16)), tl.advance(target, (16, 0))


@pytest.mark.skipif(triton.__version__.startswith("3.9"), reason="Triton has dropped them")
def test_block_pointers(gpu):
    x, out = torch.randn(37, 50), torch.zeros(50, 37)
    transpose_by_blocks[(3,)](x, out, 37, 50)
    assert torch.equal(out, x.T)


@triton.jit
def shift_by_descriptors(source, out_ptr, totals, m, n):
    target = tl.make_tensor_descriptor(out_ptr, [m, n], [n, 1], [8, 16])
    row = tl.program_id(0) * 8
    tile = source.load([row - 1, 0])
    target.store([row, 0], tile)
    totals.atomic_add([0, 0], tl.where(tile == tile, tile, 0))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx950"])
def test_tensor_descriptors_from_the_host_and_from_the_kernel(target):
    x, out, totals = torch.randint(9, (20, 12)).float(), torch.zeros(20, 12), torch.zeros(8, 16)
    source = TensorDescriptor.from_tensor(x, [8, 16], padding="nan")
    arguments = source, out, TensorDescriptor.from_tensor(totals, [8, 16]), 20, 12

    def launch():
        triton.set_allocator(NullAllocator())  # Inductor sets one, in whichever test runs it.
        if target == "sm_90":
            with pytest.raises(RuntimeError, match="set_allocator"):
                shift_by_descriptors[(3,)](*arguments)
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda"))
        shift_by_descriptors[(3,)](*arguments)

    with wb.emulate(target) as gpu:
        contextvars.copy_context().run(launch)  # The allocator is kept in the context.
    gpu.assert_ok()
    assert out[0].isnan().all()
    assert torch.equal(out[1:], x[:-1])
    assert totals.sum() == x.sum()


ATOMIC = """
@triton.jit
def update(cells_ptr, index_ptr, values_ptr, old_ptr):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    cells, values = cells_ptr + tl.load(index_ptr + lanes), tl.load(values_ptr + lanes)
    tl.store(old_ptr + lanes, tl.atomic_{}, lanes % 5 != 0)
"""


@pytest.mark.parametrize(
    ("name", "function", "dtypes"),
    [
        ("add", lambda x, y: x + y, [torch.int32, torch.int64, torch.float16, torch.bfloat16]),
        ("add", lambda x, y: x + y, [torch.float32, torch.float64]),
        ("max", max, [torch.int32, torch.uint32, torch.int64]),
        ("min", min, [torch.int32, torch.uint64]),
        ("and", lambda x, y: x & y, [torch.int32]),
        ("or", lambda x, y: x | y, [torch.int64]),
        ("xor", lambda x, y: x ^ y, [torch.int32]),
        ("xchg", lambda x, y: y, [torch.int32, torch.float32]),
    ],
)
def test_atomics_on_shared_cells_take_turns(gpu, name, function, dtypes):
    kernel = jit(ATOMIC.format(f"{name}(cells, values, lanes % 5 != 0)"))
    for dtype in dtypes:
        cells, values = (torch.randint(-999, 999, (n,)).to(dtype) for n in (5, 48))
        index, old, expected = torch.randint(5, (48,)), torch.zeros_like(values), cells.tolist()
        kernel[(3,)](cells, index, values, old)
        for lane in (lane for lane in range(48) if lane % 5):
            assert old[lane].item() == expected[index[lane]]
            result = function(expected[index[lane]], values[lane].item())
            expected[index[lane]] = torch.tensor(result, dtype=dtype).item()
        assert cells.tolist() == expected


@pytest.mark.parametrize("name", ["max", "min"])
def test_atomic_extremes_of_floats(gpu, name):
    cells, values, index = torch.randn(5), torch.randn(48), torch.randint(5, (48,))
    expected = cells.scatter_reduce(0, index, values, f"a{name}")
    jit(ATOMIC.format(f"{name}(cells, values)"))[(3,)](cells, index, values, values.clone())
    assert torch.equal(cells, expected)


def test_one_lane_wins_a_compare_and_swap(gpu):
    cells, values, old = torch.zeros(3), torch.arange(1.0, 49), torch.ones(48)
    kernel = jit(ATOMIC.format("cas(cells, values * 0, values)"))
    kernel[(3,)](cells, torch.arange(48) // 16, values, old)
    assert cells.tolist() == [1, 17, 33]
    assert old[17:20].tolist() == [17] * 3


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float16])
def test_an_atomic_past_the_end(dtype):
    cells, values = torch.zeros(15, dtype=dtype), torch.ones(16, dtype=dtype)
    with wb.emulate() as gpu:
        jit(ATOMIC.format("add(cells, values)"))[(1,)](
            cells, torch.arange(16), values, values.clone()
        )
    assert "updates cells_ptr[15]" in gpu.findings[0].message
    assert cells.eq(1).all()


@pytest.mark.parametrize(("target", "kept"), [("sm_90", 0), ("gfx942", 1)])
def test_nvidias_atomic_sum_flushes_subnormals(target, kept):
    kernel = jit("@triton.jit\ndef kernel(x, y):\n    tl.atomic_add(x, tl.load(y))\n")
    total = torch.zeros(1)
    with wb.emulate(target):
        kernel[(1,)](total, torch.full((1,), 2.0**-130))
    assert total.item() == kept * 2.0**-130
