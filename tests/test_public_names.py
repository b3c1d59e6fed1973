"""The names, keywords, commands and flags that the manual has shown keep working."""

import inspect
import operator
import re

import pytest

import workbench as wb
from workbench.cli.main import main

KEYWORDS = {
    "Ceilings": "gb_per_s gflops capacity_bytes name busy",
    "Experiment": (
        "name cases inputs variants reference flops bytes rtol atol check inspect target backward"
    ),
    "Experiment.run": (
        "store isolate timeout cluster overwrite rounds budget margin cache threads seed "
        "ceilings progress recheck"
    ),
    "Results": "",
    "Results.assert_ok": "allow_weak_gate",
    "Results.ceilings": "",
    "Results.describe": "variant baseline",
    "Results.frame": "",
    "Results.from_frame": "frame ceilings name machine flops bytes paired",
    "Results.machines": "",
    "Results.name": "",
    "Results.ok": "",
    "Results.plot_bandwidth": "ax",
    "Results.plot_counts": "ax",
    "Results.plot_errors": "ax",
    "Results.plot_roofline": "ax",
    "Results.plot_speedup": "baseline ax",
    "Results.samples": "",
    "Results.save": "folder overwrite",
    "Results.speedup": "baseline margin",
    "Results.to_csv": "path",
    "Results.to_markdown": "baseline",
    "Results.where": "",
    "Variant": "function prepare expect unit version skip waive precision",
    "assert_matches": (
        "function reference target rtol atol precision backward waive allow_weak_gate"
    ),
    "compare": "old new drift fail_on",
    "count": "",
    "emulate": "target configs programs waive",
    "grid": "",
    "inspect": "target",
    "load": "folder",
    "softmax": "x dim out backend vector_bits masked_rows",
    "profile": "function target programs",
    "trace": "function target kernel program max_bytes",
    "tune": (
        "function space where cases inputs reference trials target store name flops bytes rtol "
        "atol check inspect backward isolate timeout cluster overwrite rounds budget margin "
        "cache threads seed ceilings progress"
    ),
    "vectorized": "function bits strict",
    "mx.MXTensor": "data scales block shape format tensor_scale",
    "mx.MXTensor.dequantize": "dtype",
    "mx.MXTensor.from_column_major": "data scales shape block k_fastest",
    "mx.MXTensor.to": "device",
    "mx.check": (
        "output a b offsets alpha beta c bias row_scale col_scale activation accumulator "
        "target promote_every"
    ),
    "mx.check_quantizer": "quantized x scale_rule format block",
    "mx.contents": "path",
    "mx.gemm": "a b offsets alpha beta c bias row_scale col_scale activation out_dtype method",
    "mx.gpu_gemm": "a b out_dtype",
    "mx.load": "path name expert format",
    "mx.quantize": "x block scale_rule format tensor_scale",
    "mx.revealing_operands": "m n k block seed format groups accumulator target promote_every",
    "mx.revealing_values": "rows k format block dtype seed",
    "mx.save": "path tensors layout",
    "mx.swizzle_scales": "scales order",
    "mx.unswizzle_scales": "order shape",
    "lanes.Block": "warps lanes trace",
    "lanes.Block.barrier": "",
    "lanes.Block.shared": "slots dtype",
    "lanes.Block.shuffle": "values",
    "lanes.Block.shuffle_down": "values offset",
    "lanes.Block.shuffle_xor": "values offset",
    "lanes.Layout": "shape elements name",
    "lanes.Layout.conversion_to": "other",
    "lanes.Layout.elements": "",
    "lanes.Layout.held_by": "lane warp",
    "lanes.Layout.holders": "",
    "lanes.Layout.lanes": "",
    "lanes.Layout.plot": "ax",
    "lanes.Layout.reshape": "shape",
    "lanes.Layout.shape": "",
    "lanes.Layout.size": "",
    "lanes.Layout.sliced": "axis",
    "lanes.Layout.slots": "",
    "lanes.Layout.transpose": "",
    "lanes.Layout.warps": "",
    "lanes.Tile": "values layout kind dtype reduction barrier_before_reuse trace",
    "lanes.Tile.add_product": "a b",
    "lanes.Tile.exp_diff": "masked_below",
    "lanes.Tile.mask": "keep",
    "lanes.Tile.plot_reduction": "ax",
    "lanes.Tile.row_max": "base",
    "lanes.Tile.row_sum": "",
    "lanes.Tile.rowwise_scale": "scale",
    "lanes.Tile.scale_div": "row_sums",
    "lanes.Tile.scale_mul": "scale",
    "lanes.attention": "query key value layout mask scale kind dtype reduction",
    "lanes.blocked": "shape size_per_thread threads_per_warp warps_per_cta order",
    "lanes.distribute": "shape per_lane lanes",
    "lanes.fragment": "shape lanes split_rows",
    "lanes.linear": "shape register lane warp",
    "lanes.memory_access": "layout dtype vector_bits row_stride",
    "lanes.mfma": "shape warps_per_cta size transposed",
    "lanes.mma": "shape warps_per_cta wgmma_cols",
    "lanes.online_softmax": "values layout kind dtype reduction",
    "lanes.row_mapping": "cols width lanes threads",
    "lanes.shape_cast": "per_lane",
    "lanes.softmax": "values layout kind dtype reduction",
}
FLAGS = {
    "report": "--full --out --parameter -p",
    "lab": "--allow-root --dir --no-browser --port",
    "emulate": "--configs --programs --target --waive -m",
    "bench softmax": "--out --quick",
    "bench gemm": "--out --quick",
    "bench ceilings": "--quick",
    "bench calibration": "--operators --reruns --trials",
    "bench lanes": "",
    "bench emulator": "--quick",
    "bench tune": "--data --quick",
    "bench gpu": "--only --out --overwrite --pack",
    "gemm": (
        "--K --M --N --activation --alpha --batchCount --beta --bias --computeInputA "
        "--computeInputB --factorDim --injectValidationFailure --mxBlockA --mxBlockB "
        "--scaleAlphaVec --seed --transA --transB --tryFastPath --type --typeA --typeB "
        "--useScaleAB --validate -K -M -N"
    ),
    "compare": "--chart --csv --drift --fail-on --markdown",
}


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_name_keeps_its_keywords_in_their_order(name):
    value, documented = operator.attrgetter(name)(wb), KEYWORDS[name].split()
    if documented:
        parameters = inspect.signature(value).parameters
        assert set(documented) <= set(parameters)
        positional = [x for x in parameters if parameters[x].kind.name != "KEYWORD_ONLY"]
        assert [x for x in positional if x in documented] == [
            x for x in documented if x in positional
        ]


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))
