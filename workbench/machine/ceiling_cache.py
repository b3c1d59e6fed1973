"""Measure a machine's ceilings once, and keep them on disk."""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from workbench.machine.files import write_atomically
from workbench.machine.fingerprint import Machine, this_machine
from workbench.machine.roofs import Ceilings

_EDITION = 3  # Raise this when a probe changes, so that older files are measured again.
_known: dict[Path, Ceilings] = {}


def measured_ceilings(
    device: str = "cpu", threads: int | None = None, *, refresh: bool = False
) -> Ceilings:
    """The ceilings of a device here, at torch's thread count unless one is given.

    The first call on a machine takes several seconds. `refresh` measures again. What is
    measured on a busy machine is not kept.
    """
    machine = this_machine(device, threads)
    path = _path(machine)
    if not refresh and path not in _known:
        with contextlib.suppress(OSError, ValueError, TypeError):
            _known[path] = Ceilings(**json.loads(path.read_bytes()))
    if refresh or path not in _known:
        if (ceilings := _probe(machine)).busy:
            return ceilings
        _known[path] = ceilings
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(asdict(_known[path]), indent=1).encode())
    return _known[path]


def _probe(machine: Machine) -> Ceilings:
    # Each probe needs its own compiler, and a host may have only one of them.
    if machine.device == "cpu":
        from workbench.machine.cpu_ceilings import measure_cpu_ceilings

        return measure_cpu_ceilings(machine.threads or 1)
    from workbench.machine.gpu_ceilings import measure_gpu_ceilings

    return measure_gpu_ceilings(torch.device(machine.device))


def _path(machine: Machine) -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = os.environ.get("WORKBENCH_CACHE_DIR") or Path(shared, "kernel-workbench")
    key = (machine.host, machine.model, machine.serial, machine.cores, machine.threads)
    digest = hashlib.sha256(repr((*key, machine.libraries["workbench"], _EDITION)).encode())
    return Path(folder, f"ceilings-{digest.hexdigest()[:16]}.json")
