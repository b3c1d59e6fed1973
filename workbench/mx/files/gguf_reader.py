"""GGUF files, through the gguf library. This is the one module that imports it."""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

_SMALLEST_TENSOR_ENTRY_BYTES = 24
_FP4_TYPES = ("MXFP4", "NVFP4")

Entry = tuple[str, str, tuple[int, ...], Callable[[int | None], torch.Tensor]]


def read_tensors(path: Path) -> list[Entry]:
    """The name, type, shape and reader of each. FP4 is read as bytes, and others as numbers."""
    try:
        with np.errstate(over="raise"):
            tensors = _Reader(path).tensors
    except (ArithmeticError, LookupError, RecursionError, ValueError, struct.error) as error:
        raise ValueError(
            f"{path} is truncated or damaged: {error}. Download it again, or upgrade gguf if the "
            "file is newer."
        ) from None
    return [
        (each.name, each.tensor_type.name, tuple(each.shape.tolist()[::-1]), partial(_read, each))
        for each in tensors
    ]


def _read(tensor: gguf.ReaderTensor, index: int | None) -> torch.Tensor:
    data = tensor.data if index is None else tensor.data[index]
    copy = np.array(data, dtype=data.dtype.newbyteorder("="))
    if copy.dtype == np.uint8 and tensor.tensor_type.name not in _FP4_TYPES:
        copy = gguf.dequantize(copy, tensor.tensor_type)
    return torch.from_numpy(copy)


class _Reader(gguf.GGUFReader):
    """The library trusts every count, so a damaged one can hang it, and it takes many seconds to
    parse a vocabulary. This one checks counts and offsets, and steps over arrays."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self._require(offs + int(count) * _SMALLEST_TENSOR_ENTRY_BYTES)
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        super()._build_tensors(start_offs, fields)
        end = int(start_offs)
        for each in sorted(self.tensors, key=lambda each: (each.data_offset, each.n_bytes)):
            if each.data_offset % int(self.alignment) or each.data_offset < end:
                raise ValueError(
                    f"{each.name!r} starts at byte {each.data_offset:,}, which is off the file's "
                    f"alignment of {self.alignment} or inside another tensor"
                )
            end = each.data_offset + each.n_bytes

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        return self._end_of_array(orig_offs) - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _end_of_array(self, start: int) -> int:
        kind = gguf.GGUFValueType(self._get(start, np.uint32)[0])
        count, end = int(self._get(start + 4, np.uint64)[0]), start + 12
        if scalar := self.gguf_scalar_to_np.get(kind):
            return self._require(end + count * np.dtype(scalar).itemsize)
        self._require(end + 8 * count)
        length = struct.Struct("<Q" if self.endianess == gguf.GGUFEndian.LITTLE else ">Q")
        is_nested, content = kind == gguf.GGUFValueType.ARRAY, self.data.data
        for _ in range(count):
            end = (
                self._end_of_array(end)
                if is_nested
                else end + 8 + length.unpack_from(content, end)[0]
            )
        return self._require(end)

    def _require(self, end: int) -> int:
        if end > self.data.size:
            raise ValueError(
                f"its header claims {end:,} bytes, and the file holds {self.data.size:,}"
            )
        return end
