"""The values of libdevice's functions are in test_operations.py."""

import inspect
import re

import numpy as np
from triton.language.extra import cuda, hip

from workbench.emulator.operations.libdevice import _find


def test_every_symbol_is_known_but_an_approximation_whose_bits_are_not_published():
    source = inspect.getsource(cuda.libdevice) + inspect.getsource(hip.libdevice)
    names = set(re.findall(r'"__(?:nv|ocml|ockl|triton_hip)_(\w+?)(?:_[fu]\d\d)?"', source))
    assert len(names) > 300
    assert {name for name in names if _find(name, np.dtype("f4")) is None} <= {"rcp64h"}
