"""What to say of settings where the fitted simulator chose the trials, which are then few."""

from collections.abc import Iterator, Sequence

from optiserve.records.notices import StopReason, VerdictNote
from optiserve.report.finding import Finding
from optiserve.report.notices import describe
from optiserve.report.wording import listing
from optiserve.store.stored import StoredRun


def was_guided(stored: StoredRun) -> bool:
    return stored.config.is_guided and any(result.estimates for result in stored.searched)


def settled_otherwise(stored: StoredRun, unclear: Sequence[str]) -> dict[Finding, list[str]]:
    """Return findings on the `unclear` settings that need no more trials, each with its names."""
    return dict(_findings(stored, list(unclear))) if was_guided(stored) else {}


def _findings(stored: StoredRun, unclear: list[str]) -> Iterator[tuple[Finding, list[str]]]:
    verdict, end = stored.state.shown_verdict, stored.state.search_end
    winners = (r.candidate for r in stored.searched if r.number == verdict.winner)
    changes = [name for each in winners for name in each.params | each.env]
    if verdict.outcome == "better" and changes and set(changes) <= set(unclear):
        together = " together" if len(changes) > 1 else ""
        gain = "" if verdict.gain is None else f" by {verdict.gain:.1%}"
        finding = Finding(
            "mattered",
            f"{listing(changes)}{together} mattered",
            f"Trial {verdict.winner} changes nothing else, and beat the baseline{gain} in the "
            "reruns.",
            "Pin that in the deployment, and tune it again when the traffic changes.",
        )
        yield finding, changes
        unclear = [name for name in unclear if name not in changes]
    # What the search expected under its own SLO says nothing of another.
    is_other_slo = any(each.kind is VerdictNote.CAPACITY_ESTIMATED for each in verdict.notices)
    if unclear and end and end.reason.kind is StopReason.NOTHING_TO_GAIN and not is_other_slo:
        tried = {name for r in stored.searched for name in r.candidate.params | r.candidate.env}
        untried = [name for name in unclear if name not in tried]
        finding = Finding(
            "undecided",
            f"No further gain is expected from {listing(unclear)}",
            f"The search ended because {describe(end.reason)}. That is an estimate"
            + (f": no trial changed {listing(untried)}." if untried else ", from few trials."),
            "Nothing needs to be done. A study that names `trials` launches more candidates.",
        )
        yield finding, unclear
