"""Where vLLM's recorded winners fall in the order of our bounds, for its block-scaled FP8 GEMM.

    python -m tests.profile_winners FOLDER OF AN UNPACKED VLLM WHEEL

The bounds do not depend on a configuration's stages or group, so tiles are what is ranked.
"""

import ast
import itertools
import json
import sys
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

from workbench.profiling.gpu.costs import Costs
from workbench.profiling.gpu.counting import count_launches
from workbench.triton_support.targets import TARGETS
from workbench.tuning.bounds import order_key

WEIGHTS = [(7168, 2048), (4096, 7168), (24576, 1536), (1536, 7168)]
ROWS = [16, 64, 256, 1024, 4096]
TILES = list(itertools.product([16, 32, 64, 128, 256], [32, 64, 128, 256]))
NAME = "_w8a8_triton_block_scaled_mm"
FILE = "N={},K={},device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json"


def launch(kernel, m, n, k, tile):
    a, b = (torch.empty(x, k, dtype=torch.float8_e4m3fn, device="meta") for x in (m, n))
    out = torch.empty(m, n, dtype=torch.bfloat16, device="meta")
    a_scales, b_scales = (torch.empty(x, k // 128, device="meta") for x in (m, n // 128))
    strides = (k, 1, 1, k, n, 1, k // 128, 1, 1, k // 128)
    kernel[(triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)](
        *(a, b, out, a_scales, b_scales, m, n, k, 128, 128, *strides),
        *(*tile, 128, 1, False, False, False),
        num_warps=8 if tile[0] * tile[1] > 128 * 128 else 4,
        num_stages=2,
    )


def main(folder):
    utils = Path(folder, "vllm/model_executor/layers/quantization/utils")
    path, scope = utils / "fp8_utils.py", {"triton": triton, "tl": tl, "__name__": "vllm_gemm"}
    nodes = [x for x in ast.parse(path.read_text()).body if getattr(x, "name", "") == NAME]
    exec(compile(ast.Module(nodes, []), str(path), "exec"), scope)
    for (n, k), m in itertools.product(WEIGHTS, ROWS):
        config = json.loads((utils / "configs" / FILE.format(n, k)).read_text())[str(m)]
        winner, keys = (config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]), {}
        for tile in TILES:
            call = partial(launch, scope[NAME], m, n, k, tile)
            (counted,) = count_launches(call, TARGETS["sm_90"], 8)
            bound = Costs(counted).bound
            keys[tile] = order_key({"least_us": max(bound), **bound._asdict()})
        first = min(keys, key=keys.get)
        place = 1 + sum(key < keys[winner] for key in keys.values())
        print(
            f"{m} × {n} × {k}: the winner {winner} is number {place} of {len(TILES)}, with "
            f"{keys[winner][0] / keys[first][0]:.2f} times the bound of the first, {first}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
