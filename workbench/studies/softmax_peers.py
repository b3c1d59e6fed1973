"""The softmaxes that ours is timed against. Each writes to an output allocated beforehand."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from workbench.experiment import Variant
from workbench.ops.softmax import softmax

Kernel = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]


def preallocated(kernel: Kernel, **options: Any) -> Variant:
    return Variant(kernel, prepare=lambda x, dim: (x, dim, torch.empty_like(x)), **options)


def ours(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    return softmax(x, dim, out=out)


def torch_softmax(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim, out=out)


def unfused(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    """Five kernels, which read the whole tensor five times and write it three times."""
    torch.sub(x, x.amax(dim, keepdim=True), out=out).exp_()
    return out.div_(out.sum(dim, keepdim=True))


def onnx_runtime() -> Variant:
    def skip(dtype: str) -> str | None:
        if not (find_spec("onnxruntime") and find_spec("onnx")):
            return "needs the `peers` extra"
        return None if dtype == "f32" else "compared in f32 only"

    return Variant(_run_session, prepare=_bound_session, skip=skip)


def _bound_session(x: torch.Tensor, dim: int) -> tuple[Any, ...]:
    import onnxruntime
    from onnx import TensorProto, helper

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)] for name in "xy"]
    node = helper.make_node("Softmax", ["x"], ["y"], axis=dim)
    graph = helper.make_graph([node], "softmax", ends[0], ends[1])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    out, binding = torch.empty_like(x), session.io_binding()
    binding.bind_input("x", "cpu", 0, TensorProto.FLOAT, tuple(x.shape), x.data_ptr())
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, tuple(x.shape), out.data_ptr())
    return session, binding, x, out


def _run_session(session: Any, binding: Any, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`x` is passed only to keep the memory that `binding` points at alive."""
    session.run_with_iobinding(binding)
    return out
