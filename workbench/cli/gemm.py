"""Run one GEMM on seeded operands, and validate the chosen path against the other.

The flags are those of TensileLite's CPU driver. A boolean stands alone or takes a value: --transA,
--validate 0.
"""

import argparse
import os
import re
import time
from dataclasses import replace
from typing import Any

import torch

from workbench.arguments import UsageError
from workbench.cli.tensilelite import TYPES, Gemm, Side, Specification
from workbench.experiment.analysis.tables import duration
from workbench.formats.blocks import checked_block
from workbench.mx.shapes import MAX_K

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "off"), False)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: object, text: str, **options: Any) -> None:
        kind: Any = {bool: _boolean, int: int, float: float}.get(type(default), str)
        if kind is _boolean:
            options |= {"metavar": "BOOL", "nargs": "?", "const": True}
        if default is not None:
            text += f" (default: {str(default).lower()})"
        names = [f"-{flag}"] * (len(flag) == 1) + [f"--{flag}"]
        parser.add_argument(*names, default=default, type=kind, help=text, **options)

    add("M", 128, "rows of D")
    add("N", 128, "columns of D")
    add("K", 128, "length of each sum")
    add("batchCount", 1, "matrices in the batch", metavar="COUNT")
    add("type", "f32", "storage type of A and B", choices=TYPES)
    for side in "AB":
        add(f"trans{side}", False, f"{side} is stored transposed")
        add(f"type{side}", None, f"storage type of {side}, in place of --type", choices=TYPES)
        add(f"computeInput{side}", None, f"round {side} to this type first", choices=TYPES)
        add(f"mxBlock{side}", 0, f"elements of {side} that share a scale; f4 only", metavar="SIZE")
    add("alpha", 1.0, "multiplies the product")
    add("beta", 0.0, "multiplies C")
    add("useScaleAB", "none", "scales for A and B", choices=("none", "Scalar", "Vector"))
    add("scaleAlphaVec", False, "multiply by a vector")
    add("bias", False, "add a vector")
    add("factorDim", 0, "those two vectors run along M (0) or N (1)", choices=(0, 1))
    add("activation", "none", "applied last", choices=("none", "relu"))
    add("tryFastPath", False, "run the SIMD kernel or BLAS in place of the plain loop")
    add("validate", True, "also run the other path, and compare")
    add("injectValidationFailure", False, "spoil one output, so that validation must fail")
    add("seed", 0, "of the operands")
    parser.add_argument("--mxBlock", nargs="?", const="", help=argparse.SUPPRESS)
    # argparse would take -1e-3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d|-inf")


def run(arguments: argparse.Namespace) -> int:
    specification = specification_of(arguments)
    print(_title(specification), flush=True)
    gemm, outputs, seconds = Gemm(specification), [], {}
    paths = [arguments.tryFastPath, not arguments.tryFastPath][: 1 + arguments.validate]
    for fast in paths:
        _compile(specification, fast)
        start = time.perf_counter()
        outputs.append(gemm.run(fast=fast))
        seconds[fast] = time.perf_counter() - start
        kernel = "plain loop" if not fast else "SIMD" if specification.is_fp4 else "BLAS"
        role = "run" if len(outputs) == 1 else "validation"
        name = f"{'fast' if fast else 'slow'} path ({kernel}):"
        print(f"{name:24}{duration(seconds[fast]):>8}  {role}", flush=True)
    if not arguments.validate:
        print("Not validated.")
        return 0

    print(f"slow / fast: {seconds[False] / seconds[True]:.3g}×, from one call of each")
    if arguments.injectValidationFailure:
        gemm.spoil(outputs[0])
        print("The first element was spoiled, as --injectValidationFailure asks.")
    mismatches, nans, largest = gemm.validate(*outputs)
    count = outputs[0].numel()
    if mismatches:
        reason = f"{nans:,} are NaN" if nans else f"the largest difference is {largest:.3g}"
        print(f"FAILED: {mismatches:,} of {count:,} elements do not agree; {reason}.")
        return 1
    how = "bit for bit" if specification.is_fp4 else f"within rounding, to {largest:.3g}"
    print(f"PASSED: all {count:,} elements agree {how}.")
    return 0


def specification_of(arguments: argparse.Namespace) -> Specification:
    if arguments.mxBlock is not None:
        raise UsageError("--mxBlock is not taken; use --mxBlockA and --mxBlockB.")
    for flag, least in (("M", 0), ("N", 0), ("K", 0), ("seed", 0), ("batchCount", 1)):
        if (value := getattr(arguments, flag)) < least:
            raise UsageError(f"--{flag} = {value} is too small; pass {least} or more.")

    if arguments.injectValidationFailure and not arguments.validate:
        raise UsageError("--injectValidationFailure has nothing to fail; turn --validate on.")
    if arguments.injectValidationFailure and not arguments.M * arguments.N:
        raise UsageError("--injectValidationFailure has no output to spoil; raise -M and -N to 1.")

    def side(name: str, rows: int, k_fastest: bool) -> Side:
        storage = getattr(arguments, f"type{name}") or arguments.type
        compute = getattr(arguments, f"computeInput{name}") or storage
        return Side(rows, k_fastest, storage, compute, getattr(arguments, f"mxBlock{name}"))

    specification = Specification(
        a=side("A", arguments.M, arguments.transA),
        b=side("B", arguments.N, not arguments.transB),
        k=arguments.K,
        batches=arguments.batchCount,
        alpha=arguments.alpha,
        beta=arguments.beta,
        bias=arguments.bias,
        relu=arguments.activation == "relu",
        scale_alpha_vec=arguments.scaleAlphaVec,
        factor_dim=arguments.factorDim,
        scale_ab=arguments.useScaleAB,
        seed=arguments.seed,
    )
    _check_types(specification.a, specification.b)
    _check_blocks(specification)
    _check_size(specification)
    return specification


def _check_types(a: Side, b: Side) -> None:
    if (a.storage == "f4") != (b.storage == "f4"):
        raise UsageError(
            f"A is {a.storage} and B is {b.storage}, but FP4 does not mix with another type; "
            "use f4 on both sides or on neither."
        )
    if (a.storage == "tf32") != (b.storage == "tf32"):
        raise UsageError(
            f"A is {a.storage} and B is {b.storage}, but tf32 is a way to multiply f32, not a "
            "type of one side; use tf32 on both sides or on neither."
        )
    if a.storage != "f4" and (a.compute == "f4") != (b.compute == "f4"):
        raise UsageError(
            f"A is computed as {a.compute} and B as {b.compute}, but FP4 does not mix with "
            "another type; set --computeInputA and --computeInputB to f4, or neither."
        )


def _check_blocks(specification: Specification) -> None:
    k, sides = specification.k, {"--mxBlockA": specification.a, "--mxBlockB": specification.b}
    for flag, side in sides.items():
        if not side.block:
            continue
        try:
            block = checked_block(side.block, flag)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if side.storage != "f4":
            raise UsageError(f"{flag} is for f4 only, not {side.storage}; add --type f4.")
        if k < block:
            raise UsageError(f"--K = {k} is below {flag} = {block}; pass {block} or more.")
        if k % block:
            raise UsageError(
                f"--K = {k} is not a multiple of {flag} = {block}; {k + -k % block} is the next."
            )
    if bool(specification.a.block) != bool(specification.b.block):
        raise UsageError("scales on one side only; set both --mxBlockA and --mxBlockB, or neither.")


def _check_size(specification: Specification) -> None:
    if specification.is_fp4 and specification.k > MAX_K:
        raise UsageError(f"--K = {specification.k} is past the limit of 2^24 for f4.")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if specification.peak_bytes > memory:
        raise UsageError(
            f"this GEMM needs about {specification.peak_bytes >> 30:,} GiB, and the machine has "
            f"{memory >> 30:,}; lower --M, --N, --K or --batchCount."
        )


def _compile(specification: Specification, fast: bool) -> None:
    """Run a small problem of the same kind, so that no time includes compiling."""
    a, b = (side._replace(rows=2) for side in (specification.a, specification.b))
    Gemm(replace(specification, a=a, b=b, k=max(32, a.block, b.block), batches=1)).run(fast=fast)


def _title(specification: Specification) -> str:
    def described(side: Side) -> str:
        compute = f" as {side.compute}" if side.compute != side.storage else ""
        return side.storage + compute + (f" in blocks of {side.block}" if side.block else "")

    batches, m, n = specification.shape
    a, b = specification.a, specification.b
    return (
        f"M={m} N={n} K={specification.k} {'NT'[a.k_fastest]}{'TN'[b.k_fastest]}, batch of "
        f"{batches}; A is {described(a)}, B is {described(b)}; {torch.get_num_threads()} threads"
    )


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is no boolean; use 1, 0, true or false")
    return _BOOLEANS[text.lower()]
