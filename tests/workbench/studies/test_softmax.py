from workbench.studies import softmax as study


def test_the_copy_study_takes_no_copy_for_a_softmax(monkeypatch):
    def statuses():
        experiment = study.against_copy(study.cases([(16, 200)], ["f32"]))
        return experiment.run(rounds=3, ceilings=False).frame.status.tolist()

    assert statuses() == ["ok", "ok"]
    monkeypatch.setattr(study.peers, "ours", lambda x, dim, out: out.copy_(x))
    assert statuses() == ["ok", "wrong"]
