"""Apply a Triton expression to tensors, so that a test of one operation is one line."""

import linecache
import zlib
from functools import cache

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def jit(source, **names):
    """The last function that `source` defines. Triton reads a kernel's text from its file."""
    filename = f"<tiles {zlib.crc32(source.encode())}>"
    linecache.cache[filename] = (0, None, source.splitlines(True), filename)
    scope = {"__name__": __name__, "triton": triton, "tl": tl, "libdevice": libdevice, **names}
    exec(compile(source, filename, "exec"), scope)
    return list(scope.values())[-1]


def require_fp8_casts(target):
    if target.startswith("gfx") and triton.__version__.startswith("3.6"):
        pytest.skip(
            "Triton 3.6 casts fp8 as for the first AMD target that the process compiled for"
        )


def _offsets(shape):
    size = torch.Size(shape).numel()
    offsets = f"tl.program_id(0) * {size}"
    return f"{offsets} + tl.arange(0, {size}).reshape({tuple(shape)})" if shape else offsets


@cache
def _kernel(expression, shapes, result_shape, helpers):
    names = "xyzuv"[: len(shapes)]
    loads = [f"{n} = tl.load({n}_ptr + {_offsets(s)})" for n, s in zip(names, shapes, strict=True)]
    lines = [*loads, f"tl.store(out_ptr + {_offsets(result_shape)}, {expression})"]
    parameters = "".join(f"{name}_ptr, " for name in names)
    body = "".join(f"    {line}\n" for line in lines)
    source = f"@triton.jit\ndef apply({parameters}out_ptr):\n{body}"
    return jit(source, **dict(helpers))


def apply(expression, *tensors, like, **helpers):
    """`expression` of x, y, z, u and v, with a program for each index of their first axis.

    It runs on "cuda", real or emulated, and the result comes back to the CPU.
    """
    shapes = tuple(tuple(x.shape[1:]) for x in tensors)
    kernel = _kernel(expression, shapes, tuple(like.shape[1:]), tuple(helpers.items()))
    out = torch.zeros(like.shape, dtype=like.dtype, device="cuda")
    kernel[(len(like),)](*(x.contiguous().cuda() for x in tensors), out)
    return out.cpu()


def assert_gives(expression, *tensors, expected, rtol=0.0, atol=0.0, **helpers):
    found = apply(expression, *tensors, like=expected, **helpers)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
