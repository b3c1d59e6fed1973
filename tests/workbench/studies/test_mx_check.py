from workbench.studies import mx_check as study


def test_check_stops_what_a_fixed_tolerance_lets_through():
    frame = study.against_fixed_tolerance(32, 32, 1024)
    assert set(frame["check"]) == {"fails"}
    assert frame["atol 0.5"]["k_tail_dropped"] == "passes"
