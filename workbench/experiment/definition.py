"""The user states variants, cases and options. All are checked before anything runs."""

import itertools
import math
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch

from workbench import emulator
from workbench.arguments import as_amount, as_integer, require_bool, require_choice
from workbench.emulator.findings import checked_kinds
from workbench.emulator.options import CONFIGS
from workbench.experiment import codegen_checks
from workbench.experiment.cases import MAX_CASES, Case, describe, encode, require_keys, signature_of
from workbench.experiment.records import RESERVED
from workbench.machine import Ceilings
from workbench.observation import current_observation
from workbench.triton_support.targets import find_target

Function = Callable[..., Any]
PerCase = float | Callable[..., float | None] | None
Tolerance = float | Mapping[Any, float] | Callable[..., float | Mapping[Any, float] | None] | None
MARGIN = 0.02
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Variant:
    """One way to compute an experiment's result. What `function` returns is judged.

    prepare: turns the inputs into the function's arguments, untimed.
    expect: what the compiled code must show, as fields of `wb.inspect`'s entries, each with a
        value or a predicate: `{"load_bits": 128}`.
    unit: the arithmetic roof that applies, such as "int8".
    version: stands for the variant's code when a store is resumed.
    skip: why it does not run, or a function of the case's keys that returns a reason or None.
    waive: the kinds of the emulator's findings to leave out, for a kernel that means it.
    precision: "tf32" or a dtype: the arithmetic that it is allowed, where that is coarser than its
        output, or rounds intermediate results too.
    overwrites: the inputs that it may use up, by the reference's names for them or by position.
        True stands for all.
    """

    function: Function
    _: KW_ONLY
    prepare: Function | None = None
    expect: Mapping[str, Any] | None = None
    unit: str | None = None
    version: str | int | None = None
    skip: str | Callable[..., str | None] | None = None
    waive: str | Iterable[str] = ()
    precision: str | torch.dtype | None = None
    overwrites: bool | str | int | Iterable[str | int] = False

    def __post_init__(self) -> None:
        is_float = isinstance(self.precision, torch.dtype) and self.precision.is_floating_point
        if not (is_float or self.precision in (None, "tf32")):
            raise ValueError(
                f"precision = {self.precision!r} is no arithmetic; pass 'tf32', or a float dtype "
                "such as torch.bfloat16."
            )
        object.__setattr__(self, "waive", checked_kinds(self.waive))
        object.__setattr__(self, "overwrites", _checked_overwrites(self.overwrites))
        _require_function("function", self.function)
        if self.prepare is not None:
            _require_function("prepare", self.prepare)
        if self.expect is not None:
            codegen_checks.require_expectation(self.expect)
        if not isinstance(self.unit, str | None):
            raise TypeError(f"unit = {self.unit!r} is not a name; pass one such as 'f32'.")
        if not (isinstance(self.skip, str | None) or callable(self.skip)):
            raise TypeError(f"skip = {self.skip!r} gives no reason; pass text or a function.")


@dataclass(frozen=True)
class Definition:
    """An experiment without its cases: all that a worker needs to measure any one of them."""

    inputs: Function
    variants: dict[str, Variant]
    reference: Function | None
    check: Function | None = None
    flops: PerCase = None
    bytes: PerCase = None
    rtol: Tolerance = None
    atol: Tolerance = None
    inspect: bool | str = False
    target: str | None = None
    backward: bool | tuple[str, ...] = False
    configs: str | None = None
    waive: tuple[str, ...] = ()
    """This and `order_seed` come from an enclosing `wb.emulate`."""
    order_seed: int = 0
    keeps_cpu_inputs: bool = False
    """True if the target is inherited. CPU inputs then stay there, as they do beside a real GPU."""

    def __post_init__(self) -> None:
        _require_function("inputs", self.inputs)
        if self.reference is None and self.check is None:
            raise ValueError("Nothing is timed unchecked; pass reference= or check=.")
        for name in ("reference", "check"):
            if getattr(self, name) is not None:
                _require_function(name, getattr(self, name))
        signature = signature_of(self.check) if self.check else None
        wanted = signature.parameters.get("expected") if signature else None
        if self.reference is None and wanted and wanted.default is wanted.empty:
            raise ValueError(
                "check has a parameter named expected, for the reference's result; "
                "pass reference=, or rename the parameter."
            )
        if self.backward and self.reference is None:
            raise ValueError("backward= takes its gradients from the reference; pass reference=.")
        is_tuned = self.rtol is not None or self.atol is not None
        if self.check is not None and is_tuned and not self.backward:
            raise ValueError(
                "check= replaces the gate that rtol= and atol= tune; drop one or other."
            )
        for name, setting in self.amounts.items():
            if not callable(setting):
                checked_amount(name, setting)
        codegen_checks.require_target(self.inspect)
        if self.target is not None:
            find_target(self.target)
        if self.configs is not None:
            require_choice("configs", self.configs, CONFIGS)

    @property
    def amounts(self) -> dict[str, Tolerance]:
        return {"flops": self.flops, "bytes": self.bytes, "rtol": self.rtol, "atol": self.atol}

    def inheriting(self) -> "Definition":
        """Take what is not stated from the `wb.emulate` block that this thread is in, if any."""
        if (outer := emulator.current_options()) is None:
            return self
        return replace(
            self,
            target=self.target or outer.target.name,
            configs=self.configs or outer.configs,
            waive=outer.waive,
            order_seed=outer.seed,
            keeps_cpu_inputs=self.target is None,
        )

    @contextmanager
    def running(
        self, waive: Iterable[str] = (), *, poisoning: bool = False, alternative: int = 0
    ) -> Iterator[None]:
        """Surround a call of the user's code. Unless it is observed, findings raise or warn.

        `alternative` chooses among the configurations and the orders in which a launch can run.
        """
        waived = (*waive, *self.waive)
        options: dict[str, Any] = {"configs": self.configs or "cover", "alternative": alternative}
        if self.target is None:
            with emulator.emulating_cpu_launches(waived, poisoning=poisoning, **options):
                yield
            return
        options |= {"waive": waived, "seed": self.order_seed}
        gpu = emulator.Emulation(emulator.Options(find_target(self.target), **options))
        with gpu, emulator.emulating_cpu_launches() if self.keeps_cpu_inputs else nullcontext():
            yield
        if current_observation() is None:
            for finding in gpu.findings.warnings:
                warnings.warn(repr(finding), stacklevel=1)
            if gpu.findings.errors:
                raise emulator.EmulationError(repr(gpu.findings.errors))

    def require_fit(self, cases: Iterable[Case]) -> None:
        """Refuse functions whose parameters are not among the cases' keys."""
        skips = {f"skip of {name!r}": variant.skip for name, variant in self.variants.items()}
        for case in {frozenset(case): case for case in cases}.values():
            for name, setting in {"inputs": self.inputs, **self.amounts, **skips}.items():
                if callable(setting):
                    require_keys(name, setting, case)


@dataclass(frozen=True)
class Options:
    """These options say how each case is timed. `Experiment.run` explains them."""

    rounds: int | None = None
    budget: float = 5.0
    cache: str | None = None
    threads: int | None = None
    seed: int = 0
    ceilings: Ceilings | bool = True
    margin: float = MARGIN
    recheck: bool = True
    timed: bool = True
    busy_ceilings: dict[str, Ceilings] = field(default_factory=dict, compare=False)
    """Ceilings that were measured on a busy machine are kept here, by device, for one run."""

    def __post_init__(self) -> None:
        if self.rounds is not None:
            _require_count("rounds", self.rounds, least=1)
        as_amount("margin", self.margin)
        require_bool("recheck", self.recheck)
        _require_count("seed", self.seed, least=0)
        if self.threads is not None:
            _require_count("threads", self.threads, least=1, most=_MOST_THREADS)
        if self.budget != math.inf:
            as_amount("budget", self.budget)
        require_choice("cache", self.cache, ("warm", "cold", None))
        if not isinstance(self.ceilings, Ceilings | bool):
            raise TypeError(f"ceilings = {self.ceilings!r}; pass True, False or a wb.Ceilings.")


def checked_amount(name: str, value: object) -> Any:
    """Accept None or a number. A tolerance may also be a dict with a number for each output."""
    if isinstance(value, Mapping) and name in ("rtol", "atol"):
        return {key: as_amount(f"{name}[{key!r}]", amount) for key, amount in value.items()}
    return None if value is None else as_amount(name, value)


def checked_backward(backward: object) -> bool | tuple[str, ...]:
    if isinstance(backward, bool):
        return backward
    names = (backward,) if isinstance(backward, str) else backward
    if not (isinstance(names, list | tuple) and names and all(isinstance(x, str) for x in names)):
        raise TypeError(f"backward = {backward!r}; pass True, or names of the reference's inputs.")
    return tuple(names)


def _checked_overwrites(overwrites: object) -> bool | tuple[str | int, ...]:
    if isinstance(overwrites, bool):
        return overwrites
    is_one = isinstance(overwrites, str) or not isinstance(overwrites, Iterable)
    items: tuple[Any, ...] = (overwrites,) if is_one else tuple(overwrites)  # type: ignore[arg-type]
    if not all(isinstance(item, str | int) for item in items):
        raise TypeError(
            f"overwrites = {overwrites!r:.60}; pass True, or the names or positions of inputs."
        )
    return items


def checked_variants(variants: Mapping[str, Function | Variant]) -> dict[str, Variant]:
    if not isinstance(variants, Mapping):
        raise TypeError(f"variants = {variants!r} is not a dict; pass {{'name': function}}.")
    if not variants:
        raise ValueError("variants is empty; pass at least one, as {'name': function}.")
    for name, variant in variants.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"variants has the key {name!r}; name each variant with some text.")
        if not isinstance(variant, Variant):
            _require_function(f"variants[{name!r}]", variant)
    return {name: v if isinstance(v, Variant) else Variant(v) for name, v in variants.items()}


def checked_cases(cases: Iterable[Case]) -> dict[str, Case]:
    """Return the cases, keyed by the text that identifies each."""
    if isinstance(cases, Mapping | str) or not isinstance(cases, Iterable):
        raise TypeError(f"cases = {cases!r} is not a list of dicts; wb.grid(...) makes one.")
    if len(cases := list(itertools.islice(cases, MAX_CASES + 1))) > MAX_CASES:
        raise ValueError(f"cases holds over {MAX_CASES:,}; pass fewer.")
    by_text: dict[str, Case] = {}
    for case in cases:
        if not isinstance(case, Mapping) or not all(isinstance(key, str) for key in case):
            raise TypeError(
                f"cases holds {reprlib.repr(case)}; each case is a dict with text for keys."
            )
        if clashes := sorted(RESERVED.intersection(case)):
            raise ValueError(f"The case key {clashes[0]!r} is a column of the results; rename it.")
        if (text := encode(case)) in by_text:
            raise ValueError(f"cases holds {describe(case)} twice; drop one, or add a key to both.")
        by_text[text] = dict(case)
    if not by_text:
        raise ValueError("cases is empty; pass at least one, as in wb.grid(rows=[256]).")
    return by_text


def _require_count(argument: str, value: object, least: int, most: int = 2**32 - 1) -> None:
    if not least <= as_integer(argument, value) <= most:
        raise ValueError(f"{argument} = {value!r} is out of range; pass {least} to {most:,}.")


def _require_function(argument: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{argument} is of type {type(value).__name__}; pass a function.")
