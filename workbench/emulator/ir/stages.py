"""A kernel's IR at each stage of the compiler, parsed once."""

import weakref

from workbench.emulator.ir.nodes import Location, Module
from workbench.emulator.ir.parser import parse
from workbench.triton_support.specialization import TRITON_FOLDER, Specialization, Stage

_modules: weakref.WeakKeyDictionary[Specialization, dict[Stage, Module]]
_modules = weakref.WeakKeyDictionary()


def read(kernel: Specialization, stage: Stage) -> Module:
    known = _modules.setdefault(kernel, {})
    if stage not in known:
        known[stage] = parse(kernel.ir(stage), TRITON_FOLDER, Location(*kernel.defined_at))
    return known[stage]
