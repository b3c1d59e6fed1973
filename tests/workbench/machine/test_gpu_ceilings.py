import pytest
import torch

import workbench as wb
from workbench.codegen import interpret_cpu_launches

gpu_ceilings = pytest.importorskip("workbench.machine.gpu_ceilings")
probes = gpu_ceilings.probes


def test_the_probes_do_the_work_that_they_count():
    x, sums = torch.rand(3 * probes.TILE), torch.empty(2)
    expected = x.clone()
    for _ in range(16):
        expected = expected * expected - 1
    with interpret_cpu_launches():
        assert probes.read(x, sums, steps=3) == 2 * x.nbytes
        torch.testing.assert_close(sums.sum(), 2 * x.sum())
        assert probes.multiply_add(x, steps=1) == 2 * 16 * len(x)
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)


def test_the_compiler_keeps_that_work():
    x = torch.empty(probes.TILE, device="meta")
    assert wb.inspect(probes.read, x, x, 256)[0].load_bits == 128
    assembly = wb.inspect(probes.multiply_add, x, 256)[0].assembly
    assert assembly.count("fma.rn.f32") >= 16 * probes.TILE // 128


@pytest.mark.parametrize(("side", "product_wins"), [(16, False), (128, True)])
def test_each_ceiling_is_its_best_probe(side, product_wins):
    sizes = gpu_ceilings.Sizes(
        l2_bytes=2**16, dram_bytes=2**17, programs=2, steps=1, matrix_side=side
    )
    with interpret_cpu_launches():
        ceilings = gpu_ceilings.run_probes(torch.device("cpu"), sizes, lambda work: work(), "toy")
    assert ceilings.gb_per_s == {"L2": 2 * 4 * probes.TILE, "DRAM": 2**17}
    multiply_adds, product = 2 * 16 * 2 * probes.TILE, 2 * (side // 2) ** 3
    assert ceilings.gflops == {
        **dict.fromkeys(("f32", "f64"), product if product_wins else multiply_adds),
        **dict.fromkeys(("f16", "bf16", "tf32", "int8", "fp8"), 2 * side**3),
    }


@pytest.mark.needs_gpu
def test_a_real_gpu_has_plausible_ceilings():
    ceilings = gpu_ceilings.measure_gpu_ceilings(torch.device("cuda"))
    assert 50 < ceilings.gb_per_s["DRAM"] < ceilings.gb_per_s["L2"] < 100_000
    assert ceilings.gflops["f32"] < ceilings.gflops["f16"]


@pytest.mark.needs_gpu
def test_a_float64_product_stays_under_its_ceiling():
    from triton.testing import do_bench

    ceilings = gpu_ceilings.measure_gpu_ceilings(torch.device("cuda"))
    a = torch.rand(2048, 2048, dtype=torch.float64, device="cuda")
    assert 2 * 2048**3 / do_bench(lambda: a @ a) / 1e6 < 1.25 * ceilings.gflops["f64"]
