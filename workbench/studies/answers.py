"""The parts of the sentences with which a notebook answers its question."""

from collections.abc import Sequence

from workbench.experiment import Results
from workbench.experiment.analysis.health import failures
from workbench.experiment.analysis.tables import markdown_text
from workbench.figures import span
from workbench.triton_support.targets import find_target


def runs_at(results: Results, variant: str, baseline: str, whose: str) -> str:
    """Such as "runs at **2.0× to 3.1×** the speed of torch", with the figures of `plot_speedup`."""
    frame, marks = results._speedup(baseline, None)
    rows = frame[frame["variant"] == variant].dropna(subset="speedup")
    if rows.empty:
        return f"could not be timed beside {whose}"
    doubted = int(((rows["verdict"] == "unresolved") | marks["flagged"][rows.index]).sum())
    where = f" in {doubted} of {len(rows)} cases" * (doubted < len(rows))
    doubt = f" (the timing is in doubt{where})" * bool(doubted)
    return f"runs at **{span(rows['speedup'])}** the speed of {whose}{doubt}"


def card(target: str) -> str:
    """Such as "NVIDIA A10 (sm_86)", since few readers know a target by its code."""
    return f"{find_target(target).card.removesuffix(' 80GB HBM3')} ({target})"


def sectors_moved(first: float, second: float) -> str:
    if first == second:
        return f"Both move the same {first:,.0f} sectors"
    return f"They move {first:,.0f} and {second:,.0f} sectors"


def fastest(results: Results, variants: Sequence[str]) -> str:
    """The one with the highest mean rate, so that a sentence and its chart share one baseline."""
    frame = results.frame[results.frame["variant"].isin(variants)]
    return str(frame.groupby("variant")["gflops"].mean().fillna(0).idxmax())


def what_failed(*all_results: Results) -> str:
    """A sentence that names each variant which has failed, or nothing."""
    found = failed_variants(*all_results)
    return f"**These failed their check: {', '.join(found)}.** " * bool(found)


def failed_variants(*all_results: Results) -> list[str]:
    """Each with its experiment and how it failed, in Markdown."""
    return [
        markdown_text(f'"{variant}" ({results.name}: {words})')
        for results in all_results
        for variant, words in failures(results._rows).items()
    ]
