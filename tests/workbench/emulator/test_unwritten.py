"""Memory that nothing has written."""

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import assert_finds, found, zeros
from workbench import poison


@triton.jit
def copy_rows(x_ptr, out_ptr, stride, width):
    columns = tl.arange(0, 16)
    x = tl.load(x_ptr + tl.program_id(0) * stride + columns, columns < width, other=0)
    tl.store(out_ptr + tl.program_id(0) * 16 + columns, x)


@triton.jit
def accumulate(out_ptr):
    tl.atomic_add(out_ptr + tl.arange(0, 16), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_a_sum_into_new_memory(dtype):
    def launch(cleared):
        out = torch.empty(16, dtype=dtype, device="cuda")
        out[:cleared] = 0
        accumulate[(3,)](out)

    for _ in range(3):  # The allocator hands back memory that holds the last run's sums.
        finding = assert_finds(found(launch, 12), "uninitialized", accumulate, "atomic", "out_ptr")
        assert "first at [12]" in finding.message
        assert not found(launch, 16)


@triton.jit
def fill(out_ptr, n):
    tl.store(out_ptr + tl.arange(0, 16), 1, tl.arange(0, 16) < n)


@triton.jit
def add_up(x_ptr, out_ptr, n):
    x = tl.load(x_ptr + tl.arange(0, 16))
    tl.store(out_ptr, tl.sum(tl.where(tl.arange(0, 16) < n, x, 0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_an_output_partly_unwritten_and_then_read(dtype):
    def launch(written, used):
        scratch = torch.empty(16, dtype=dtype, device="cuda")
        fill[(1,)](scratch, written)
        add_up[(1,)](scratch.clone(), zeros(1), used)

    assert_finds(found(launch, 8, 16), "uninitialized", add_up, "x = ", "x_ptr")
    assert not found(launch, 8, 8)  # What is read and thrown away does no harm.
    assert not found(launch, 16, 16)


def test_torch_reads_what_a_kernel_has_left_unwritten():
    def launch(used):
        out = torch.empty(16, device="cuda")
        fill[(1,)](out, 8)
        return out[:used].sum()

    (finding,) = found(launch, 16)
    assert (finding.kind, finding.file, finding.line) == (
        "uninitialized",
        __file__,
        launch.__code__.co_firstlineno + 3,
    )
    assert finding.message == "sum reads out_ptr[8], which the kernel has left unwritten"
    assert not found(launch, 8)


def test_what_a_sample_has_left_unwritten_is_not_held_against_the_next_kernel():
    def launch():
        out = torch.empty(8, 16, device="cuda")
        copy_rows[(8,)](zeros(8, 16), out, 16, 16)
        add_up[(1,)](out[3], zeros(1), 16)

    assert not found(launch, programs=2)


@triton.jit
def add_one(x_ptr, out_ptr, start):
    index = tl.arange(0, 16)
    tl.store(out_ptr + index, tl.load(x_ptr + start + index) + 1)


def kinds(launch, *args):
    return [finding.kind for finding in found(launch, *args)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.new(16),
        lambda x: x.new(torch.Size([4, 4])),
        lambda x: x[:15].clone().resize_(16),
        lambda x: torch.empty(0, device="cuda").resize_as_(x),
        lambda x: torch.empty_permuted((4, 4), (1, 0), device="cuda"),
        lambda x: torch.ops.aten.empty([16], device="cuda"),
        lambda x: torch.ops.aten.empty_like.default(x),
        lambda x: x.new_empty(2**28 + 16)[-16:],  # Past 1 GiB.
    ],
)
def test_every_way_to_allocate(make):
    def launch(written):
        x = make(zeros(16))
        add_one[(1,)](x.fill_(1) if written else x, zeros(16), 0)

    assert (kinds(launch, False), kinds(launch, True)) == (["uninitialized"], [])


def test_new_with_values_and_resizing_keep_them():
    with wb.emulate():
        assert zeros(1).new([3, 4]).resize_(9)[:2].tolist() == [3, 4]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16])
@pytest.mark.parametrize("use", [lambda x: add_up[(1,)](x, zeros(1), 16), lambda x: x.cpu().sum()])
def test_one_narrow_element_is_left_unwritten(dtype, use):
    def launch(written):
        fill[(1,)](out := torch.empty(16, dtype=dtype, device="cuda"), written)
        use(out)

    assert (kinds(launch, 15), kinds(launch, 16)) == (["uninitialized"], [])


@triton.jit
def copy(x_ptr, out_ptr):
    index = tl.arange(0, 16)
    tl.store(out_ptr + index, tl.load(x_ptr + 15 - index))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, values: x.fill_(int(values[0])),
        lambda x, values: x.copy_(values),
        lambda x, values: x.__setitem__(slice(None), values),
        lambda x, values: x.index_copy_(0, torch.arange(16, device="cuda"), values),
        lambda x, values: torch.add(values, 0, out=x),
        lambda x, values: copy[(1,)](values.flip(0), x),
    ],
)
def test_a_written_integer_that_equals_the_poison(dtype, write):
    def launch():
        x = torch.empty(16, dtype=dtype, device="cuda")
        write(x, torch.from_numpy(poison.word(8).repeat(16)).view(dtype)[:16].cuda())
        add_one[(1,)](x, zeros(16), 0)
        add_one[(1,)](x.clone(), zeros(16), 0)
        x.sum()

    assert not found(launch)


def test_bytes_that_numpy_has_written_unseen():
    with wb.emulate() as gpu:
        x = torch.empty(256, dtype=torch.uint8)
        x.numpy()[:] = range(255, -1, -1)
        x.numpy()[1::2] = 0x7F
        for start in range(0, 256, 16):
            add_one[(1,)](x.cuda(), zeros(16), start)
    assert not gpu.findings


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.uint8])
def test_a_plain_copy_carries_the_mark(dtype):
    def launch(written, used):
        fill[(1,)](x := torch.empty(16, dtype=dtype, device="cuda"), written)
        copy[(1,)](x, out := zeros(16, dtype=dtype))
        add_up[(1,)](out, zeros(1), used)

    assert not found(launch, 15, 0)
    assert_finds(found(launch, 15, 1), "uninitialized", add_up, "x = ", "x_ptr")
    assert not found(launch, 16, 16)


@triton.jit
def raise_some(x_ptr, n, LOADS_TWICE: tl.constexpr):
    """Inductor writes `x[:n] += 1` like this."""
    index = tl.arange(0, 16)
    old = tl.load(x_ptr + index).to(tl.float32)
    part = old
    if LOADS_TWICE:
        part = tl.load(x_ptr + index, index < n, other=0).to(tl.float32)
    tl.store(x_ptr + index, tl.where(index < n, part + 1, old))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_copy_through_where_carries_the_mark(dtype):
    def launch(raised, used, loads_twice=True):
        fill[(1,)](x := torch.empty(16, dtype=dtype, device="cuda"), 8)
        raise_some[(1,)](x, raised, loads_twice)
        add_up[(1,)](x, zeros(1), used)

    assert not found(launch, 5, 8)
    assert_finds(found(launch, 5, 9), "uninitialized", add_up, "x = ", "x_ptr")
    assert_finds(found(launch, 9, 0), "uninitialized", raise_some, "other=0", "x_ptr")
    assert_finds(found(launch, 9, 0, False), "uninitialized", raise_some, "old = ", "x_ptr")


def test_a_librarys_operator_gets_unwritten_memory():
    @torch.library.custom_op("emulated::partly_filled", mutates_args=())
    def operator(x: torch.Tensor, written: int) -> torch.Tensor:
        fill[(1,)](out := torch.empty_like(x), written)
        return out

    def launch(written):
        operator(zeros(16), written).sum()

    assert [finding.kind for finding in found(launch, 15)] == ["uninitialized"]
    assert not found(launch, 16)


def assigned(x):
    copy = zeros(16, dtype=x.dtype)
    copy[:] = x
    return copy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.int8])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.cpu().sum(),
        lambda x: x.double().argmax(),
        lambda x: torch.amax(input=x[4:], dim=0),
        lambda x: add_up[(1,)](x.float(), zeros(1), 16),
        lambda x: add_up[(1,)](assigned(x), zeros(1), 16),
    ],
)
def test_what_is_unwritten_stays_so_in_copies_and_casts(use, dtype):
    def launch(written):
        fill[(1,)](out := torch.empty(16, dtype=dtype, device="cuda"), written)
        use(out)

    assert [finding.kind for finding in found(launch, 8)] == ["uninitialized"]
    assert not found(launch, 16)


def experiment(variants, **options):
    return wb.Experiment(
        "checked", cases=[{}], inputs=lambda: torch.randn(32, 64), variants=variants, **options
    ).run(ceilings=False, rounds=3)


def test_an_error_makes_a_row_wrong_without_a_target_unless_it_is_waived():
    def summed(x):
        accumulate[(1,)](torch.empty(16))
        return x.clone()

    variants = {"plain": summed, "waived": wb.Variant(summed, waive="uninitialized")}
    frame = experiment(variants, reference=torch.clone).frame
    assert frame.status.tolist() == ["wrong", "untimed"]
    assert "uninitialized in accumulate" in frame.message[0]


def test_a_partial_write_of_bytes_leaves_the_rest_unwritten():
    def launch():
        x = torch.empty(16, dtype=torch.int8, device="cuda")
        x[torch.arange(8, device="cuda")] = 1
        add_one[(1,)](x, zeros(16), 0)

    assert kinds(launch) == ["uninitialized"]


def test_an_elementwise_maximum_uses_nothing():
    def launch():
        fill[(1,)](x := torch.empty(16, device="cuda"), 8)
        torch.max(x, zeros(16))[:8].sum()

    assert not found(launch)
