"""How long the first softmax of a process takes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import workbench

_PROGRAM = """
import time, torch
x = torch.randn(256, 1024)
start = time.perf_counter()
import workbench
workbench.softmax(x)
print(time.perf_counter() - start)
"""


def first_softmax_seconds(repeats: int) -> tuple[float, float]:
    """Medians, beyond importing torch: with an empty disk cache, and with a filled one."""
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((_seconds(cache), _seconds(cache)))
    cold, warm = zip(*pairs, strict=True)
    return median(cold), median(warm)


def _seconds(cache: str) -> float:
    printed = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM],
        cwd=Path(workbench.__file__).parent.parent,
        env={**os.environ, "NUMBA_CACHE_DIR": cache},
    )
    return float(printed)
