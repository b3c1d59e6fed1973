"""The manual's examples run, and its links lead somewhere."""

import re
from contextlib import nullcontext
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.processes import python

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: blocks
    for name, path in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}

# The module that the README's reader is taken to have.
MY_KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, w_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0) * n, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row + columns, columns < n, other=0)
    w = tl.load(w_ptr + columns, columns < n, other=0)
    tl.store(out_ptr + row + columns, x * tl.rsqrt(tl.sum(x * x) / n + 1e-6) * w, columns < n)

def rms_norm(x, w):
    assert x.is_cuda
    out = torch.empty(x.shape, device="cuda")
    kernel[(len(x),)](x, w, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
"""


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_kernels.py").write_text(MY_KERNELS)
    script = tmp_path / "examples.py"  # a file, since Triton reads a kernel's source
    script.write_text("\n".join(EXAMPLES[page]))
    namespace = {"__name__": "__main__"}
    needs_a_time = page == "tuning.md" and request.config.getoption("emulate")
    with pytest.raises(ValueError, match="was timed") if needs_a_time else nullcontext():
        exec(compile(script.read_text(), script, "exec"), namespace)
    plt.close("all")
    assert len(namespace) > 2, "the examples defined nothing"


def test_examples_run_on_an_emulated_gpu_too():
    """In a new process, so that everything is first imported under the fake CUDA."""
    printed = python("-m", "pytest", "--emulate", "sm_90", f"{__file__}::test_examples_run")
    assert f"{len(EXAMPLES)} passed" in printed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
