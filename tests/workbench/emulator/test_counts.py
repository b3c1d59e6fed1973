"""A launch's counts against values worked by hand, and occupancy against NVIDIA's own header."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from workbench.experiment.analysis.bounds import most_gflops
from workbench.kernels.gpu import textbook
from workbench.triton_support.assembly import read_ptx
from workbench.triton_support.occupancy import occupancy
from workbench.triton_support.targets import TARGETS


def counts(function, *args, target="sm_90", **kwargs):
    with wb.emulate(target) as gpu:
        function(*(x.cuda() for x in args), **kwargs)
    assert not gpu.findings
    (launch,) = gpu.launches.to_dict("records")
    return launch


@pytest.mark.parametrize(("target", "lanes"), [("sm_90", 32), ("gfx942", 64)])
def test_an_add(target, lanes):
    n = 8192
    launch = counts(textbook.add, torch.ones(n), torch.ones(n), target=target)
    assert (launch["bytes_read"], launch["bytes_written"], launch["unique_bytes"]) == (
        8 * n,
        4 * n,
        12 * n,
    )
    assert (launch["sectors"], launch["load_instructions"]) == (12 * n // 32, 2 * n // (4 * lanes))
    assert (launch["flops"], launch["flops_f32"], launch["occupancy"]) == (n, n, 1.0)


def test_inline_assembly_keeps_the_line_of_its_access():
    lines = [".loc 1 7 5", "// begin inline asm", ".loc 1 7 5", "mov.u32 %r1, 0x0;", ".loc 1 8 5"]
    lines += ["ld.global.b32 { %r1 }, [ %rd1 + 0 ];", "// end inline asm"]
    assert [load.source for load in read_ptx("\n".join(lines))] == [((7, 5),)]


def test_a_matmul_reads_each_operand_once_for_each_tile():
    launch = counts(textbook.matmul, torch.ones(128, 64), torch.ones(64, 256))
    assert launch["bytes_read"] == 4 * (128 * 64 * 4 + 64 * 256 * 2)
    assert launch["unique_bytes"] == 4 * (128 * 64 + 64 * 256 + 128 * 256)
    assert launch["sectors"] == (launch["bytes_read"] + launch["bytes_written"]) // 32
    assert launch["flops_f32"] == 2 * 128 * 256 * 64


def test_causal_attention_does_a_triangle_of_tiles():
    launch = counts(textbook.attention, *torch.ones(3, 1, 256, 64).half())
    assert launch["flops_f16"] == (1 + 2 + 3 + 4) * 2 * (2 * 64**3)


@triton.jit
def pick(x_ptr, index_ptr, out_ptr):
    lanes = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + tl.load(index_ptr + lanes))))


@pytest.mark.parametrize(("stride", "sectors", "unique"), [(0, 4, 1), (1, 16, 256), (8, 128, 256)])
def test_a_gather_by_its_stride(stride, sectors, unique):
    launch = counts(pick[(2,)], torch.ones(2048), torch.arange(256).int() * stride, torch.ones(2))
    assert launch["sectors"] == 2 * (16 + sectors + 1)  # The indices, the values and the store.
    assert launch["unique_bytes"] == 4 * (256 + unique + 2)
    assert (launch["load_instructions"], launch["flops"]) == (2 * 2 * 4, 2 * 127)


def test_scalar_and_vector_loads_touch_the_same_sectors():
    x = torch.randn(8, 2048).bfloat16()
    scalar, vector = (
        counts(wb.softmax, x, backend="triton", vector_bits=bits) for bits in (16, 128)
    )
    assert scalar["sectors"] == vector["sectors"] == 2 * x.nbytes // 32
    assert scalar["load_instructions"] == 8 * vector["load_instructions"] == x.numel() // 32


def test_an_emulated_row_has_the_counts_and_lies_on_the_datasheets_roof(tmp_path):
    def counting(x, y):
        wb.count(sectors=1)
        return textbook.add(x, y)

    wb.Experiment(
        "add",
        cases=[{"n": 4096}],
        inputs=lambda n: (torch.randn(n, device="cuda"), torch.randn(n, device="cuda")),
        variants={"triton": textbook.add, "counting": counting, "torch": torch.add},
        reference=torch.add,
        target="sm_90",
    ).run(store=tmp_path / "run")
    results = wb.load(tmp_path / "run")
    frame = results.frame
    assert frame.sectors[:2].tolist() == [12 * 4096 // 32, 1]
    assert frame.loc[0, ["flops", "spill_bytes", "target", "limited_by"]].tolist() == [
        4096,
        0,
        "sm_90",
        "threads",
    ]
    assert frame[["seconds", "gflops", "gb_per_s", "roof_fraction"]].isna().all(axis=None)

    ax = results.plot_roofline()
    assert "not a measurement" in " ".join(text.get_text().replace("\n", " ") for text in ax.texts)
    assert ax.collections[0].get_offsets()[0, 1] == pytest.approx(3350 / 12)
    assert len(results.plot_counts("sectors").patches) == 2


def test_the_slowest_unit_sets_the_bound():
    flops = {"f16": 989e3, "f32": 2 * 67e3}
    assert most_gflops(TARGETS["sm_90"], flops, 1) == pytest.approx(sum(flops.values()) / 2)


ORACLE = """
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
    cudaOccDeviceProp device;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    cudaOccResult result;
    int threads;
    size_t shared;
    while (scanf("%d %d %d %zu %d %d %zu", &device.computeMajor, &device.computeMinor,
                 &device.maxThreadsPerMultiprocessor, &device.sharedMemPerBlockOptin,
                 &threads, &kernel.numRegs, &shared) == 7) {
        device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
        device.regsPerBlock = device.regsPerMultiprocessor = 65536;
        device.warpSize = 32;
        device.numSms = 1;
        device.sharedMemPerBlock = 48 << 10;
        device.reservedSharedMemPerBlock = 1024;
        device.sharedMemPerMultiprocessor = device.sharedMemPerBlockOptin + 1024;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        kernel.maxDynamicSharedSizeBytes = device.sharedMemPerBlockOptin;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(
                &result, &device, &kernel, &state, threads, shared))
            return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


def test_occupancy_is_nvidias(tmp_path):
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    if not (shutil.which("g++") and (headers / "cuda_occupancy.h").exists()):
        pytest.skip("needs g++, and the header in Triton's wheel")
    (tmp_path / "oracle.cpp").write_text(ORACLE)
    subprocess.run(["g++", "-I", headers, "oracle.cpp", "-o", "oracle"], cwd=tmp_path, check=True)
    targets = [target for target in TARGETS.values() if target.backend == "cuda"]
    shared = [0, 100, 8192, 20_000, 33_000, 99 << 10, 120_000, 227 << 10]
    cases = list(
        itertools.product(targets, [32, 64, 128, 256, 1024], [8, 31, 33, 64, 90, 168, 255], shared)
    )
    lines = [
        (*t.capability, t.threads_per_multiprocessor, t.shared_bytes, *rest) for t, *rest in cases
    ]
    text = "\n".join(" ".join(map(str, line)) for line in lines)
    answers = subprocess.run(
        tmp_path / "oracle", input=text, capture_output=True, text=True, check=True
    )
    assert [occupancy(*case).programs for case in cases] == list(map(int, answers.stdout.split()))


@pytest.mark.parametrize(
    ("target", "needs", "expected"),
    [
        ("sm_90", (128, 90, 0), (5, 0.3125, "registers")),
        ("sm_90", (32, 16, 0), (32, 0.5, "programs")),
        ("gfx942", (256, 130, 0), (3, 0.375, "registers")),  # 512 // 136 waves on each of 4 SIMDs.
        ("gfx942", (256, 20, 20_000), (3, 0.375, "shared memory")),
    ],
)
def test_what_limits_occupancy(target, needs, expected):
    assert occupancy(TARGETS[target], *needs) == expected
