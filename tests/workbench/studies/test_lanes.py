import itertools

import workbench as wb
from workbench.studies import lanes as study
from workbench.studies.load_explorer import LoadExplorer


def test_each_layout_is_gated_counted_and_untimed(tmp_path):
    study.simulate_softmax("small", str(tmp_path))
    frame = wb.load(tmp_path / "simulated_softmax").frame.set_index("variant")
    assert set(frame["status"]) == {"untimed"}
    assert frame["seconds"].isna().all()
    assert frame["sectors"].min() == frame["sectors"][study.SCALAR] == 32 * 1024 * 4 / 32
    assert frame["loads"][study.SCALAR] == 4 * frame["loads"][study.VECTOR]
    assert list(frame.index[frame["shuffles"] == 0]) == [study.ROW_A_LANE]


def test_at_every_setting_scalar_and_vector_loads_move_the_same_sectors():
    for setting in itertools.product(*(c.options for c in LoadExplorer().controls.values())):
        scalar, vector, _ = study.ways_to_load(*setting).values()
        assert vector.vector_bits == setting[0]
        assert scalar.sectors == vector.sectors == setting[2] // 2


def test_a_control_redraws_the_picture_that_a_still_page_shows():
    explorer = LoadExplorer()
    before = bytes(explorer.picture.value)
    explorer.controls["lane_count"].value = 64
    shown, _ = explorer._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in shown
    assert before != shown["image/png"] == bytes(explorer.picture.value)


def test_the_sentence_follows_the_controls():
    explorer = LoadExplorer()
    assert "on 32 lanes, scalar loads move <b>16 sectors</b>" in explorer.sentence.value
    explorer.controls["lane_count"].value = 64
    assert "on 64 lanes, scalar loads move <b>32 sectors</b>" in explorer.sentence.value
