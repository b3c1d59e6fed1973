"""Hold `wb.profile` against the emitted code and the emulator, on other projects' kernels.

The libraries choose branches when they are imported, so a target needs a process of its own:

    python -m tests.profile_checks TARGET [FOLDER OF TRITON'S TUTORIALS]
"""

import ast
import importlib
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from triton._C.libtriton.gluon_ir import GluonOpBuilder

import workbench as wb
from workbench.emulator.ir import Type
from workbench.emulator.ir.stages import read
from workbench.profiling.gpu.causes import cause_of
from workbench.profiling.gpu.costs import Costs
from workbench.profiling.gpu.counting import count_launches
from workbench.triton_support.specialization import parsed
from workbench.triton_support.targets import TARGETS

LIGER, BF16, F16, F32 = (
    "liger_kernel.transformers.functional",
    torch.bfloat16,
    torch.half,
    torch.float,
)
SHARED_OPERANDS = {
    **dict.fromkeys(("ttg.local_store", "ttg.async_copy_global_to_local"), (0, 1)),
    **{"ttg.local_alloc": (0, -1), "ttg.local_load": (-1, 0)},
}
RUNS = (
    r"^['\"]|print|\.run\(|test_|torch\.\w*(rand|empty)|\([xa]\b|output|y_t|group_"
    r"|Bench|tabulate|proton"
)


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def with_backward(function, make_inputs):
    inputs = make_inputs()
    outputs = function(*inputs)
    output = outputs[0] if isinstance(outputs, tuple | list) else outputs
    if output.requires_grad:
        output.backward(torch.ones_like(output))


def liger(rows, width):
    def row():
        return normal(rows, width)

    def labels():
        return (torch.arange(rows) * 7 % width).cuda()

    def logs():
        return row().detach().log_softmax(-1).requires_grad_()

    angles = partial(normal, 1, rows, 64)
    yield "rms_norm", lambda: [row(), normal(width), 1e-6]
    yield "layer_norm", lambda: [row(), normal(width), normal(width), 1e-6]
    yield "swiglu", lambda: [row(), row()]
    yield "geglu", lambda: [row(), row()]
    yield "softmax", lambda: [row()]
    yield "cross_entropy", lambda: [row(), labels()]
    yield "kl_div", lambda: [logs(), logs().detach().exp()]
    yield "dyt", lambda: [row(), normal(1), normal(width), normal(width)]
    yield "tvd", lambda: [logs().detach().exp().requires_grad_(), logs().detach().exp()]
    yield "sparsemax", lambda: [row().float()]
    yield "rope", lambda: [normal(1, 8, rows, 64), normal(1, 2, rows, 64), angles(), angles()]


def fla(tokens, heads):
    def qkv():
        return [normal(1, tokens, heads, 64) / 8 for _ in "qkv"]

    def decay(*width):
        return torch.nn.functional.logsigmoid(normal(1, tokens, heads, *width, dtype=F32)) / 16

    def beta():
        return normal(1, tokens, heads).sigmoid()

    yield "attn:parallel_attn", qkv
    yield "gla:chunk_gla", lambda: [*qkv(), decay(64)]
    yield "simple_gla:chunk_simple_gla", lambda: [*qkv(), decay()]
    yield "delta_rule:chunk_delta_rule", lambda: [*qkv(), beta()]
    yield "gated_delta_rule:chunk_gated_delta_rule", lambda: [*qkv(), decay(), beta()]
    yield "retention:fused_recurrent_retention", qkv


def tutorials(rows, width):
    def plain(*shape):
        return normal(*shape, dtype=F16).detach()

    def flat():
        return plain(rows * width).float()

    yield "01:add", lambda: [flat(), flat()]
    yield "02:softmax", lambda: [plain(rows, width).float()]
    yield "03:matmul", lambda: [plain(rows, width), plain(width, width)]
    yield "04:seeded_dropout", lambda: [flat(), 0.5, 123]
    weights = partial(normal, width, dtype=F16)
    yield (
        "05:layer_norm",
        lambda: [normal(rows, width, dtype=F16), width, weights(), weights(), 1e-5],
    )
    yield "09:matmul_persistent", lambda: [plain(rows, width), plain(width, width).T]
    if width % 128 == 0:
        heads = partial(normal, 1, max(rows // 128, 1), width, 64, dtype=F16)
        yield "06:attention", lambda: [heads(), heads(), heads(), True, 0.5, False]
        yield "08:group_gemm_fn", lambda: [[plain(width, width)] * 2, [plain(width, width)] * 2]
        yield "09:matmul_tma", lambda: [plain(rows, width), plain(width, width), False]


def tutorial(folder, number):
    """Its definitions, without the checks and benchmarks that it runs."""
    (path,) = Path(folder).glob(f"{number}-*.py")
    module = sys.modules.setdefault(f"tutorial_{number}", ModuleType(f"tutorial_{number}"))
    for node in () if hasattr(module, "triton") else ast.parse(path.read_text()).body:
        is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
        if not re.search(r"perf_report" if is_definition else RUNS, ast.unparse(node)):
            exec(compile(ast.Module([node], []), str(path), "exec"), vars(module))
    return module


def calls(folder, rows=64, widths=(256, 1001), tokens=128, heads=2):
    """Yield a name, and a function that launches kernels under an emulated GPU."""

    def call(find, name, inputs):
        return lambda: with_backward(getattr(find(), name), inputs)

    for width in widths:
        for name, inputs in liger(rows, width):
            if name != "rope" or width == widths[0]:
                find = partial(importlib.import_module, LIGER)
                yield f"liger {name} {width}", call(find, f"liger_{name}", inputs)
        for path, inputs in tutorials(rows, width) if folder else ():
            number, name = path.split(":")
            yield f"tutorial {name} {width}", call(partial(tutorial, folder, number), name, inputs)
    for path, inputs in fla(tokens, heads):
        module, name = path.split(":")
        yield (
            f"fla {name}",
            call(partial(importlib.import_module, f"fla.ops.{module}"), name, inputs),
        )


def check_widths(costs, tally):
    for access in costs.accesses:
        site, placement = access.site, access.placement
        if not site.tile or placement.is_bulk:
            continue
        emitted = costs.compiled.widths.get((site.writes, site.op.inlined_at), set())
        limits = costs.compiled.limits(site, placement.axis)
        derived = min(*limits, placement.run, access.widest) * site.width
        tally["accesses"] += 1
        tally["whose width is an emitted one"] += access.bits // 8 in emitted
        tally["whose least limit is the emitted width"] += derived in emitted
        if derived not in emitted:
            print(f"  {site.op.location}: {limits}, a run of {placement.run}, emitted {emitted}")
        if access.bits < 128:
            text = cause_of(access, costs).text
            is_vague = "another tile" in text or "not known" in text or "its mask" in text
            if is_vague:
                print(f"  {site.op.location}: {text}")
            tally["narrow"] += 1
            tally["narrow, with a named cause"] += not is_vague
    tally["uses of shared memory"] += sum(x.cost.bytes > 0 for x in costs.crossings)
    tally["whose addresses are not known"] += sum(not x.cost.is_known for x in costs.crossings)


def tritons_conflicts(kernel):
    """By Gluon's counter, the most lanes on one bank for each use of a shared layout, in order."""
    module, context = parsed(kernel.compiled.asm["ttgir"], kernel.target)
    builder, found = GluonOpBuilder(context), []
    ours = iter(read(kernel, "ttgir").named(*SHARED_OPERANDS))

    def visit(op):
        if (positions := SHARED_OPERANDS.get(op.get_name())) and (own := next(ours)).operands:
            values = [*map(op.get_operand, range(op.get_num_operands()))]
            values += map(op.get_result, range(op.get_num_results()))
            tile, memory = (values[x] for x in positions)
            kind = (*own.operand_types, *own.result_types)[positions[0]]
            bits = 8 * Type((), kind.pointee if "copy" in own.name else kind.element).bytes
            if kind.size * bits < 1024:  # The counter aborts on less than a row of the banks.
                return
            layouts = (
                builder.get_gluon_layout_from_tensor(tile)._to_ir(builder),
                builder.get_gluon_layout_from_memdesc(memory)._to_ir(builder),
            )
            found.append((own, 1 + builder.get_shared_bank_conflicts(*layouts, kind.shape, bits)))

    module.walk(visit)
    return dict(found)


def check_banks(costs, tally):
    theirs = tritons_conflicts(costs.kernel)
    for each in (x for x in costs.crossings if x.op in theirs and x.cost.is_known):
        # The instructions of one place and direction cannot be told apart.
        alike = [x for x in costs.crossings if x.op.inlined_at == each.op.inlined_at]
        if len({theirs.get(x.op) for x in alike if x.name in (each.name, "convert_layout")}) == 1:
            tally["uses of a shared layout"] += 1
            tally["with the conflicts that Triton counts"] += each.cost.ways == theirs[each.op]
            if each.cost.ways != theirs[each.op]:
                print(f"  {each.op.location}: {each.cost.ways} ways, not {theirs[each.op]}")


def check_sums(costs, launch, tally):
    loads = [x for x in costs.accesses if not x.site.writes]
    sums = SimpleNamespace(
        sectors=sum(x.sectors for x in costs.accesses),
        load_instructions=sum(x.executed for x in loads),
        bytes_read=sum(x.bytes for x in costs.accesses if x.site.reads),
        flops=sum(x.total() for x in costs.flops.values()),
    )
    differing = {
        x: (n, getattr(launch, x)) for x, n in vars(sums).items() if n != getattr(launch, x)
    }
    tally["launches"] += 1
    tally["whose lines add up to the emulator's counts"] += not differing
    if differing:
        print(f"  {launch.kernel}: {differing}")


def main(target, folder=None):
    tally, kernels = Counter(), set()
    for name, call in calls(folder):
        print(name, flush=True)
        with wb.emulate(target, configs="first") as gpu:
            call()
        found = count_launches(partial(call), TARGETS[target], None)
        for counted, launch in zip(found, gpu.launches.itertuples(), strict=True):
            check_sums(costs := Costs(counted), launch, tally)
            check_widths(costs, tally)
            if costs.target.is_nvidia:  # The counter takes every warp for one of 32 lanes.
                check_banks(costs, tally)
            kernels.add(launch.kernel)
    print(f"{len(kernels)} kernels", *(f"{n:,} {name}" for name, n in tally.items()), sep="\n")
    assert tally["whose width is an emitted one"] >= 0.99 * tally["accesses"]
    assert tally["narrow, with a named cause"] >= 0.9 * tally["narrow"]
    assert tally["whose lines add up to the emulator's counts"] == tally["launches"]


if __name__ == "__main__":
    main(*sys.argv[1:])
