"""Each way of multiplying bytes: compiled for its own CPU, and run where this one can."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from tests.simd_harness import apply
from workbench.kernels.cpu.simd import HOST_ISAS, INSTRUCTION_SETS, IS_X86, ByteDot, Vector


@pytest.mark.parametrize("isa", HOST_ISAS, ids=lambda isa: isa.name)
def test_dot_products_and_look_ups(isa):
    dot, random = ByteDot(isa), np.random.default_rng(0)
    unsigned, signed = random.integers((0, -128), (128, 128), (1024, 2), np.int16).T.astype(
        np.int8, "C"
    )
    codes, table = unsigned & 15, range(-40, 40, 5)

    def times_eight(a, b):
        return dot.finish(dot.add(a.like(0), a, b), dot.multiplier(a.like(3)))

    result = apply(times_eight, unsigned.view(np.int32), signed.view(np.int32), lanes=dot.lanes)
    assert (result == 8 * (unsigned.astype(int) * signed).reshape(-1, 4).sum(1)).all()
    found = apply(lambda a, _: dot.look_up(table, a), codes, lanes=4 * dot.lanes)
    assert (found == np.array(table)[codes]).all()


@pytest.mark.skipif(not IS_X86, reason="the register constraints are the host's")
@pytest.mark.parametrize(
    ("name", "triple", "cpu", "instruction"),
    [
        ("ssse3", "x86_64", "core2", "pmaddubsw"),
        ("avx512", "x86_64", "skylake-avx512", "vpmaddubsw"),
        ("avx_vnni", "x86_64", "alderlake", "vpdpbusd"),
        ("avx512_vnni", "x86_64", "icelake-server", "vpdpbusd"),
        ("neon_dot", "aarch64", "neoverse-n1", "sdot"),
    ],
)
def test_dot_products_compile_for_other_cpus(name, triple, cpu, instruction):
    dot = ByteDot(INSTRUCTION_SETS[name])
    kind = ir.VectorType(ir.IntType(32), dot.lanes)
    function = ir.Function(ir.Module(), ir.FunctionType(kind, [kind] * 3), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    sums, a, b = (Vector(builder, "int32", (argument,)) for argument in function.args)
    codes = dot.look_up(range(0, 32, 2), b.view("int8")).view("int32")
    builder.ret(dot.finish(dot.add(sums, a, codes), dot.multiplier(a)).registers[0])
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    try:
        target = llvm.Target.from_triple(f"{triple}-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    module = llvm.parse_assembly(str(function.module))
    assert instruction in target.create_target_machine(cpu=cpu).emit_assembly(module)
