"""This process's peak resident memory, on Linux."""

import re
from pathlib import Path


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def restart_peak() -> int:
    """The peak starts again from the present size, which is returned."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()
