import pytest
import torch

from workbench import mx

# The padding of rows and columns, and the offset of scale (r, c) among C padded columns.
PUBLISHED = {
    "nvidia": (
        (128, 4),
        lambda r, c, C: (
            (r // 128 * (C // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        ),
    ),
    "gfx950_16x16": (
        (32, 8),
        lambda r, c, C: (
            r // 32 * 32 * C
            + c // 8 * 256
            + c % 4 * 64
            + r % 16 * 4
            + c % 8 // 4 * 2
            + r % 32 // 16
        ),
    ),
    "gfx950_32x32": (
        (32, 8),
        lambda r, c, C: r // 32 * 32 * C + c // 8 * 256 + c % 2 * 128 + r % 32 * 4 + c % 8 // 2,
    ),
}


@pytest.mark.parametrize("order", PUBLISHED)
@pytest.mark.parametrize("shape", [(1, 1), (256, 16), (2, 130, 9), (0, 4), (4, 0)])
def test_offsets_and_the_way_back(order, shape):
    (row_unit, col_unit), offset = PUBLISHED[order]
    *batch, rows, cols = shape
    height, width = rows + -rows % row_unit, cols + -cols % col_unit
    scales = torch.randint(1, 255, shape, dtype=torch.uint8)
    expected = torch.zeros(*batch, height * width, dtype=torch.uint8)
    expected[..., offset(torch.arange(rows)[:, None], torch.arange(cols), width)] = scales
    assert torch.equal(mx.swizzle_scales(scales, order), expected)
    expected[expected == 0] = 255  # Padding may hold anything.
    assert torch.equal(mx.unswizzle_scales(expected.flatten().numpy(), order, shape), scales)


def test_nvidia_matches_torchao():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = torch.randint(255, (200, 6), dtype=torch.uint8)
    ours = mx.swizzle_scales(scales.view(torch.float8_e8m0fnu), "nvidia")
    assert torch.equal(ours, utils.to_blocked(scales).flatten())


def test_refusals():
    scales = torch.zeros(4, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="order = 'amd' is unknown; use nvidia"):
        mx.swizzle_scales(scales, "amd")
    with pytest.raises(ValueError, match=r"scales has shape \(4,\)"):
        mx.swizzle_scales(scales[0], "nvidia")
    with pytest.raises(ValueError, match=r"buffer has 16 bytes.*takes 512"):
        mx.unswizzle_scales(scales, "nvidia", (4, 4))
