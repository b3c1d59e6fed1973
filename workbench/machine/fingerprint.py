"""What a timing was taken on: the device, the thread count and the libraries."""

import functools
import hashlib
import json
import os
import platform
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import workbench
from workbench.machine.roofs import Ceilings

_LIBRARIES = ("torch", "triton", "numba", "llvmlite", "numpy", "onnxruntime", "torchao")


@dataclass(frozen=True)
class Machine:
    """One device of one host. Timings made elsewhere have a `model` and little else."""

    model: str
    device: str = ""
    host: str = ""
    serial: str = ""
    system: str = ""
    cores: int | None = None
    threads: int | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    ceilings: Ceilings | None = None

    @functools.cached_property
    def id(self) -> str:
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode())
        return f"{self.host or 'elsewhere'}-{digest.hexdigest()[:8]}"

    @property
    def label(self) -> str:
        if self.device != "cpu":
            return self.model
        return f"{self.model}, {self.threads} thread{'s' * (self.threads != 1)}"

    @property
    def traits(self) -> dict[str, object]:
        """What must agree for two timings to belong to one run. The host's name need not."""
        return {"model": self.model, "cores": self.cores, "threads": self.threads, **self.libraries}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Machine":
        known = known_fields(cls, stored)
        if known.get("ceilings"):
            known["ceilings"] = Ceilings(**known_fields(Ceilings, known["ceilings"]))
        return cls(**known)


def known_fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """What a later release has added to a stored dataclass is left out."""
    return {f.name: stored[f.name] for f in fields(kind) if f.name in stored}


def this_machine(device: str = "cpu", threads: int | None = None) -> Machine:
    """This host's CPU or one of its GPUs, without ceilings."""
    model, serial = _cpu_model(), ""
    if device != "cpu":
        properties = torch.cuda.get_device_properties(device)
        model, serial = properties.name, str(getattr(properties, "uuid", ""))
    return Machine(
        model=model,
        device=device,
        host=platform.node(),
        serial=serial,
        system=platform.platform(),
        cores=len(usable_cores()),
        threads=threads or torch.get_num_threads(),
        libraries=dict(_library_versions()),
    )


def local_machines(threads: int | None = None) -> list[Machine]:
    """This host's CPU, then each GPU that this process can see."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [this_machine(device, threads) for device in ("cpu", *gpus)]


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@functools.cache
def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): text.strip() for key, _, text in (line.partition(":") for line in lines)}
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts and not any(map(str.isdigit, name)):
        # Hypervisors give several generations one name.
        return f"{name} (family {facts['cpu family']}, model {facts.get('model')})"
    return name


@functools.cache
def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "workbench": workbench.__version__}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
