"""What to say of settings where the fitted simulator chose the trials, which are then few."""

from collections.abc import Iterator, Sequence

from optiserve.records.notices import StopReason, VerdictNote
from optiserve.records.verdict import Verdict
from optiserve.report.comparison import chosen_changes
from optiserve.report.finding import Finding
from optiserve.report.notices import describe
from optiserve.report.wording import listing
from optiserve.store.stored import StoredRun


def was_guided(stored: StoredRun) -> bool:
    return stored.config.is_guided and any(result.estimates for result in stored.searched)


def expects_no_gain(stored: StoredRun) -> bool:
    """Return whether the search ended because no candidate was likely to beat its best trial."""
    end, notices = stored.state.search_end, stored.state.shown_verdict.notices
    # What the search expected under its own SLO says nothing of another.
    is_other_slo = any(each.kind is VerdictNote.CAPACITY_ESTIMATED for each in notices)
    return end is not None and end.reason.kind is StopReason.NOTHING_TO_GAIN and not is_other_slo


def settled_otherwise(stored: StoredRun, unclear: Sequence[str]) -> dict[Finding, list[str]]:
    """Return findings on the `unclear` settings that need no more trials, each with its names."""
    return dict(_findings(stored, list(unclear))) if was_guided(stored) else {}


def _findings(stored: StoredRun, unclear: list[str]) -> Iterator[tuple[Finding, list[str]]]:
    verdict, end = stored.state.shown_verdict, stored.state.search_end
    changes = list(chosen_changes(stored))
    if verdict.outcome == "better" and (own := [name for name in changes if name in unclear]):
        yield _credit(verdict, changes, own), own
    others = [name for name in unclear if name not in changes]
    if others and end and expects_no_gain(stored):
        tried = {name for r in stored.searched for name in r.candidate.params | r.candidate.env}
        untried = [name for name in others if name not in tried]
        finding = Finding(
            "undecided",
            f"No further gain is expected from {listing(others)}",
            f"The search ended because {describe(end.reason)}. That is an estimate"
            + (f": no trial changed {listing(untried)}." if untried else ", from few trials."),
            "Leave that as in the baseline. A study that names `trials` launches more candidates.",
        )
        yield finding, others


def _credit(verdict: Verdict, changes: list[str], unclear: list[str]) -> Finding:
    """Return what the reruns say of the `unclear` ones among a proven winner's `changes`."""
    gain = "" if verdict.gain is None else f" by {verdict.gain:.1%}"
    if unclear == changes:
        return Finding(
            "mattered",
            f"{listing(changes)}{' together' if len(changes) > 1 else ''} mattered",
            f"Trial {verdict.winner} changes nothing else, and beat the baseline{gain} in the "
            "reruns.",
            "Pin that in the deployment, and tune it again when the traffic changes.",
        )
    return Finding(
        "undecided",
        f"{listing(unclear)} {'are' if len(unclear) > 1 else 'is'} part of the winning change",
        f"Trial {verdict.winner} changes {listing(changes)} together, and beat the baseline{gain} "
        "in the reruns. The trials do not say how much of that each one brings.",
        "Deploy them together, as they were rerun.",
    )
