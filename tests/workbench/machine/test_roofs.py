import pytest

import workbench as wb

LEVELS = wb.Ceilings(
    {"DRAM": 30, "L1": 300, "L2": 100}, {"f32": 100}, capacity_bytes={"L2": 1000, "L1": 100}
)


def test_the_textbook_roofline():
    ceilings = wb.Ceilings(gb_per_s=100, gflops=1000)
    assert ceilings.attainable_gflops(2) == 200
    assert ceilings.attainable_gflops(50) == 1000
    assert ceilings.ridge() == 10


@pytest.mark.parametrize(
    ("size", "level"), [(1, "L1"), (200, "L1"), (201, "L2"), (2000, "L2"), (2001, "DRAM")]
)
def test_a_working_set_near_a_boundary_gets_the_faster_level(size, level):
    assert LEVELS.level(size) == level


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf"), "fast", {}, {"L1": None}])
def test_a_rate_that_is_no_ceiling_is_refused(rate):
    with pytest.raises(ValueError, match="gb_per_s"):
        wb.Ceilings(rate, 100)


def test_every_cache_needs_its_size():
    with pytest.raises(ValueError, match="every level but the last"):
        wb.Ceilings({"L2": 100, "DRAM": 30}, 100)


def test_it_shows_itself():
    assert "L1 300 GB/s, L2 100 GB/s, DRAM 30 GB/s, f32 100 GFLOP/s" in repr(LEVELS)
    assert "&lt;b&gt;" in wb.Ceilings(1, 1, name="<b>")._repr_html_()


def test_an_unknown_level_or_unit_is_named():
    with pytest.raises(ValueError, match=r"unit = 'int8'.*\['f32'\]"):
        LEVELS.ridge(unit="int8")
    with pytest.raises(ValueError, match="level = 'L3'"):
        LEVELS.attainable_gflops(1, level="L3")
