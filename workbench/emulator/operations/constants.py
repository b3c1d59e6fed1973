"""Constants, from their text in the IR."""

import re

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import encode, is_float
from workbench.emulator.ir.values import DTYPES, Array, as_bits
from workbench.emulator.operations.registry import Run, operation
from workbench.triton_support.specialization import Specialization


@operation("arith.constant", "ub.poison")
def _constant(op: Operation, _kernel: Specialization) -> Run:
    (kind,) = op.result_types
    text = op.attributes["value"] if op.name == "arith.constant" else "0"
    if text.startswith("0x") and len(text) > 2 + 2 * DTYPES[kind.element].itemsize:
        values = np.frombuffer(bytes.fromhex(text[2:]), DTYPES[kind.element]).copy()
    else:
        values = np.hstack([_literal(word, kind.element) for word in re.findall(r"[-+\w.]+", text)])
    value = values.reshape(1, *(kind.shape if len(values) > 1 else [1] * len(kind.shape)))
    return lambda: value


def _literal(word: str, element: str) -> Array:
    dtype = DTYPES[element]
    if word in ("true", "false"):
        return np.array([word == "true"])
    if is_float(element) and not word.startswith("0x"):
        return encode(np.array([float(word)]), element)
    bits = np.array([int(word, 0) % 2**64], np.uint64).astype(f"u{dtype.itemsize}")
    return as_bits(bits).view(dtype)
