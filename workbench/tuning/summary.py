"""Say in words how each case's search has ended."""

from collections import Counter
from collections.abc import Iterable, Sequence

from workbench.experiment.analysis.tables import duration
from workbench.experiment.analysis.verdicts import median_interval
from workbench.experiment.cases import describe
from workbench.experiment.records import Row
from workbench.notebook_host import Remark, tell_report
from workbench.tuning.space import Point
from workbench.tuning.stages import CaseSearch
from workbench.verdict import Cause, Flag, FlagKind, Status

_MIXED_DTYPES = "the configurations return different dtypes, and a narrower one has an easier gate"
_UNPROVEN = (
    *(FlagKind.WEAK_GATE, FlagKind.UNCHECKED, FlagKind.CHECK_REMARK),
    *(FlagKind.LEFT_A_THREAD, FlagKind.BROKEN_EXPECTATION),
)
_MISTIMED = (FlagKind.RAN_EAGERLY, FlagKind.RECOMPILES)  # These matter on a loser too.
_HOW_IT_IS_CALLED = (
    "It is called as function(*inputs, **config). Wrap a factory, as in lambda x, **config: "
    "factory(**config)(x). Where it launches an autotuned kernel, pass that kernel as the space=."
)
_EXAMPLES = 3


def status(row: Row) -> str:
    """A configuration that is too large for its GPU has no bug, so it gets its own status."""
    return (Cause.CANNOT_LAUNCH if _cannot_launch(row) else row.status).value


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(map(status, rows))
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def has_a_right_one(search: CaseSearch) -> bool:
    return any(row.status.passed for row in search.ranking.rows.values())


def ran_alike(search: CaseSearch) -> bool:
    """True if the emulator ran several configurations and counted the same for all of them."""
    first, *others = search.ranking.rows.values()
    alike = (
        row.status is Status.UNTIMED and row.counts == first.counts for row in (first, *others)
    )
    return bool(others) and all(alike)


def is_skipped(search: CaseSearch) -> bool:
    return search.is_over and all(x.status is Status.SKIPPED for x in search.ranking.rows.values())


def has_failed(search: CaseSearch) -> bool:
    """True if the search ended with nothing to show, although its case was not skipped."""
    has_nothing = search.stop_reason or search.ignores_configuration or not has_a_right_one(search)
    return search.is_over and bool(has_nothing) and not is_skipped(search)


def why_no_winner(search: CaseSearch) -> str:
    rows, place = list(search.ranking.rows.values()), _place(search)
    if not search.is_over:
        return (
            f"The tuning{place} was stopped before its final, so no winner is proven; run it "
            "again, which with store= does only the rest."
        )
    if search.stop_reason:
        return f"The tuning{place} could not go on: {search.stop_reason}"
    if search.ignores_configuration and has_a_right_one(search):
        return (
            f"No configuration can win{place}: {_never_reads(search)}, so all of them ran the same "
            "code. Pass the keys on to the kernel, or pass its autotuned kernel as the space=."
        )
    if untimed := next((row for row in rows if row.status is Status.UNTIMED), None):
        return (
            f"No configuration was timed{place}: each {untimed.message}, whose time says nothing "
            "of a GPU's. triton_configs() gives those that are right and can launch; tune among "
            "them on the GPU, without target=."
        )
    examples: dict[str, Row] = {}
    for row in rows:
        examples.setdefault(status(row), row)
    lines = [
        f"  {row.variant}: {name}: {row.message}"
        for name, row in list(examples.items())[:_EXAMPLES]
    ]
    opening = f"No configuration is right{place}: {tally(rows)}."
    advice = "Fix the function or the reference, or change the space."
    if all(row.verdict.cause is Cause.BAD_CALL for row in rows):
        advice = _HOW_IT_IS_CALLED
    return "\n".join([f"{opening} {advice}", *lines])


def outcome(search: CaseSearch) -> str:
    """Say in one line how a case has ended."""
    ranking, space = search.ranking, search.region.space
    opening = f"{describe(search.case)}: " if search.case else ""
    if search.ignores_configuration:
        return f"{opening}no winner: {_never_reads(search)}"
    if not ranking.finalists:
        right = sum(row.status is Status.UNTIMED for row in ranking.rows.values())
        if search.is_over and right and not search.stop_reason:
            has_bounds = any("least_us" in row.counts for row in ranking.rows.values())
            order = ", so they are in the order of their bounds, which predict no winner"
            return (
                f"{opening}{right:,} of {len(ranking.rows):,} remain; none is timed"
                + order * has_bounds
            )
        reason = (search.stop_reason or "none is right") if search.is_over else "unfinished"
        return f"{opening}no winner: {reason}"
    winner, ties = ranking.finalists[0], ranking.ties()
    seconds = duration(median_interval(ranking.rows[winner].samples).middle)
    lead = "the other finalists are slower" if ranking.finalists[1:] else "no other is timed"
    if ties:
        lead = f"{len(ties):,} other finalist{'s' * (len(ties) > 1)} cannot be told from it"
        tied = sum(ranking.verdict(point) == "same" for point in ties)
        lead += f" ({tied:,} tied, {len(ties) - tied:,} unresolved)"
    return "; ".join([f"{opening}{space.name(winner)} wins at {seconds}", lead, *doubts(search)])


def doubts(search: CaseSearch) -> list[str]:
    """List the reasons to think that the winner is not right, or has not won fairly."""
    ranking = search.ranking
    timed = [ranking.rows[point].flags for point in ranking.timed()]
    unproven = set(_UNPROVEN)
    # Where all of them work in place, that is what the function is for.
    if not all(any(x.kind == FlagKind.OVERWRITES_INPUT for x in flags) for flags in timed):
        unproven.add(FlagKind.OVERWRITES_INPUT)
    texts = [flag.text for flag in _winners_flags(search) if flag.kind in unproven]
    texts += [flag.text for flags in timed for flag in flags if flag.kind in _MISTIMED][:1]
    texts += [_never_reads(search)] * bool(search.unread)
    return texts + [_MIXED_DTYPES] * ranking.has_mixed_dtypes


def doubts_of_rightness(searches: Sequence[CaseSearch], points: Iterable[Point]) -> list[str]:
    """List, once each, the reasons to think that these configurations may not be right."""
    rows = (each.ranking.rows.get(point) for point in points for each in searches)
    flags = (flag for row in rows if row for flag in row.flags)
    return list(dict.fromkeys(x.text for x in flags if x.kind in (*_UNPROVEN, FlagKind.FINDING)))


def tell_the_report(name: str, searches: Sequence[CaseSearch]) -> None:
    """A wrong or crashing configuration is a failure. One that refuses to run is only a doubt."""
    rows = [row for search in searches for row in search.ranking.rows.values()]
    bad = [row for row in rows if row.status.failed and not _cannot_launch(row)]
    bugs = [row for row in bad if row.status in (Status.WRONG, Status.CRASHED)]
    refusals = [row for row in bad if row.status not in (Status.WRONG, Status.CRASHED)]
    failures = [Remark("configurations", tally(bugs))] * bool(bugs)
    found = [Remark("configurations", tally(refusals))] * bool(refusals)
    flags = [flag for search in searches for flag in _winners_flags(search)]
    found += [Remark("the winner", x.text, x.kind) for x in flags if x.casts_doubt_on_speed]
    # A rival that was mistimed may be the true winner.
    unfair = (*_MISTIMED, FlagKind.BUSY_MACHINE)
    rivals = {
        x.kind: x.text for row in rows for x in row.flags if x.kind in unfair and x not in flags
    }
    found += [Remark("a rival", text, kind) for kind, text in rivals.items()]
    for search in (each for each in searches if not each.ranking.finalists):
        passed = [point for point, row in search.ranking.rows.items() if row.status.passed]
        found += [Remark("configurations", x) for x in doubts_of_rightness([search], passed)]
    lost = [each for each in searches if has_failed(each) or not each.is_over]
    tell_report(
        name,
        checks=sum(row.status is not Status.SKIPPED for row in rows),
        failures=failures + [Remark("the tuning", outcome(search)) for search in lost],
        doubts=found,
    )


def _winners_flags(search: CaseSearch) -> list[Flag]:
    ranking = search.ranking
    return [flag for point in ranking.finalists[:1] for flag in ranking.rows[point].flags]


def _cannot_launch(row: Row) -> bool:
    return row.verdict.cause is Cause.CANNOT_LAUNCH


def _never_reads(search: CaseSearch) -> str:
    return f"the function never reads {' or '.join(map(repr, search.unread))}"


def _place(search: CaseSearch) -> str:
    return f" for {describe(search.case)}" if search.case else ""
