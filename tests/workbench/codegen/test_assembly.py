"""Widths as the instruction sets' manuals give them, and as LLVM emits them for other CPUs."""

import pytest
from llvmlite import binding

from workbench.codegen.aarch64 import read_aarch64
from workbench.codegen.cpu_code import CpuCode
from workbench.codegen.x86 import read_x86
from workbench.instructions import main_width
from workbench.triton_support.assembly import read_amdgcn, read_ptx


def accesses(instructions):
    return ", ".join(f"{i.role} {i.bits}" for i in instructions if i.role in ("load", "store"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("@%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];", "load 128"),
        (
            "ld.global.L1::evict_first.L2::cache_hint.v2.b64 { %rd1, %rd2 }, [%rd3], %rd4;",
            "load 128",
        ),
        ("ld.volatile.global.b16 %rs1, [%rd1];", "load 16"),
        ("@!%p2 st.global.cs.v8.f32 [ %rd1 ], { %r1 };", "store 256"),
        ("cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10, %r2;", "load 128"),
        ("ld.shared.v4.b32 {%r1}, [global_smem]; ld.param.b64 %rd1, [a]; // ld.global.b8 x", ""),
    ],
)
def test_ptx(line, expected):
    assert accesses(read_ptx(line)) == expected


def test_the_copy_engine_has_no_width():
    line = "@%p1 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1];"
    assert [(i.role, i.kind) for i in read_ptx(line + "cp.async.bulk.commit_group;")] == [
        ("bulk copy", "cp.async.bulk.tensor")
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("buffer_load_dwordx4 v[0:3], v0, s[0:3], 0 offen", "load 128"),
        ("global_load_lds_dwordx3 v[0:1], off", "load 96"),
        ("buffer_load_short_d16_hi v1, v0, s[0:3], 0 offen", "load 16"),
        ("global_store_byte v[0:1], v2, off", "store 8"),
        ("scratch_load_dword v1, off, off", ""),
        ("s_load_dwordx2 s[2:3], s[0:1], 0x0", ""),
    ],
)
def test_amdgcn(line, expected):
    assert accesses(read_amdgcn("\t" + line)) == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("vmovups %zmm0, 64(%rdi,%rax,4) {%k1}", "store 512"),
        ("vfmadd231ss (%rdx,%r8,4), %xmm0, %xmm2", "load 32"),
        ("vpmaxsd (%rdx), %ymm0, %ymm2", "load 256"),
        ("vaddps (%rdx){1to16}, %zmm0, %zmm2", "load 32"),
        ("vpmovzxwd (%rdx), %ymm0", "load 128"),
        ("vpmovdb %zmm0, (%rdx)", "store 128"),
        ("vcvtph2ps (%rdx), %xmm0", "load 64"),
        ("vcvtps2ph $0, %ymm0, (%rdx)", "store 128"),
        ("vcvtss2sd (%rdx), %xmm0, %xmm0", "load 32"),
        ("vcvtpd2psy (%rdx), %xmm0", "load 256"),
        ("vbroadcastsd (%rdx), %ymm0", "load 64"),
        ("vinsertf128 $1, (%rdx), %ymm0, %ymm0", "load 128"),
        ("vpinsrw $0, (%rdx), %xmm0, %xmm0", "load 16"),
        ("vgatherdps %ymm2, (%rdx,%ymm1,4), %ymm0", "load 32"),
        ("movsd (%rdx), %xmm0", "load 64"),
        ("movzwl (%rdx), %eax", "load 16"),
        ("addl $1, (%rdx)", "load 32, store 32"),
        ("cmpb $1, (%rdx)", "load 8"),
        ("leaq (%rdx), %rax; prefetcht0 (%rdx); vmovaps 32(%rsp), %ymm0", ""),
        (
            "movabsq $.LCPI0_0, %rax; vmovaps (%rax), %ymm0; xorl %eax, %eax; movb (%rax), %cl",
            "load 8",
        ),
        # %rdx points at a table on one path only, and %rax on both.
        (
            "movabsq $.LCPI0_0, %rax; je .LBB0_1; movabsq $.LCPI0_1, %rdx; retq; .LBB0_1:; "
            "vmovups (%rdx), %ymm0; vmovss (%rax), %xmm1",
            "load 256",
        ),
    ],
)
def test_x86(lines, expected):
    assert accesses(each for _, each in read_x86(lines.split("; "))) == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("ldp q0, q1, [x8, #-16]", "load 128, load 128"),
        ("stur d0, [x8]", "store 64"),
        ("ldrsh w0, [x8, x9, lsl #1]", "load 16"),
        ("ld2 { v0.4h, v1.4h }, [x8], #16", "load 64, load 64"),
        ("ld1.s { v0 }[1], [x8]", "load 32"),
        ("ld1r { v0.8h }, [x8]", "load 16"),
        ("cbz x0, .LBB0_1; adrp x8, .LCPI0_0; ret; .LBB0_1:; ldr q0, [x8]", "load 128"),
        ("st1w { z0.s }, p0, [x8]", "store 128"),
        ("adrp x8, .LCPI0_0; ldr q0, [x8, :lo12:.LCPI0_0]; ldr q1, [sp, #16]", ""),
    ],
)
def test_aarch64(lines, expected):
    assert accesses(each for _, each in read_aarch64(lines.split("; "))) == expected


LOOP = """
declare TYPE @llvm.fma.SUFFIX(TYPE, TYPE, TYPE)
define void @kernel(ptr %x, i64 %n) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %p = getelementptr TYPE, ptr %x, i64 %i
  %v = load TYPE, ptr %p, align 4
  %r = call TYPE @llvm.fma.SUFFIX(TYPE %v, TYPE %v, TYPE splat (float 0x3FB99999A0000000))
  store TYPE %r, ptr %p, align 4
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %n
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


@pytest.mark.parametrize(
    ("triple", "cpu", "lanes"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", 2),
        ("aarch64-linux-gnu", "neoverse-n1", 4),
        ("arm64-apple-macos", "apple-m1", 4),
        ("x86_64-apple-macos", "haswell", 8),
        ("x86_64-linux-gnu", "znver4", 16),
    ],
)
def test_listings_for_other_cpus(triple, cpu, lanes):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, codemodel="default")
    except RuntimeError:
        pytest.skip(f"this llvmlite has no {triple}")
    source = LOOP.replace("TYPE", f"<{lanes} x float>").replace("SUFFIX", f"v{lanes}f32")
    code = CpuCode("kernel", machine.emit_assembly(binding.parse_assembly(source)))
    assert set(code.loads) == set(code.stores) == {code.vector_bits} == {32 * lanes}
    assert code.fma_ops
    assert code.registers >= 2


def test_the_main_width_goes_by_bytes():
    assert main_width({128: 1, 16: 7}) == 128
    assert main_width({128: 1, 16: 9}) == 16
    assert main_width({}) is None
