"""Write a file so that a crash leaves either the old one or the new one."""

import os
import uuid
from pathlib import Path

LEFTOVERS = f".{'[0-9a-f]' * 32}.partial"
"""A glob for what a crash in `write_atomically` leaves behind."""


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
