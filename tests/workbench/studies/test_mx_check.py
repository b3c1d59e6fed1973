from workbench.studies import mx_check as study


def test_check_cost_times_both_on_exact_and_on_rounded_sums():
    frame = study.check_cost(256).run(ceilings=False, rounds=3).frame
    assert frame.status.tolist() == ["ok"] * 4
    errors = frame[frame.variant == "check"].set_index("data").error
    assert errors["normal"] == 0 < errors["spread"]


def test_diagnosis_seconds_finds_each_cause():
    frame = study.diagnosis_seconds(128)
    assert frame.cause.tolist() == frame.planted.tolist() == list(study.PLANTED)


def test_check_stops_what_a_fixed_tolerance_lets_through():
    frame = study.against_fixed_tolerance(32, 32, 1024)
    assert set(frame["check"]) == {"fails"}
    assert frame["atol 0.5"]["k_tail_dropped"] == "passes"
