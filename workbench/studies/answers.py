"""The parts of the sentences with which a notebook answers its question."""

from collections.abc import Sequence

from workbench.experiment import Results
from workbench.experiment.analysis.health import failures
from workbench.experiment.analysis.tables import markdown_text
from workbench.figures import span


def runs_at(results: Results, variant: str, baseline: str, whose: str) -> str:
    """Such as "runs at **2.0× to 3.1×** the speed of torch", with the figures of `plot_speedup`."""
    frame = results.speedup(baseline)
    rows = frame[frame["variant"] == variant].dropna(subset="speedup")
    if rows.empty:
        return f"could not be timed beside {whose}"
    unresolved = int((rows["verdict"] == "unresolved").sum())
    doubt = f" (unresolved in {unresolved} of {len(rows)})" * bool(unresolved)
    return f"runs at **{span(rows['speedup'])}** the speed of {whose}{doubt}"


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
