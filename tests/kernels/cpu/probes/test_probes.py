"""The probes do the work that they count."""

import pytest
import torch

from workbench.kernels.cpu.probes.plan import run_arithmetic_probe, run_copy_loop, run_memory_probe
from workbench.kernels.cpu.simd import HOST_ISAS

each_isa = pytest.mark.parametrize("isa", HOST_ISAS, ids=lambda isa: isa.name)


@each_isa
@pytest.mark.parametrize("pattern", ["copy", "streaming copy"])
def test_each_thread_copies_half_of_its_share_to_the_other(isa, pattern):
    memory = torch.randint(0, 256, (3, 2, 2048), dtype=torch.uint8)
    expected = memory.clone()
    expected[:2, 1] = expected[:2, 0]
    assert run_memory_probe(pattern, memory, 4096, 5, 2, isa) == 2 * 5 * 4096
    assert torch.equal(memory, expected)


@each_isa
def test_every_counted_multiply_add_is_done(isa):
    memory = torch.zeros(1024)
    operations = run_arithmetic_probe("f32", memory, 3, 1, isa)
    assert operations == 2 * 3 * (memory == 1.75).sum()  # x / 2 + 1, three times from 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [32, 32 * 101])
def test_a_copy_loop_moves_every_byte_and_no_more(stream, words):
    first, second, out = torch.randint(1 << 30, (3, words + 32), dtype=torch.int32)[:, :words]
    before = out._base.clone()
    assert torch.equal(run_copy_loop(out, first, stream=stream), first)
    assert torch.equal(run_copy_loop(out, first, second, stream=stream), first ^ second)
    assert torch.equal(out._base[:, words:], before[:, words:])
    with pytest.raises(ValueError, match="one size"):
        run_copy_loop(out, first[1:], stream=stream)
