"""`torch.cuda.FloatTensor` and its relatives, which make GPU tensors and recognize them."""

from typing import Any

import torch

_NAMES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _TensorType(type):
    dtype: torch.dtype

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == f"torch.cuda.{cls.__name__}"

    def __call__(cls, *args: Any, device: Any = "cuda") -> torch.Tensor:
        if all(isinstance(size, int | torch.Size) for size in args):
            return torch.empty(*args or [0], dtype=cls.dtype, device=device)
        (data,) = args
        return torch.as_tensor(data, dtype=cls.dtype, device=device)


def _tensor_type(name: str) -> type:
    facts = {"dtype": getattr(torch, name).dtype, "layout": torch.strided, "is_cuda": True}
    return _TensorType(name, (), {"__module__": "torch.cuda", **facts})


ANSWERS = {f"{name}Tensor": _tensor_type(f"{name}Tensor") for name in _NAMES}
