"""Arithmetic in a tile's dtype. A bf16 is held as the float32 that equals it."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_DTYPE = re.compile(r"(bf|f|i|u)(?:loat|p|nt|int)?(8|16|32|64)(?:_?e\dm\d\w*)?")


def parse_dtype(dtype: object) -> tuple[str, int]:
    """The kind (f, bf, i or u) and bits of a torch or NumPy dtype, or of a name such as `f32`."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    parts = _DTYPE.fullmatch(name)
    if not parts or (parts[1] == "bf" and parts[2] != "16"):
        raise TypeError(
            f"dtype = {name!r} is not a float or integer of 8 to 64 bits; "
            "pass one such as 'f32', 'bf16' or torch.float16."
        )
    return parts[1], int(parts[2])


def is_tensor(values: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def as_array(name: str, values: Any) -> Array:
    if is_tensor(values):
        if values.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values; pass real ones.")
        values = values.detach().cpu()
        values = values.float() if values.dtype == sys.modules["torch"].bfloat16 else values
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} = {values!r:.40} has dtype {array.dtype}; pass real numbers.")
    return array


def broadcast(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    array = as_array(name, values)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {array.shape}; pass one that broadcasts to {shape}."
        ) from None


@dataclass(frozen=True)
class Precision:
    """A dtype to compute in, and whether results go back to the user as torch tensors."""

    name: str
    storage: np.dtype[Any]
    as_tensor: bool

    @classmethod
    def of(cls, values: Any, dtype: object = None) -> "Precision":
        if dtype is None:
            dtype = values.dtype if is_tensor(values) else np.asarray(values).dtype
        kind, bits = parse_dtype(dtype)
        if (kind, bits) == ("f", 8):
            raise TypeError(f"dtype = {dtype} has no arithmetic; pass dtype='f16' or wider.")
        storage = np.dtype(np.float32 if kind == "bf" else f"{kind}{bits // 8}")
        return cls(f"{kind}{bits}", storage, is_tensor(values))

    @property
    def is_float(self) -> bool:
        return self.storage.kind == "f"

    @property
    def lowest(self) -> float:
        """The most negative finite value."""
        if self.name == "bf16":
            return float(ml_dtypes.finfo(ml_dtypes.bfloat16).min)
        return float(np.finfo(self.storage).min) if self.is_float else np.iinfo(self.storage).min

    def take(self, name: str, values: Any) -> Array:
        """A user's values, rounded. An integer dtype takes only those that it holds."""
        array = as_array(name, values)
        with np.errstate(invalid="ignore"):
            stored = self.round(array)
        if not self.is_float and (lost := array[stored != array]).size:
            raise ValueError(
                f"{name} holds {lost[0]}, which {self.name} cannot; make the tile with dtype='f32'."
            )
        return stored

    def round(self, values: Any) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.asarray(values, dtype=self.storage)
            if self.name == "bf16":
                return stored.astype(ml_dtypes.bfloat16).astype(np.float32)
        return stored

    def apply(self, operation: np.ufunc, *operands: Any) -> Array:
        """One instruction: its result is rounded, and overflow or NaN raises no warning."""
        with np.errstate(all="ignore"):
            return self.round(operation(*operands))

    def export(self, values: Array) -> Any:
        if not self.as_tensor:
            return values[()]
        tensor = sys.modules["torch"].from_numpy(np.array(values))
        return tensor.bfloat16() if self.name == "bf16" else tensor
