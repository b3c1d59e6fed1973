"""The one table of default choices. Each config's class says what its fields mean."""

from .codec.config import CodecConfig
from .gemm_decoded.config import DecodedConfig
from .gemm_mxfp4.config import GemmConfig
from .simd import BEST_ISA, InstructionSet
from .softmax.config import SoftmaxConfig

SOFTMAX = SoftmaxConfig(
    isa=BEST_ISA,
    algorithm="auto",
    vector_bits=None,
    registers_per_step=4,  # enough independent exponentials to hide a multiply-add's latency
    elements_per_thread=16_384,  # less work than this is over before a second thread wakes
    tasks_per_thread=2,  # so that a core that is held up leaves its share to the others
    short_row=95,  # up to here, a quick pass tried in vain would cost half as much again
    max_lagging_row=512,
    max_scratch_row=1 << 20,
    panel_columns=1024,  # their statistics stay in L1
)

CODEC = CodecConfig(
    isa=BEST_ISA,
    elements_per_step=32,
    elements_per_task=1 << 16,
)


def gemm_mxfp4(isa: InstructionSet) -> GemmConfig:
    # A tile's sums, a row of B and an element of A fill the registers: 32 with AVX-512, else 16.
    rows, registers, shifted_rows = {
        "avx512_vnni": (6, 4, 3),
        "avx_vnni": (6, 2, 3),
    }.get(isa.name, (4, 2, 4))
    outputs = rows * registers * isa.vector_bits // 32
    return GemmConfig(
        isa=isa,
        narrowest_accumulator="folded",
        tile_rows=rows,
        tile_registers=registers,
        shifted_rows=shifted_rows,
        chunk_subgroups=64 // registers,  # packed B stays in L1
        min_tiles_per_task=32,  # enough to repay packing B
        max_tiles_per_task=min(128, (24 << 10) // outputs),  # sums fit L2, and scratch 4 MiB
        max_panels_per_task=8,
        tasks_per_thread=16,
        packing_elements_per_task=1 << 17,
        products_per_thread=1 << 19,
        min_rows_to_pack=4,
    )


GEMM_MXFP4 = gemm_mxfp4(BEST_ISA)


def gemm_decoded(isa: InstructionSet) -> DecodedConfig:
    # A tile's sums, its rows of A and one of B fill the registers.
    rows = 4 if isa.vector_bits == 512 else 2
    return DecodedConfig(
        isa=isa,
        narrowest_accumulator="int32",
        tile_rows=rows,
        tile_columns=6,
        chunk_bytes=3072,  # a tile's rows and columns about fill L1
        rows_per_task=96,  # their chunks stay in L2
        max_columns_per_task=384,
        tasks_per_thread=4,
        products_per_thread=1 << 17,
    )


GEMM_DECODED = gemm_decoded(BEST_ISA)
