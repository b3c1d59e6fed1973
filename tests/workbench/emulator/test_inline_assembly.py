"""Inline assembly in kernels: operands, packs, taints, memory and what is refused."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import assert_finds, found, line_of, zeros
from tests.ptx_kernel import run_ptx
from tests.tiles import assert_gives, jit
from workbench.emulator import EmulationError


def call(text, constraints, operands, dtype, pack=1):
    arguments = f"{text!r}, {constraints!r}, [{operands}], {dtype}, False, {pack}"
    return f"tl.inline_asm_elementwise({arguments})"


def numbers(*shape, dtype=torch.int32):
    return torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)


SWAP = "{ .reg .b32 t; prmt.b32 t, $1, 0, 0x2301; mad.lo.u32 $0, t, 2, $1; }"
BINDINGS = {
    "a pack's bytes": call("prmt.b32 $0, $1, 0, 0x0123;", "=r,r", "x", "tl.uint8", 4),
    **{
        f"a slice along {axis}": call(SWAP, "=r,r", "tl.arange(0, 32).to(tl.uint8)", "tl.uint8", 4)
        + f".expand_dims({axis})"
        for axis in (0, 1)
    },
    "two registers for a pack": call(
        "prmt.b32 $0, $2, 0, 0x4043; prmt.b32 $1, $2, 0, 0x4142;", "=r,=r,r", "x", "tl.int16", 4
    ),
    "two operands and two results": "tl.sum(tl.join(*"
    + call(
        "sub.s32 $0, $4, $6; mov.b32 $1, $5; mul.lo.s32 $2, $5, $6; mov.b32 $3, 7;",
        "=r,=r,=r,=r,r,r,r",
        "x.to(tl.int32), (x ^ 9).to(tl.int16)",
        "(tl.int32, tl.int32)",
        2,
    )
    + "), 2)",
    "a tied operand": call(
        "mad.lo.s32 $0, $0, 3, $1;", "=&r,0,~{memory}", "x.to(tl.int32)", "tl.int32"
    ),
    "a predicate": call("selp.b16 $0, 5, $2, $1;", "=h,b,h", "x > 99, x.to(tl.int16)", "tl.int16"),
    "a half in a float's register": call("mov.b32 $0, $1;", "=r,f", "x.to(tl.float16)", "tl.int32"),
    "a byte in a wide register": call("add.s32 $0, $1, 0;", "=r,r", "x.to(tl.int8)", "tl.int32"),
    "each element's thread": call("mov.u32 $0, %tid.x;", "=r,r", "x", "tl.int32"),
    "a loop for each element": call(
        "{ .reg .pred p; .reg .b32 n; mov.b32 n, $1; mov.b32 $0, 0;"
        "again${:uid}: setp.eq.u32 p, n, 0;"
        "@p bra done; shr.u32 n, n, 1; add.s32 $0, $0, 3; bra.uni again${:uid}; done: }",
        "=r,r",
        "x.to(tl.int32)",
        "tl.int32",
    ),
}


@pytest.mark.parametrize("strides", [(32, 1), (1, 32), (64, 2)], ids=["rows", "columns", "spaced"])
@pytest.mark.usefixtures("gpu")
def test_operands_and_packs_are_those_of_the_compiled_code(strides):
    """A thread's pack is of neighbours along either axis, or of elements far apart."""
    lines = [
        f"index = tl.arange(0, 32)[:, None] * {strides[0]} + tl.arange(0, 32) * {strides[1]}",
        "x = tl.load(x_ptr + index)",
    ]
    for row, expression in enumerate(BINDINGS.values()):  # Bytes in and out need just one layout.
        lines.append(f"y = {expression}.to(tl.int32)")
        lines.append(f"tl.store(out_ptr + {2048 * row} + index, y + 3 * (y >> 8) + 5 * (y >> 16))")
    kernel = jit("\n    ".join(["@triton.jit\ndef bindings(x_ptr, out_ptr):", *lines]) + "\n")
    x = np.random.default_rng(0).integers(0, 256, 2048, np.uint8)
    out = zeros(len(BINDINGS), 2048, dtype=torch.uint8)
    compiled = kernel[(1,)](torch.from_numpy(x).cuda(), out)
    run_ptx(compiled.asm["ptx"], 1, x, expected := np.zeros(out.shape, np.uint8))
    assert expected.any(1).all()
    differ = (out.cpu().numpy() != expected).any(1)
    assert not [name for name, is_wrong in zip(BINDINGS, differ, strict=True) if is_wrong]


@pytest.mark.usefixtures("gpu")
def test_float8e4b15_is_assembly_both_ways():
    x = torch.tensor([[0.0, 2.0**-17, 0.3, -1.0, 1.75, 3.0, -0.51, 0.0625]]).repeat(1, 64).half()
    expected = torch.tensor([[0.0, 2.0**-17, 0.3125, -1.0, 1.75, 1.75, -0.5, 0.0625]]).repeat(1, 64)
    assert_gives("x.to(tl.float8e4b15).to(tl.float32)", x, expected=expected)


@triton.jit
def larger_size(a, b):
    return tl.inline_asm_elementwise(
        "max.xorsign.abs.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1
    )


def test_assembly_as_a_combiner_counts_its_flops(gpu):
    x = torch.randn(3, 8, 16, generator=torch.Generator().manual_seed(0))
    expression = "tl.abs(tl.reduce(x, 1, larger_size))"
    assert_gives(expression, x, expected=x.abs().amax(2), larger_size=larger_size)
    assert_gives("larger_size(x, x)", x, expected=x.abs(), larger_size=larger_size)
    assert gpu.launches.flops[1] == x.numel()


def test_amdgcn_packs_fp4_and_reads_it_back():
    x = torch.tensor([[0.25, 0.75, 2.5, -7.0, 13.0, 5.0, -0.4, 1.0]]) * 4
    text = (
        "v_cvt_scalef32_pk_fp4_f32 v9, $1, -$1, $2 op_sel:[0,0,1,0] ; The second byte.\n"
        "v_cvt_scalef32_pk_bf16_fp4 $0, v9, 1.0 op_sel:[1,0,0]\n"
        "v_and_b32_e32 $0, 0xffff0000, $0"
    )
    with wb.emulate("gfx950") as gpu:
        expected = -torch.tensor([[0.0, 1, 2, -6, 6, 4, -0.5, 1]])
        assert_gives(call(text, "=v,v,v,~{v9}", "x, 4.5", "tl.float32"), x, expected=expected)
    assert not gpu.findings


@triton.jit
def places(out_ptr):
    start = tl.extra.cuda.globaltimer()
    tl.extra.cuda.gdc_wait()
    row = out_ptr + 3 * tl.program_id(0)
    tl.store(row, tl.extra.cuda.smid())
    tl.store(
        row + 1, tl.inline_asm_elementwise("mov.u32 $0, %ntid.x;", "=r", [], tl.int32, True, 1)
    )
    tl.store(row + 2, tl.extra.cuda.globaltimer() > start)


@pytest.mark.usefixtures("gpu")
def test_special_registers():
    places[(140,)](out := zeros(140, 3, dtype=torch.int32), num_warps=2)
    assert out.tolist() == [[program % 132, 64, 1] for program in range(140)]


@triton.jit
def widen(x_ptr, out_ptr, loaded, stored, ASSEMBLY: tl.constexpr):
    index = tl.arange(0, 512)
    x = tl.load(x_ptr + index, index < loaded)
    wide = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [x], tl.float16, True, 4)
    tl.store(out_ptr + index, wide, index < stored)


WIDEN = """{ .reg .b16 low, high; mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"""


@pytest.mark.parametrize(("stored", "kinds"), [(5, []), (6, ["uninitialized"])])
def test_a_taint_stays_with_its_element_of_a_pack(stored, kinds):
    def run():
        x = torch.empty(512, dtype=torch.uint8, device="cuda")
        x[:5] = 0x38
        widen[(1,)](x, out := zeros(512, dtype=torch.float16), 496, stored, WIDEN)
        assert out[:5].tolist() == [1] * 5

    assert [finding.kind for finding in found(run)] == kinds


def test_a_masked_element_is_found_where_the_assembly_moves_it():
    def run(text):
        widen[(1,)](zeros(512, dtype=torch.uint8), zeros(512, dtype=torch.float16), 2, 2, text)

    assert not found(run, WIDEN)
    swapped = WIDEN.replace("{low, high}", "{high, low}")
    assert assert_finds(found(run, swapped), "masked_value", widen, "tl.load", "x_ptr").count == 2


@triton.jit
def on_pointers(x_ptr, out_ptr, n, ASSEMBLY: tl.constexpr, CAST: tl.constexpr = False):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = (x_ptr + index).to(tl.int64) if CAST else x_ptr + index
    operands = x, (index < n).to(tl.int32)
    y = tl.inline_asm_elementwise(ASSEMBLY, "=r,l,r", operands, tl.int32, False, 1)
    tl.store(out_ptr + index, y)


def guarded(text, first="mov.b32 $0, -1;"):
    return f"{{ .reg .pred p; .reg .b64 a; .reg .b32 t; setp.ne.b32 p, $2, 0; {first} {text} }}"


def launch_on_pointers(text, n=255, cast=False, size=256):
    x, out = numbers(size).cuda(), zeros(256, dtype=torch.int32)
    on_pointers[(2,)](x, out, n, text, cast)
    return x.tolist(), out.tolist()


NEXT = guarded("add.s64 a, $1, 8; @p ld.global.nc.L1::evict_last.s32 $0, [a + -4];")


@pytest.mark.parametrize("cast", [False, True])
def test_a_load_is_counted_and_held_to_its_allocation(cast):
    with wb.emulate("sm_90") as gpu:
        assert launch_on_pointers(NEXT, cast=cast)[1] == [*range(1, 256), -1]
    counts = gpu.launches.iloc[0]
    assert (counts.bytes_read, counts.load_instructions, list(gpu.findings)) == (1020, 8, [])
    findings = found(launch_on_pointers, NEXT, 256, cast)
    finding = assert_finds(findings, "out_of_bounds", on_pointers, "tl.inline_asm", "x_ptr")
    assert "loads x_ptr[256]" in finding.message


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        (guarded("@p ld.global.b32 $0, [$1];", first=""), "undefined", "register unset ($0)"),
        (guarded("@p ld.global.v2.b32 {$0, t}, [$1];"), "undefined", "8 bytes in assembly is mis"),
        (guarded("@p st.global.b32 [$1 + 4], 7; ld.global.b32 $0, [$1];"), "race", "x_ptr[128]"),
    ],
    ids=["unset", "misaligned", "race"],
)
def test_faults_of_accesses(text, kind, words):
    (finding,) = found(launch_on_pointers, text)
    assert (finding.kind, finding.line) == (kind, line_of(on_pointers, "tl.inline_asm"))
    assert words in finding.message


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("@p atom.global.add.u32 $0, [$1], 5;", lambda x: x + 5),
        ("@p atom.relaxed.gpu.global.min.u32 $0, [$1], -1;", lambda x: x),
        ("@p atom.global.min.s32 $0, [$1], -1;", lambda x: -1),
        (
            "@p atom.global.cas.b32 $0, [$1], 255, 0; @p atom.cas.b32 t, [$1], 3, 9;",
            lambda x: {3: 9}.get(x, x),
        ),
        (
            "mov.b32 t, 0x3C000001; @p atom.global.add.noftz.f16x2 $0, [$1], t;",
            lambda x: x + 0x3C000001,
        ),
    ],
)
@pytest.mark.usefixtures("gpu")
def test_atomics(text, change):
    x, old = launch_on_pointers(guarded(text))
    assert (x, old) == ([*map(change, range(255)), 255], [*range(255), -1])


def test_amdgcn_accesses_must_be_waited_for():
    load = "global_atomic_add $1, $2, off\nglobal_load_dword $0, $1, off sc1\n"

    def run(text):
        expression = call(text, "=&v,v,v", "out_ptr + tl.arange(0, 256), x", "tl.int32") + " * 2"
        assert_gives(expression, numbers(1, 256), expected=numbers(1, 256) * 2)

    with wb.emulate("gfx942") as gpu:
        run(load + "s_waitcnt vmcnt(0)")
        with pytest.raises(EmulationError, match=r"global_load_dword.*without an s_waitcnt"):
            run(load + "s_waitcnt vmcnt(1)")
    assert not gpu.findings


@triton.jit
def on_scalars(x_ptr, ASSEMBLY: tl.constexpr, USED: tl.constexpr = False):
    y = tl.inline_asm_elementwise(ASSEMBLY, "=r,l", [x_ptr], tl.int32, False, 1)
    if USED:
        tl.store(x_ptr + 1, y)


FIRST_THREAD = "{ .reg .pred p, q; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; "


@pytest.mark.usefixtures("gpu")
def test_every_thread_runs_assembly_on_scalars():
    on_scalars[(3,)](x := zeros(2, dtype=torch.int32), "red.global.add.s32 [$1], 1;")
    on_scalars[(3,)](x, FIRST_THREAD + "@p red.global.add.s32 [$1 + 4], 1; }")
    assert x.tolist() == [3 * 128, 3]


@triton.jit
def pass_down(data_ptr, flags_ptr, WAIT: tl.constexpr, SIGNAL: tl.constexpr):
    """Each program waits for the next one, and adds 1 to what that has stored."""
    program = tl.program_id(0)
    tl.inline_asm_elementwise(WAIT, "=r,l", [flags_ptr + program + 1], tl.int32, False, 1)
    tl.store(data_ptr + program, tl.load(data_ptr + program + 1) + 1)
    tl.debug_barrier()
    tl.inline_asm_elementwise(SIGNAL, "=r,l", [flags_ptr + program], tl.int32, False, 1)


def spin(load, after=""):
    look = f"mov.b32 t, 1; spin: @p {load}; setp.eq.u32 q, t, 0; @q bra spin;"
    return f"{FIRST_THREAD}{look} {after} bar.sync 0; }}"


def signal(store, before=""):
    return f"{FIRST_THREAD}{before} @p {store}; }}"


ACQUIRE, RELEASE = "ld.acquire.gpu.global.b32 t, [$1]", "st.release.gpu.global.b32 [$1], 1"
LOOK, TELL = "ld.relaxed.gpu.global.b32 t, [$1]", "red.global.add.u32 [$1], 1"


def launch_pass_down(wait, tell, last=1):
    data, flags = zeros(5, dtype=torch.int32), zeros(5, dtype=torch.int32)
    flags[4] = last
    pass_down[(4,)](data, flags, wait, tell)
    assert data.tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("wait", "tell", "races"),
    [
        (spin(ACQUIRE), signal(RELEASE), False),
        (spin("atom.acquire.cas.b32 t, [$1], 1, 0"), signal(TELL, "membar.gl;"), False),
        (spin(LOOK, "@p fence.acq_rel.gpu;"), signal(TELL, "fence.sc.sys;"), False),
        (spin(LOOK), signal(RELEASE), True),
        (spin(ACQUIRE), signal(TELL), True),
        (spin(ACQUIRE), signal(TELL, "fence.acq_rel.cta;"), True),
        (spin(ACQUIRE), signal(TELL + "; fence.sc.gpu"), True),
        (spin(LOOK).replace("spin:", "fence.sc.gpu; spin:"), signal(RELEASE), True),
    ],
    ids=[
        *("acquire and release", "a fence releases", "fences alone", "no acquire", "no release"),
        *("a fence for one program", "a fence too late", "a fence too early"),
    ],
)
def test_a_spin_lets_others_run_and_only_orders_what_it_should(wait, tell, races):
    findings = found(launch_pass_down, wait, tell)
    assert [(x.kind, x.argument) for x in findings] == [("race", "data_ptr")] * races


@pytest.mark.usefixtures("gpu")
def test_an_endless_spin_is_an_error(monkeypatch):
    monkeypatch.setattr("workbench.emulator.executor.scheduler.PATIENCE", 50)
    with pytest.raises(EmulationError, match=f"{line_of(pass_down, '(WAIT')}.*waits for ever"):
        launch_pass_down(spin(ACQUIRE), signal(RELEASE), last=0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("shfl.sync.bfly.b32 $0, 1, 1, 31, -1;", "PTX instruction shfl.sync.bfly.b32, in"),
        ("ld.mmio.relaxed.sys.global.b32 $0, [$1];", "with the modifier .mmio"),
        ("ld.shared.b32 $0, [$1];", "shared memory"),
        ("mov.u32 $0, %lanemask_lt;", "with the operand %lanemask_lt"),
        ("mov.u32 $0, %tid.x;", "threads which share an element different values"),
        ("bar.sync 1, 32; mov.u32 $0, 0;", "a barrier for some of the threads"),
        ("mov.u32 $0, 0; trap;", "the assembly traps"),
    ],
)
@pytest.mark.usefixtures("gpu")
def test_what_cannot_run_is_named_with_its_line(text, words):
    with pytest.raises(EmulationError) as error:
        on_scalars[(1,)](zeros(2, dtype=torch.int32), text, True)
    assert f"{__file__}:{line_of(on_scalars, 'tl.inline_asm')}: in on_scalars" in str(error.value)
    assert words in str(error.value)


@triton.jit
def maybe_shuffle(x_ptr, wanted):
    if wanted > 0:
        text: tl.constexpr = "v_mov_b32_dpp $0, $1 row_shr:1"
        x = tl.inline_asm_elementwise(text, "=v,v", [tl.load(x_ptr)], tl.float32, True, 1)
        tl.store(x_ptr, x)


def test_assembly_is_refused_only_where_it_is_reached():
    with wb.emulate("gfx942"):
        maybe_shuffle[(1,)](zeros(1), 0)
        with pytest.raises(EmulationError, match="AMDGCN instruction v_mov_b32_dpp"):
            maybe_shuffle[(1,)](zeros(1), 2)
