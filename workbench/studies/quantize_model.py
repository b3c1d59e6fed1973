"""One weight matrix of a real model: what each format loses of it, and how fast it multiplies."""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import workbench as wb
from workbench import mx
from workbench.arguments import require_choice
from workbench.charts import style
from workbench.formats.blocks import FORMATS, MICROSCALED
from workbench.formats.elements import E2M1
from workbench.formats.scales import RECIPES, SCALE_BIAS, SCALE_RULES
from workbench.mx.files.checkpoints import unknown_name
from workbench.mx.files.containers import as_path, open_container
from workbench.studies import answers

MODEL, LAYER = "distilbert/distilgpt2", "transformer.h.0.mlp.c_fc.weight"
BLOCKS = {"small": (32, 64), "default": (8, 16, 32, 64, 128), "full": (4, 8, 16, 32, 64, 128, 256)}
TOKENS = {"small": (1, 64), "default": (1, 64, 1024), "full": (1, 16, 256, 4096)}
EXACT, TORCH, NUMPY = "exact GEMM", "torch f32", "NumPy f32"
_STANDARD_BLOCK = 32
_PLAIN = ("F64", "F32", "F16", "BF16")
_READABLE = (*_PLAIN, *(name.upper() for name in FORMATS))


def read_weights(
    path: str = "", name: str = "", transpose: bool = False
) -> tuple[str, torch.Tensor]:
    """A description, and a float32 matrix [N, K]: of distilgpt2, or of the file at `path`.

    Without a name, a file gives its largest matrix. Of several experts, the first is taken.
    """
    source = path or MODEL
    if not path:
        path, name = _download(), name or LAYER
        transpose ^= ".h." in name  # GPT-2 stores the layers of its blocks as [K, N]
    listing = mx.contents(path).set_index("name")
    matrices = listing[listing["dtype"].isin(_READABLE) & (listing["shape"].map(len) >= 2)]
    if not name and matrices.empty:
        raise ValueError(f"{path} holds no matrix of {', '.join(_READABLE)}; pass another file.")
    name = name or str(matrices["shape"].map(lambda shape: shape[-2] * shape[-1]).idxmax())
    container = open_container(as_path(path))
    if name not in listing.index:
        raise ValueError(f"{path}: {unknown_name(container, name)}")
    dtype, shape = listing["dtype"][name], listing["shape"][name]
    if name not in matrices.index:
        raise ValueError(f"{name!r} is {dtype} {shape}; name a matrix of {', '.join(_READABLE)}.")

    expert = 0 if len(shape) > 2 else None
    if dtype in _PLAIN:
        values = container[name].read(expert).float()
    else:
        values = mx.load(path, name, expert=expert).dequantize()
    weights = values.flatten(0, -2)
    if not (weights.isfinite().all() and weights.any()):
        raise ValueError(f"{name!r} holds NaN or inf, or only zeros; name another matrix.")
    weights = (weights.T if transpose else weights).contiguous()
    return f"{name} of {source}: {dtype}, N = {len(weights)}, K = {weights.shape[1]}", weights


def _download() -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"downloading {MODEL} needs huggingface_hub; run: pip install huggingface_hub, "
            "or set path to a file of your own."
        ) from None
    return hf_hub_download(MODEL, "model.safetensors")


def format_losses(weights: torch.Tensor) -> pd.DataFrame:
    """For each format and each of its rules: the bits of a weight, and the error."""
    padded = _padded(weights, _STANDARD_BLOCK)
    return pd.DataFrame(
        {
            "format": name,
            "rule": rule,
            "bits": format.element.bits + 8 / format.block,
            "relative_error": _relative_error(mx.quantize(padded, None, rule, format=name), padded),
        }
        for name, format in MICROSCALED.items()
        for rule in (RECIPES if format.has_tensor_scale else SCALE_RULES)
    )


def plot_formats(frame: pd.DataFrame, description: str) -> Figure:
    """A marker for each format's best rule, and a line up to its worst."""
    figure = style.new_figure()
    ax = style.axes(figure.add_subplot())
    for name, (colour, marker) in style.looks(MICROSCALED).items():
        rows = frame[frame["format"] == name].set_index("rule")
        bits, errors = rows["bits"].iloc[0], 100 * rows["relative_error"]
        ax.plot([bits, bits], [errors.min(), errors.max()], color=colour)
        ax.plot(bits, errors.min(), color=colour, marker=marker, markersize=7)
        label = f"{name}\n{errors.min():.1f}% ({errors.idxmin()})"
        place = {"textcoords": "offset points", "va": "center", "fontsize": style.FONT_POINTS}
        ax.annotate(label, (bits, errors.min()), (8, 0), color=style.INK, **place)  # type: ignore[arg-type]
    ax.set(xlim=(4, 9.5), ylim=(0, None), xlabel="bits for each weight, scales included")
    ax.set_ylabel("norm of the error, % of the weights' norm")
    subtitle = (
        f"{description}. A marker is the best scale rule, in brackets; its line reaches the worst."
    )
    style.set_title(ax, "Error against bits", subtitle)
    return figure


def formats_finding(frame: pd.DataFrame) -> str:
    errors = frame.groupby("format")["relative_error"].min()
    best, worst = str(errors.idxmin()), str(errors.idxmax())
    return (
        f"With each format's best rule, **{best}** loses least, {errors[best]:.1%} of the weights' "
        f"norm, and **{worst}** most, {errors[worst]:.1%}. At 4.5 bits nvfp4 loses "
        f"{errors['nvfp4']:.1%}. At 6.25 bits mxfp6_e2m3 loses {errors['mxfp6_e2m3']:.1%}, against "
        f"{errors['mxfp8_e5m2']:.1%} for mxfp8_e5m2 at 8.25."
    )


def losses(weights: torch.Tensor, size: str = "default") -> pd.DataFrame:
    """For each rule and block: the error's norm over the weights', and the share clipped at 6."""
    require_choice("size", size, BLOCKS)
    rows = []
    for block in BLOCKS[size]:
        padded = _padded(weights, block)
        for rule in SCALE_RULES:
            quantized = mx.quantize(padded, block, rule)
            assert quantized.scales is not None
            limits = E2M1.largest * torch.exp2(quantized.scales.float() - SCALE_BIAS)
            clipped = padded.unflatten(1, (-1, block)).abs() > limits[..., None]
            rows.append(
                {
                    "rule": rule,
                    "block": block,
                    "relative_error": _relative_error(quantized, padded),
                    "clipped_share": int(clipped.sum()) / weights.numel(),
                }
            )
    return pd.DataFrame(rows)


def plot_losses(frame: pd.DataFrame, description: str) -> Figure:
    figure = style.new_figure((9.5, 4.4))
    looks, blocks = style.looks(SCALE_RULES), sorted(set(frame["block"]))
    panels = {
        "relative_error": ("MXFP4's error", "norm of the error, % of the weights' norm"),
        "clipped_share": ("Weights that are clipped", "% of weights beyond 6 × their scale"),
    }
    for ax, (column, (title, label)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        style.axes(ax)
        for rule, (colour, marker) in looks.items():
            rows = frame[frame["rule"] == rule]
            ax.plot(rows["block"], 100 * rows[column], color=colour, marker=marker, label=rule)
        ax.set_xscale("log", base=2)
        ax.set_xticks(blocks, map(str, blocks))
        ax.set(xlabel="elements in a block", ylabel=label)
        style.set_title(ax, title, description)
    handles = figure.axes[0].lines
    figure.legend(handles=handles, title="scale rule", loc="outside right center", frameon=False)
    return figure


def error_table(frame: pd.DataFrame) -> pd.DataFrame:
    errors = frame.pivot(index="block", columns="rule", values="relative_error")[list(SCALE_RULES)]
    shown = errors.map("{:.1%}".format)
    return shown.rename_axis(index=None, columns="block")


def losses_finding(frame: pd.DataFrame) -> str:
    standard = frame[frame["block"] == _STANDARD_BLOCK].set_index("rule")
    errors, clipped = standard["relative_error"], standard["clipped_share"]
    best = str(errors.idxmin())
    by_block = frame[frame["rule"] == best].set_index("block")["relative_error"]
    return (
        f"In blocks of {_STANDARD_BLOCK}, the rule *{best}* loses least, **{errors[best]:.1%}** of "
        f"the weights' norm, and *{errors.idxmax()}* most, {errors.max():.1%}. The standard's "
        f"rule, *floor*, clips {clipped['floor']:.1%} of the weights, and *even* "
        f"{clipped['even']:.1%}. Under *{best}*, the error is {by_block.iloc[0]:.1%} in blocks of "
        f"{by_block.index[0]} and {by_block.iloc[-1]:.1%} in blocks of {by_block.index[-1]}."
    )


def speed(
    weights: torch.Tensor, size: str = "default", results_dir: str | None = None
) -> wb.Results:
    """These weights times quantized normal activations: exact from packed bytes, against BLAS."""
    packed = mx.quantize(_padded(weights, _STANDARD_BLOCK))
    n, k = packed.shape
    results = wb.Experiment(
        "A model's weights",
        cases=wb.grid(tokens=TOKENS[size]),
        inputs=lambda tokens: (mx.quantize(torch.randn(tokens, k)), packed),
        variants={
            TORCH: wb.Variant(lambda a, b: a @ b.T, prepare=_decoded),
            NUMPY: wb.Variant(lambda a, b: a.numpy() @ b.numpy().T, prepare=_decoded),
            EXACT: mx.gemm,
        },
        check=mx.check,
        flops=lambda tokens: 2 * tokens * n * k,
    ).run(ceilings=False, budget=0.3 if size == "small" else 3.0)
    if results_dir is not None:
        results.save(Path(results_dir) / "speed")
    return results


def faster_blas(results: wb.Results) -> str:
    return answers.fastest(results, (TORCH, NUMPY))


def speed_finding(results: wb.Results) -> str:
    blas = faster_blas(results)
    speed = answers.runs_at(results, EXACT, blas, f"{blas}, the faster BLAS here")
    return f"{answers.what_failed(results)}The exact GEMM {speed}."


def answer(formats: pd.DataFrame, losses: pd.DataFrame, results: wb.Results) -> str:
    errors = formats.groupby("format")["relative_error"].min()
    rules = losses[losses["block"] == _STANDARD_BLOCK].set_index("rule")["relative_error"]
    return (
        f"The error runs from **{errors.min():.1%}** of the weights' norm in {errors.idxmin()} to "
        f"**{errors.max():.1%}** in {errors.idxmax()}. For MXFP4 in blocks of {_STANDARD_BLOCK}, "
        f"the scale rule *{rules.idxmin()}* loses least, {rules.min():.1%}, and *{rules.idxmax()}* "
        f"most, {rules.max():.1%}. {speed_finding(results)}"
    )


def _relative_error(quantized: mx.MXTensor, weights: torch.Tensor) -> float:
    error = quantized.dequantize() - weights
    return float(error.norm(dtype=torch.float64) / weights.norm(dtype=torch.float64))


def _decoded(a: mx.MXTensor, b: mx.MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.dequantize(), b.dequantize()


def _padded(weights: torch.Tensor, block: int) -> torch.Tensor:
    """Zeros fill the last block: they change no scale, and are kept exactly."""
    return torch.nn.functional.pad(weights, (0, -weights.shape[1] % block))
