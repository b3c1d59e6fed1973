from workbench.emulator.findings import Finding
from workbench.verdict import Cause, FlagKind, Status, Verdict, wrong


def finding(kind, line=3):
    return Finding(kind, "kernel", "kernel.py", line, None, "it happened")


def test_an_error_finding_makes_a_verdict_wrong_and_a_warning_is_a_doubt():
    warned = Verdict().with_findings([finding("tf32")])
    assert warned.ok
    assert [flag.kind for flag in warned.doubts] == [FlagKind.FINDING]

    failed = warned.with_findings([finding("race"), finding("race"), finding("tf32")])
    assert (failed.status, failed.cause) == (Status.WRONG, None)
    assert [(each.kind, each.count) for each in failed.findings] == [("tf32", 1), ("race", 2)]
    assert "race" in failed.explanation
    assert "tf32" not in failed.explanation
    assert "tf32" in failed.message


def test_a_kernel_that_is_too_large_has_its_own_cause():
    assert Verdict().with_findings([finding("cannot_launch")]).cause is Cause.CANNOT_LAUNCH


def test_a_later_failure_decides_and_no_doubt_is_dropped():
    first = Verdict(error=0.5).flagged(FlagKind.WEAK_GATE, "weak").with_findings([finding("tf32")])
    second = Verdict(error=0.1).flagged(FlagKind.UNCHECKED, "once").with_findings([finding("tf32")])
    both = first.then(second)
    assert (both.ok, both.error) == (True, 0.5)
    assert [flag.kind for flag in both.doubts] == ["weak_gate", "unchecked", "finding"]

    failed = both.then(wrong("stale"))
    assert (failed.status, failed.reason, failed.flags) == (Status.WRONG, "stale", both.flags)
    assert failed.then(Verdict()).status is Status.WRONG


def test_a_doubt_of_the_result_comes_before_one_of_the_machine():
    verdict = Verdict().flagged(FlagKind.BUSY_MACHINE, "busy").flagged(FlagKind.UNCHECKED, "once")
    assert verdict.message == "once; busy"
