import numpy as np
import pytest

from workbench import lanes

THREAD = np.arange(8)
WARP_0, WARP_1 = np.where(THREAD == 0, 0, -1), np.where(THREAD == 4, 0, -1)


def test_shuffles_stay_inside_a_warp_and_are_recorded():
    block = lanes.Block(warps=2, lanes=4)
    assert block.shuffle_xor(THREAD, 2).tolist() == [2, 3, 0, 1, 6, 7, 4, 5]
    assert block.shuffle_down(THREAD, 1).tolist() == [1, 2, 3, 3, 5, 6, 7, 7]
    assert block.shuffle(THREAD, 1).tolist() == [1, 1, 1, 1, 5, 5, 5, 5]
    assert list(map(str, block.trace)) == ["shuffle_xor 2", "shuffle_down 1", "shuffle_index"]
    assert block.trace.counts["shuffles"] == 6


@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "race"),
    [
        ("store", "load", "may not have written yet"),
        ("load", "store", "may still be reading"),
        ("store", "store", "writes too"),
        ("load", "load", None),
    ],
)
def test_two_warps_on_one_slot_race_without_a_barrier(first, second, race, barrier):
    block = lanes.Block(warps=2, lanes=4)
    slots = block.shared(1)
    slots.store(WARP_0, 7)
    block.barrier()
    access = {"store": lambda lanes: slots.store(lanes, 7), "load": slots.load}
    access[first](WARP_0)
    if barrier:
        block.barrier()
    access[second](WARP_1)
    assert [race in text for text in block.trace.races] == ([True] if race and not barrier else [])


def test_refusals():
    block = lanes.Block(warps=2, lanes=4)
    with pytest.raises(ValueError, match="never written"):
        block.shared(8).load(THREAD)
    with pytest.raises(ValueError, match="from 0 to 3"):
        block.shared(4).store(THREAD, 0)
    with pytest.raises(ValueError, match="whole warps of 4"):
        block.shuffle_xor(np.ones(6), 1)
    with pytest.raises(ValueError, match="is no lane"):
        block.shuffle(THREAD, 4)
    with pytest.raises(ValueError, match="source_lane has shape"):
        block.shuffle(THREAD, [0, 1, 2])
    with pytest.raises(ValueError, match="values has shape"):
        block.shared(8).store(THREAD, [0, 1, 2])
