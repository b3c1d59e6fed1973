"""The reader of Triton's IR, on text that was written for it and on the compiler's own."""

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from workbench.emulator.ir import Location, Type, parse
from workbench.emulator.ir.layouts import fields_of, layout_of
from workbench.emulator.ir.stages import read

BLOCKED = (
    "#ttg.blocked<{sizePerThread = [1, 4], threadsPerWarp = [8, 4], warpsPerCTA = [2, 1], "
    "order = [1, 0]}>"
)
TEXT = r"""
#blocked = BLOCKED
#loc1 = loc("/library/standard.py":293:36)
#loc2 = loc("/home/caf\C3\A9, \22x\22.py":7:12)
"builtin.module"() ({
  "tt.func"() <{sym_name = "kernel", sym_visibility = "public"}> ({
  ^bb0(%p: !tt.ptr<!tt.ptr<f16>> loc("p"(#loc2)), %n: i32 loc(unknown)):
    %t = "x.make"() {hint = dense<[16, 1]> : tensor<2xi32>} : () -> tensor<16x16xf8E5M2, #blocked> loc(#loc3)
    %r:2 = "scf.for"(%n, %t) ({
    ^bb0(%i: i32 loc(unknown)):
      "tt.print"(%i) <{prefix = "} %n : (", sizes = array<i32: 1, -2>}> : (i32) -> () loc(unknown)
      "scf.yield"(%i, %n) : (i32, i32) -> () loc(#loc2)
    }) : (i32, !ttg.memdesc<2x8xf16, #blocked, mutable>) -> (i32, tensor<16x!tt.ptr<f32>, #ttg.slice<{dim = 0, parent = #blocked}>>) loc(#loc2)
    "cf.br"(%r#1)[^bb1] : (i32) -> () loc(#loc2)
  ^bb1(%last: i32 loc(unknown)):  // pred: ^bb0
    "tt.return"() : () -> () loc(#loc2)
  }) : () -> () loc(#loc2)
}) {generic} : () -> () loc(#loc2)
#loc3 = loc("t"(#loc4))
#loc4 = loc(callsite(#loc1 at #loc2))
""".replace("BLOCKED", BLOCKED)  # noqa: E501
FALLBACK = Location("kernel.py", 1)


@pytest.fixture
def module():
    return parse(TEXT, "/library/", FALLBACK)


def test_values_regions_and_blocks(module):
    first, second = module.entry.regions[0]
    make, loop, branch = first.operations
    printing, yielding = loop.regions[0][0].operations
    assert loop.operands == [first.parameters[1], *make.results]
    assert yielding.operands == [*loop.regions[0][0].parameters, first.parameters[1]]
    assert (branch.operands, branch.successors) == (loop.results[1:], [second.label])
    assert (printing.attributes["prefix"], printing.integers("sizes")) == ("} %n : (", [1, -2])
    assert make.integers("hint") == [16, 1]


def test_types_and_layouts(module):
    (make,), (loop,) = module.named("x.make"), module.named("scf.for")
    assert module.entry.regions[0][0].types == [Type((), "ptr", "ptr"), Type((), "i32")]
    assert make.result_types == [Type((16, 16), "f8E5M2", None, BLOCKED)]
    assert [kind.element for kind in loop.operand_types] == ["i32", "!ttg.memdesc"]
    assert loop.result_types[1][:3] == ((16,), "ptr", "f32")
    assert fields_of(loop.result_types[1])["parent"]["warpsPerCTA"] == [2, 1]
    assert layout_of(make.result_types[0]).holders(9, 6) == [(1, 5, 2)]


def test_an_operation_is_located_in_the_users_code(module):
    (make,), (printing,) = module.named("x.make"), module.named("tt.print")
    assert make.location == ('/home/café, "x".py', 7)
    assert make.inlined_at == ((293, 36), (7, 12))
    assert printing.location == FALLBACK


def test_the_custom_form_is_refused():
    with pytest.raises(ValueError, match="not in the generic form"):
        parse("%0 = arith.addi %a, %b : i32", "/library/", FALLBACK)


@triton.jit
def column_sums(x_ptr, out_ptr, n):
    rows, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(n):
        x = tl.load(x_ptr + start * 4096 + rows[:, None] * 64 + rows)
        total = tl.dot(x, x, total)
    tl.store(out_ptr + rows, tl.sum(total, 0))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("stage", ["ttir", "pointers", "coalesced", "ttgir"])
def test_every_stage_of_a_real_kernel(target, stage):
    x = torch.zeros(4096).half()
    (code,) = wb.inspect(column_sums[(1,)], x, x.float(), 4, target=target)
    operations = read(code._launch.kernel, stage).operations
    for op in operations:
        assert (len(op.operands), len(op.results)) == (len(op.operand_types), len(op.result_types))
    (store,) = (op for op in operations if op.name.endswith(("tt.store", "buffer_store")))
    assert store.location == (__file__, column_sums.starting_line_number + 6)


def test_a_slice_is_its_parent_without_one_axis():
    linear = (
        "#ttg.linear<{register = [[0, 1]], lane = [[0, 2], [1, 0], [2, 0], [4, 0], [8, 0]], "
        "warp = [[16, 0], [0, 4]], block = []}>"
    )
    layout = layout_of(Type((32,), "f32", None, f"#ttg.slice<{{dim = 1, parent = {linear}}}>"))
    assert {holder[:2] for holder in layout.holders(17)} == {(1, 2), (1, 3), (3, 2), (3, 3)}
