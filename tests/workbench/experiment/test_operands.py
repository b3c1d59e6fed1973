from dataclasses import dataclass

import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK
from workbench.experiment.operands import count_bytes, private_copy


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[:1].expand(5, 6), lambda x: x[:0]]
)
def test_a_tensor_is_copied_with_its_strides_and_offset(view):
    x = view(torch.randn(4, 6))
    (twin,) = private_copy((x,))
    assert (twin.stride(), twin.storage_offset()) == (x.stride(), x.storage_offset())
    assert torch.equal(twin, x)
    assert twin.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: np.broadcast_to(x[0], (5, 6))]
)
def test_an_array_is_copied_with_its_strides_and_alignment(view):
    x = view(np.arange(24.0).reshape(4, 6))
    (twin,) = private_copy(({"x": x},))[0].values()
    assert (twin.strides, twin.ctypes.data % 64) == (x.strides, x.ctypes.data % 64)
    assert np.array_equal(twin, x)
    assert not np.shares_memory(twin, x)


def test_a_tensor_in_a_graph_can_be_copied():
    (twin,) = private_copy((torch.ones(3, requires_grad=True) * 2,))
    assert twin.requires_grad
    assert twin.tolist() == [2, 2, 2]


def test_broadcast_and_repeated_operands_count_once():
    x = torch.zeros(1, 8).expand(100, 8)
    assert count_bytes((x, x, 3, "text")) == 32


@pytest.mark.parametrize(
    ("inputs", "variants"),
    [
        (lambda: (torch.randn(2, 4),), {"new": lambda x: x.softmax(-1)}),
        (lambda: (torch.randn(2, 4),), {"in place": lambda x: x.copy_(x.softmax(-1))}),
        (
            lambda: (torch.randn(2, 4), torch.empty(2, 4)),
            {"new": lambda x, _: x.softmax(-1), "out": lambda x, y: torch.softmax(x, -1, out=y)},
        ),
    ],
)
def test_a_small_softmax_moves_64_bytes(inputs, variants):
    reference = lambda x, *_: x.double().softmax(-1)  # noqa: E731
    experiment = wb.Experiment(
        "", cases=[{}], inputs=inputs, variants=variants, reference=reference
    )
    assert set(experiment.run(**QUICK).frame["bytes"]) == {64}


def test_packed_operands_count_as_they_are_stored():
    @dataclass(frozen=True)
    class Block:
        data: torch.Tensor
        scales: torch.Tensor

    def block():
        return Block(torch.ones(1, 16, dtype=torch.uint8), torch.ones(1, 1, dtype=torch.uint8))

    def gemm(a, b):
        return a.data.float() @ b.data.float().T

    experiment = wb.Experiment(
        "", cases=[{}], inputs=lambda: (block(), block()), variants={"a": gemm}, reference=gemm
    )
    assert experiment.run(**QUICK).frame["bytes"][0] == 38


def test_an_accumulator_is_both_read_and_written():
    experiment = wb.Experiment(
        "add",
        cases=[{}],
        inputs=lambda: (torch.randn(8), torch.randn(8)),
        variants={"in place": lambda x, y: x.add_(y)},
        reference=lambda x, y: x.double() + y,
    )
    assert experiment.run(**QUICK).frame[["status", "bytes"]].values.tolist() == [["ok", 96]]
