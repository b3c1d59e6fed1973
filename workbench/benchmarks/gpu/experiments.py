"""The experiments of `workbench bench gpu`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from workbench import mx
from workbench.codegen.inspection import device_target
from workbench.experiment import Experiment, Results, Variant, grid
from workbench.machine import Ceilings
from workbench.ops.softmax import softmax
from workbench.ops.softmax_gradient import softmax_gradient
from workbench.reference.softmax import softmax as exact_softmax
from workbench.studies.gpu_results import PARTS
from workbench.studies.softmax_shapes import DTYPES, FLYDSL_CASES, FLYDSL_TIMED, VOCABULARIES, Shape
from workbench.triton_support.targets import FP4_TARGETS

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    normal_shapes: tuple[Shape, ...] = (
        *FLYDSL_CASES,
        (70, 33, "f64"),  # several rows a program
        (64, 32768, "bf16"),  # the widest row in registers
        (64, 50257, "f16"),  # split, with edges
        (512, 50257, "bf16"),  # more programs than run at once
        (4, 1048577, "f32"),
    )
    special_widths: tuple[int, ...] = (1000, 70001)
    vector_shapes: tuple[Shape, ...] = FLYDSL_TIMED
    widths: tuple[int, ...] = tuple(sorted([*(2**power for power in range(8, 19)), *VOCABULARIES]))
    elements: int = 2**26
    """In each case of the sweep over widths: even at the widest, a row for every multiprocessor."""
    few_rows: tuple[Shape, ...] = ((1, 151936, "f32"), (8, 128256, "f32"), (32, 50257, "bf16"))
    backward_widths: tuple[int, ...] = (1024, 16384, 50257, 128256)
    gemm_shapes: tuple[tuple[int, int, int], ...] = (
        (1000, 1500, 512),
        (16, 4096, 4096),
        (4096, 4096, 4096),
    )
    compiler: str = "inductor"
    rounds: int = 30
    ceilings: Ceilings | bool = True


def run(
    plan: Plan,
    device: str,
    folder: Path,
    parts: Collection[str] = PARTS,
    *,
    overwrite: bool = False,
    after_each_case: Callable[[], None] | None = None,
) -> Iterator[Results]:
    """Run each part into its own subfolder, or finish what an earlier run left there.

    Cases run in a worker process, since one illegal access spoils a process's GPU for good.
    """
    with _matmul_adding_in_f32():
        for make in (_correctness, _vectors, _copy, _widths, _few_rows, _backward, _gemm):
            if (experiment := make(plan, device)).name in parts:
                experiment._after_each_case = after_each_case
                yield experiment.run(
                    store=folder / experiment.name,
                    overwrite=overwrite,
                    rounds=3 if make is _correctness else plan.rounds,
                    budget=2.0,
                    ceilings=plan.ceilings,
                    timeout=_TIMEOUT_SECONDS,
                )


def _correctness(plan: Plan, device: str) -> Experiment:
    """Held to the documented accuracy, which is far tighter than the default gate."""

    def inputs(rows: int, cols: int, dtype: str, values: str) -> tuple[torch.Tensor, str]:
        x = _normal(rows, cols, dtype, device)
        if values == "all 5":
            x.fill_(5)
        elif values != "normal":
            x[0, :-2] = x[1] = x[2] = -torch.inf
            x[2, 0], x[3, 0] = torch.nan, torch.inf
        return x, "zero" if values == "masked" else "nan"

    def ours(x: torch.Tensor, masked_rows: Any, scalar: bool = False) -> torch.Tensor:
        bits = 8 * x.itemsize if scalar else None
        return softmax(x, backend="triton", vector_bits=bits, masked_rows=masked_rows)

    def rtol(dtype: str) -> float:
        return {"f32": 2e-5, "f64": 1e-12}.get(dtype, torch.finfo(DTYPES[dtype]).eps)

    return Experiment(
        "correctness",
        cases=[
            *(case | {"values": "normal"} for case in _cases(plan.normal_shapes)),
            {"rows": 16 * 128, "cols": 128, "dtype": "f32", "values": "all 5"},  # IREE's test
            *grid(rows=[5], cols=plan.special_widths, dtype=["bf16"], values=["special", "masked"]),
        ],
        inputs=inputs,
        variants={"vector": ours, "scalar": partial(ours, scalar=True)},
        reference=lambda x, masked_rows: exact_softmax(x, -1, masked_rows == "zero"),
        rtol=rtol,
        atol=lambda dtype: 2.0**-24 if dtype == "f16" else 2.0**-120,
    )


def _vectors(plan: Plan, device: str) -> Experiment:
    scalar = Variant(
        lambda x: softmax(x, backend="triton", vector_bits=8 * x.itemsize),
        expect={"load_bits": lambda bits: bits <= 32},
    )
    vector = Variant(partial(softmax, backend="triton", vector_bits=128), expect={"load_bits": 128})
    variants = {"scalar": scalar, "vector": vector}
    return _softmax_experiment("vectors", plan.vector_shapes, device, variants)


def _copy(plan: Plan, device: str) -> Experiment:
    """The bytes of a case of the sweep. In a CUDA graph, `clone` can run at half speed."""
    return Experiment(
        "copy",
        cases=grid(dtype=["bf16", "f32"]),
        inputs=lambda dtype: (_normal(1, plan.elements, dtype, device),),
        variants={"copy": torch.clone, "elementwise": lambda x: x * 1},
        check=lambda output, x: torch.equal(output, x),
    )


def _widths(plan: Plan, device: str) -> Experiment:
    """Every variant allocates its output, which torch's caching allocator makes free."""
    variants = {
        "ours": Variant(partial(softmax, backend="triton")),
        "torch": Variant(_torch_softmax),
        "torch.compile": Variant(
            lambda function, x: function(x),
            prepare=lambda x: (_compiled_softmax(x.shape, x.dtype, plan.compiler), x),
        ),
    }
    return _softmax_experiment("widths", _sweep(plan.elements, plan.widths), device, variants)


def _few_rows(plan: Plan, device: str) -> Experiment:
    variants = {
        "ours": Variant(partial(softmax, backend="triton")),
        "torch": Variant(_torch_softmax),
    }
    return _softmax_experiment("few_rows", plan.few_rows, device, variants)


def _backward(plan: Plan, device: str) -> Experiment:
    """The kernels alone, without autograd."""

    def inputs(rows: int, cols: int, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
        x, g = (_normal(rows, cols, dtype, device) for _ in range(2))
        return x.softmax(-1), g

    def theirs(y: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        return torch._softmax_backward_data(g, y, -1, y.dtype)

    return Experiment(
        "backward",
        cases=_cases(_sweep(plan.elements, plan.backward_widths)),
        inputs=inputs,
        variants={"ours": partial(softmax_gradient, dim=-1, backend="triton"), "torch": theirs},
        reference=lambda y, g: theirs(y.double(), g.double()),
        flops=lambda rows, cols: 4 * rows * cols,
    )


def _gemm(plan: Plan, device: str) -> Experiment:
    def inputs(m: int, n: int, k: int) -> tuple[Any, ...]:
        a, b = (mx.quantize(torch.randn(rows, k)).to(device) for rows in (m, n))
        return a.data, a.scales, b.data, b.scales

    def operands(*parts: torch.Tensor) -> tuple[mx.MXTensor, mx.MXTensor]:
        return mx.MXTensor(parts[0], parts[1]), mx.MXTensor(parts[2], parts[3])

    def decoded(*parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _decode(*parts[:2]), _decode(*parts[2:]).T

    native = device_target(device) in FP4_TARGETS
    return Experiment(
        "gemm",
        cases=[{"m": m, "n": n, "k": k} for m, n, k in plan.gemm_shapes],
        inputs=inputs,
        variants={
            "ours": Variant(
                lambda *parts: mx.gpu_gemm(*operands(*parts), out_dtype=torch.bfloat16),
                unit="fp4" if native else "bf16",
            ),
            "decode + matmul": Variant(lambda *parts: torch.matmul(*decoded(*parts)), unit="bf16"),
            "matmul, already decoded": Variant(torch.matmul, prepare=decoded, unit="bf16"),
        },
        # Tensor cores keep f32's 24 bits, but may truncate where f32 rounds.
        check=lambda output, *parts: mx.check(output, *operands(*parts), accumulator=24),
        flops=lambda m, n, k: 2 * m * n * k,
    )


def _softmax_experiment(
    name: str, shapes: tuple[Shape, ...], device: str, variants: dict[str, Variant]
) -> Experiment:
    return Experiment(
        name,
        cases=_cases(shapes),
        inputs=lambda rows, cols, dtype: (_normal(rows, cols, dtype, device),),
        variants=variants,
        reference=lambda x: exact_softmax(x, -1),
        flops=lambda rows, cols: 5 * rows * cols,
    )


def _sweep(elements: int, widths: tuple[int, ...]) -> tuple[Shape, ...]:
    return tuple((elements // n, n, dtype) for dtype in ("bf16", "f32") for n in widths)


def _cases(shapes: tuple[Shape, ...]) -> list[dict[str, Any]]:
    return [{"rows": rows, "cols": cols, "dtype": dtype} for rows, cols, dtype in shapes]


def _normal(rows: int, cols: int, dtype: str, device: str) -> torch.Tensor:
    return torch.randn(rows, cols, dtype=DTYPES[dtype], device=device)


def _torch_softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, -1)


@cache
def _compiled_softmax(shape: torch.Size, dtype: torch.dtype, compiler: str) -> Callable[..., Any]:
    """A function of its own for each case: after eight shapes, Dynamo stops compiling one."""
    fresh = FunctionType(_torch_softmax.__code__.replace(), globals())
    return torch.compile(fresh, backend=compiler, dynamic=False, fullgraph=True)


def _decode(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """To bf16, on the device, as one would in plain torch: look up each byte, then scale."""
    pairs, powers = _decoding_tables(data.device)
    values = pairs[data.int()].view(*scales.shape, -1)
    return (values * powers[scales.int()][..., None]).flatten(-2)


@cache
def _decoding_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    pairs = mx.MXTensor(every_byte, None).dequantize(torch.bfloat16)
    return pairs.to(device), every_byte[:, 0].view(torch.float8_e8m0fnu).bfloat16().to(device)


@contextmanager
def _matmul_adding_in_f32() -> Iterator[None]:
    """By default cuBLAS may add partial sums in bf16, which `check` rightly fails."""
    settings = torch.backends.cuda.matmul
    usual = settings.allow_bf16_reduced_precision_reduction
    settings.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = usual
