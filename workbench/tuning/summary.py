"""Say in words how each case's contest has ended."""

from collections import Counter
from collections.abc import Iterable, Sequence

from workbench.experiment.analysis.tables import duration
from workbench.experiment.analysis.verdicts import median_interval
from workbench.experiment.cases import describe
from workbench.experiment.records import Row
from workbench.notebook_host import tell_report
from workbench.tuning.contest import Contest
from workbench.tuning.standings import PASSED
from workbench.verdict import Cause, Flag, FlagKind

CANNOT_LAUNCH = "cannot_launch"
_MIXED_DTYPES = "the configurations return different dtypes, and a narrower one has an easier gate"
_UNPROVEN = (FlagKind.WEAK_GATE, FlagKind.LEFT_A_THREAD, FlagKind.BROKEN_EXPECTATION)
_MISTIMED = (FlagKind.RAN_EAGERLY, FlagKind.RECOMPILES)  # These matter on a loser too.
_HOW_IT_IS_CALLED = (
    "It is called as function(*inputs, **config). Wrap a factory, as in lambda x, **config: "
    "factory(**config)(x). Where it launches an autotuned kernel, pass that kernel as the space=."
)
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 400


def status(row: Row) -> str:
    """A configuration that is too large for its GPU is no bug, so it is told from those."""
    return CANNOT_LAUNCH if row.verdict.cause is Cause.CANNOT_LAUNCH else row.status.value


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(map(status, rows))
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def has_a_right_one(contest: Contest) -> bool:
    return any(row.status in PASSED for row in contest.standings.rows.values())


def ran_alike(contest: Contest) -> bool:
    """Whether the emulator has seen several configurations, and no difference among them."""
    first, *others = contest.standings.rows.values()
    alike = (row.status == "untimed" and row.counts == first.counts for row in (first, *others))
    return bool(others) and all(alike)


def is_skipped(contest: Contest) -> bool:
    return contest.is_over and all(x.status == "skipped" for x in contest.standings.rows.values())


def has_failed(contest: Contest) -> bool:
    """Whether it ended with nothing to show, though its case was not skipped."""
    has_nothing = bool(contest.halt) or not has_a_right_one(contest)
    return contest.is_over and has_nothing and not is_skipped(contest)


def why_no_winner(contest: Contest) -> str:
    rows, place = list(contest.standings.rows.values()), _place(contest)
    if not contest.is_over:
        return (
            f"The tuning{place} was stopped before its final, so no winner is proven; run it "
            "again, which with store= does only the rest."
        )
    if contest.halt:
        return f"The tuning{place} could not go on: {contest.halt}"
    if untimed := next((row for row in rows if row.status == "untimed"), None):
        return (
            f"No configuration was timed{place}: each {untimed.message}, whose time says nothing "
            "of a GPU's. triton_configs() gives those that are right and can launch; tune among "
            "them on the GPU, without target=."
        )
    examples: dict[str, Row] = {}
    for row in rows:
        examples.setdefault(status(row), row)
    lines = [
        f"  {row.variant}: {name}: {row.message[:_EXAMPLE_CHARACTERS]}"
        for name, row in list(examples.items())[:_EXAMPLES]
    ]
    opening = f"No configuration is right{place}: {tally(rows)}."
    advice = "Mend the function or the reference, or change the space."
    if all(row.verdict.cause is Cause.BAD_CALL for row in rows):
        advice = _HOW_IT_IS_CALLED
    return "\n".join([f"{opening} {advice}", *lines])


def outcome(contest: Contest) -> str:
    """A line for one case."""
    standings, space = contest.standings, contest.region.space
    opening = f"{describe(contest.case)}: " if contest.case else ""
    if not standings.finalists:
        right = sum(row.status == "untimed" for row in standings.rows.values())
        if contest.is_over and right and not contest.halt:
            return f"{opening}{right:,} of {len(standings.rows):,} remain; none is timed"
        reason = (contest.halt or "none is right") if contest.is_over else "unfinished"
        return f"{opening}no winner: {reason}"
    winner, ties = standings.finalists[0], standings.ties()
    seconds = duration(median_interval(standings.rows[winner].samples).middle)
    rivals = len(standings.ranking()) - 1
    lead = "the others are slower" if rivals else "no other is timed"
    if ties:
        lead = f"{len(ties):,} other{'s' * (len(ties) > 1)} cannot be told from it"
    return "; ".join([f"{opening}{space.name(winner)} wins at {seconds}", lead, *doubts(contest)])


def doubts(contest: Contest) -> list[str]:
    """Reasons to think that the winner is not right, or has not won fairly."""
    standings = contest.standings
    timed = [standings.rows[point].flags for point in standings.ranking()]
    unproven = set(_UNPROVEN)
    # Where all of them work in place, that is what the function is for.
    if not all(any(x.kind == FlagKind.OVERWRITES_INPUT for x in flags) for flags in timed):
        unproven.add(FlagKind.OVERWRITES_INPUT)
    texts = [flag.text for flag in _winners_flags(contest) if flag.kind in unproven]
    texts += [flag.text for flags in timed for flag in flags if flag.kind in _MISTIMED][:1]
    return texts + [_MIXED_DTYPES] * standings.has_mixed_dtypes


def tell_the_report(name: str, contests: Sequence[Contest]) -> None:
    """A configuration that fails is a doubt there. A case that has no right one is a failure."""
    rows = [row for contest in contests for row in contest.standings.rows.values()]
    bugs = [row for row in rows if status(row) not in (*PASSED, "skipped", CANNOT_LAUNCH)]
    found = [["configurations", "failures", tally(bugs)]] if bugs else []
    flags = [flag for contest in contests for flag in _winners_flags(contest)]
    found += [["the winner", x.kind, x.text] for x in flags if x.casts_doubt_on_speed]
    lost = [each for each in contests if has_failed(each) or not each.is_over]
    tell_report(
        experiment=name,
        rows=sum(row.status != "skipped" for row in rows),
        failures=[["the tuning", "failed", outcome(contest)] for contest in lost],
        doubts=found,
    )


def _winners_flags(contest: Contest) -> list[Flag]:
    standings = contest.standings
    return [flag for point in standings.finalists[:1] for flag in standings.rows[point].flags]


def _place(contest: Contest) -> str:
    return f" for {describe(contest.case)}" if contest.case else ""
