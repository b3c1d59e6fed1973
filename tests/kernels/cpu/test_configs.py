"""A config that would crash a kernel, or the compiler, is refused."""

from dataclasses import replace

import pytest
import torch

from workbench.kernels.cpu import configs, defaults
from workbench.kernels.cpu.gemm_mxfp4.layout import Tile
from workbench.kernels.cpu.gemm_mxfp4.multiply import scratch_sizes
from workbench.kernels.cpu.simd import BEST_ISA, HOST_ISAS, INSTRUCTION_SETS, ByteDot
from workbench.ops.numba_softmax import numba_softmax

each_config = pytest.mark.parametrize("name", ["SOFTMAX", "CODEC", "GEMM_MXFP4"])


@each_config
@pytest.mark.parametrize("size", [0, -16])
def test_every_size_is_positive(name, size):
    config = getattr(defaults, name)
    for field in (field for field, value in vars(config).items() if isinstance(value, int)):
        with pytest.raises(ValueError, match=f"{field} = {size}"):
            replace(config, **{field: size})


@each_config
def test_the_instruction_set_is_this_cpus(name):
    for isa in set(INSTRUCTION_SETS.values()) - set(HOST_ISAS):
        with pytest.raises(ValueError, match=f"isa = {isa.name}"):
            replace(getattr(defaults, name), isa=isa)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS.values(), ids=INSTRUCTION_SETS)
def test_a_thread_of_the_gemm_needs_under_4_mib_on_any_cpu(isa, monkeypatch):
    monkeypatch.setattr(configs, "HOST_FEATURES", frozenset(isa.features))
    config = defaults.gemm_mxfp4(isa)
    sizes = config.tile_rows, config.tile_registers, config.shifted_rows, config.chunk_subgroups
    tile = Tile(ByteDot(isa), (12,), *sizes)
    assert sum(scratch_sizes(config.max_tiles_per_task, tile)) < 4 << 20


@pytest.mark.parametrize("bits", [16, 96, 2 * BEST_ISA.vector_bits])
def test_a_softmax_load_is_a_real_vector(bits):
    with pytest.raises(ValueError, match=f"vector_bits = {bits}"):
        numba_softmax(torch.ones(64, 64), torch.empty(64, 64), 0, bits, False)
