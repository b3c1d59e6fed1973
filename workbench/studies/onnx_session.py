"""Run one ONNX operator on torch's tensors, with torch's number of threads."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch


def without_onnx_runtime() -> str | None:
    return None if find_spec("onnxruntime") and find_spec("onnx") else "needs the `peers` extra"


def bound_session(
    operator: str,
    x: torch.Tensor,
    out: torch.Tensor,
    weights: Mapping[str, np.ndarray],
    domain: str = "",
    **attributes: int,
) -> tuple[Any, ...]:
    """The arguments of `run_session`. `x` and `out` are contiguous, and f32."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, tensor.shape)]
        for name, tensor in (("x", x), ("y", out))
    ]
    node = helper.make_node(operator, ["x", *weights], ["y"], domain=domain)
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([node], operator, ends[0], ends[1], constants)
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, TensorProto.FLOAT, tuple(x.shape), x.data_ptr())
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, tuple(out.shape), out.data_ptr())
    return session, binding, x, out


def run_session(session: Any, binding: Any, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`x` is passed only to keep the memory that `binding` points at alive."""
    session.run_with_iobinding(binding)
    return out
