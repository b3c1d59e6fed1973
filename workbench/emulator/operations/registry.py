"""The table of operations. One entry says all that the emulator knows of an operation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Role
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import separably, taint_rules
from workbench.triton_support.specialization import Specialization

Run = Callable[..., Any]
Builder = Callable[..., Run]
Flops = Callable[[Operation, Specialization], Mapping[str, int]]


class UnsupportedError(Exception):
    """Raised by a builder. Its text completes "the emulator cannot run"."""


class Body(Protocol):
    """A region of an operation, such as a reduction's combiner, ready to run."""

    @property
    def captured(self) -> list[int]:
        """The values that it takes from outside. They follow the operation's own operands."""

    @property
    def is_plain(self) -> bool:
        """True if it has no branches or effects, and so applies to arrays of any shape."""

    def __call__(
        self, batch: Batch, arguments: Sequence[Array], captured: Sequence[Array]
    ) -> list[Array]:
        """Apply it to each element of `arguments`."""


@dataclass(frozen=True)
class Definition:
    build: Builder
    """Takes an operation, its kernel and its bodies, and returns the function for its value."""
    effect: bool = False
    """Whether that function takes the running batch before its operands."""
    taint: taint_rules.Rule | None = taint_rules.elementwise
    """How tainted operands taint the result. An access has None, and checks its own operands."""
    undefined: Callable[..., tuple[Array, str]] | None = None
    """Given the operation, its kernel and its operands, it says which results are undefined."""
    undefined_kind: str = "undefined"
    """The kind of finding that using such a result makes."""
    order_matters: Callable[[Operation], bool] | None = None
    """Whether its result may depend on an order that the card is free to choose."""
    exact: Callable[..., Any] | None = None
    """If an integer operation can wrap round, this gives its result on wider integers."""
    keeps_overflow: bool = False
    """Whether a wrapped offset stays wrong through it. Other operations may mean to wrap."""
    makes_address: bool = False
    """Whether its last operand becomes part of an address."""
    separable: separably.Rule | None = None
    """How it keeps offsets and masks apart, as rows and columns."""
    takes_separable: bool = False
    """Whether its own function takes operands that are kept so."""
    flops: Flops | None = None
    """Given the operation and its kernel, it counts one program's work on each unit."""
    role: Role | None = None
    """What it does to memory."""
    ufunc: np.ufunc | None = None
    """NumPy's twin of it, if it is commutative, for a reduction that combines with it alone."""


DEFINITIONS: dict[str, Definition] = {}


def operation(*names: str, **facts: Any) -> Callable[[Builder], Builder]:
    """Define operations by their builder. `facts` are the other fields of `Definition`."""

    def register(builder: Builder) -> Builder:
        DEFINITIONS.update(dict.fromkeys(names, Definition(builder, **facts)))
        return builder

    return register


def role_of(op: Operation) -> Role:
    definition = DEFINITIONS.get(op.name)
    return (definition and definition.role) or Role()


def flops_of(op: Operation, kernel: Specialization) -> Counter[str]:
    """A masked element is computed too, so it counts."""
    definition = DEFINITIONS.get(op.name)
    return Counter(definition.flops(op, kernel) if definition and definition.flops else ())
