"""This process's peak resident memory, on Linux."""

import ctypes
import re
from pathlib import Path

_M_MMAP_THRESHOLD = -3


def unmap_when_freed() -> None:
    """From now on malloc keeps no large piece, in any thread. That slows the process for good."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 << 10)


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def restart_peak() -> int:
    """The peak starts again from the present size, which is returned."""
    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages are used again, and hide the rise.
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()
