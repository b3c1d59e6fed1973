import matplotlib.pyplot as plt
import numpy as np
import pytest

from workbench import lanes
from workbench.lanes.drawing.cells import fit


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    plt.close(figure)


def words(ax):
    return " ".join(" ".join(text.get_text() for text in ax.texts).split())


def test_each_cell_names_its_lane(ax):
    layout = lanes.mma()
    assert layout.plot(ax) is ax
    labels = {text.get_position(): text.get_text() for text in ax.texts}
    for row, col in np.ndindex(layout.shape):
        assert labels[col + 0.5, row + 1.5] == str(layout.holders(row, col)[0].lane)


def test_large_blocks_are_merged_so_that_every_lane_shows():
    owners = np.arange(32).reshape(4, 8).repeat(256, axis=0).repeat(128, axis=1)
    cells = fit(owners.shape, owners.ravel(), most_rows=32)
    assert owners.ravel()[cells.elements].tolist() == np.arange(32).reshape(4, 8).tolist()
    assert cells.row_labels == ["0", "256", "512", "768"]


@pytest.mark.parametrize("layout", [lanes.mma((512, 512), (2, 2)), lanes.row_mapping(50257)])
def test_a_cropped_picture_says_so(ax, layout):
    layout.plot(ax)
    assert "Only the first" in words(ax)
    assert len(ax.texts) < 1200


def test_a_notebook_gets_a_picture_and_no_figure_stays_open():
    before = plt.get_fignums()
    for shown in (lanes.distribute((), ()), lanes.shape_cast((4, 2), (2, 4), (2, 1))):
        assert shown._repr_png_()[0].startswith(b"\x89PNG")
    assert plt.get_fignums() == before


@pytest.mark.parametrize(("per_lane", "misplaced"), [((2, 2), 4), ((1, 4), 0)])
def test_a_cast_marks_its_misplaced_elements_on_both_sides(ax, per_lane, misplaced):
    lanes.shape_cast(8, (2, 4), per_lane).plot(ax)
    marks = [len(marks.get_paths()) for marks in ax.collections if marks.get_zorder() == 2.5]
    assert marks == [misplaced] * 2


def test_a_reduction_is_drawn_step_by_step_without_touching_the_trace(ax):
    tile = lanes.Tile([1, 2, 3, 4], lanes.blocked(4, [1], [2], [2], [0]))
    assert tile.plot_reduction(ax=ax) is ax
    assert (
        "in each lane 1 2 3 4 xor 1 3 3 7 7 warp 0 reads 3 7 xor 1 10 10 all read 10 10 10 10"
    ) in words(ax)
    assert not tile.trace.steps


def test_loads_are_drawn_with_a_box_for_each_sector(ax):
    access = lanes.memory_access(lanes.distribute(128, 4), "f32", vector_bits=32)
    assert access.plot(ax) is ax
    assert sum(len(boxes.get_paths()) for boxes in ax.collections[::3]) == access.sectors == 64
