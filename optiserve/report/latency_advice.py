"""What to try at the latency wall, short of what the study has already tried in vain."""

from optiserve.config.dimension import is_number
from optiserve.report.comparison import Arm
from optiserve.report.server_load import ServerLoad
from optiserve.report.traffic import sources
from optiserve.scoring.weak_spot import WeakSpot
from optiserve.store.stored import StoredRun
from optiserve.store.tuned import tuned_values

_BUDGET, _THRESHOLD = "max-num-batched-tokens", "long-prefill-token-threshold"
_MUCH_LONGER = 4
"""A class's prompts hold up another's if they are so many times as long on average."""
_FASTER_STEPS = "try tensor-parallel-size, quantized weights or speculative decoding."


def latency_advice(
    stored: StoredRun, arm: Arm, run: str, load: ServerLoad, spot: WeakSpot | None
) -> str:
    """Return the next step for an arm that gave way at `spot`, or with None only queued."""
    if load.max_running_binds and not (spot and spot.limit == "tpot"):
        return "Requests queue behind max-num-seqs while the cache has room: raise it."
    if not spot or spot.limit != "ttft":
        if _was_no_better(stored, arm, higher=False):
            return f"A lower {_BUDGET} scored no better. For a shorter step, {_FASTER_STEPS}"
        return (
            f"Shorten the step: lower {_BUDGET} or max-num-seqs. "
            f"If one request alone is too slow, {_FASTER_STEPS}"
        )
    if not arm.settings.get(_THRESHOLD) and (longer := _longer_class(stored, run, spot.group)):
        return f"Set {_THRESHOLD}, so that its prompts can pass the long ones of {longer}."
    if _was_no_better(stored, arm, higher=True):
        return (
            f"A higher {_BUDGET} scored no better. "
            "To read prompts sooner, try tensor-parallel-size or quantized weights."
        )
    return f"Raise {_BUDGET}, so that a prompt is read in fewer steps."


def _was_no_better(stored: StoredRun, arm: Arm, higher: bool) -> bool:
    """Return whether budgets on that side of the arm's own were measured, and none beat the arm."""
    own, score = arm.settings.get(_BUDGET) or stored.state.effective.get(_BUDGET), arm.result.score
    if not is_number(own) or score is None:
        return False
    beyond = [
        result
        for result in stored.searched
        for tuned in [tuned_values(stored.config, stored.state.effective, result.trial)]
        if result.metrics and is_number(budget := tuned.params.get(_BUDGET))
        if (budget > own if higher else budget < own)
    ]
    if (verdict := stored.state.verdict) and verdict.winner == arm.result.number:
        return bool(beyond)  # The reruns may have overruled a higher score in the search.
    sign = 1 if stored.config.objectives[0].maximize else -1
    return bool(beyond) and all(r.score is None or sign * r.score <= sign * score for r in beyond)


def _longer_class(stored: StoredRun, run: str, group: str | None) -> str | None:
    """Return the class with the longest prompts, if they are much longer than this class's."""
    means = {
        name: profile.prompt_tokens.mean
        for name, (_, profile) in sources(stored, run).items()
        if profile.prompt_tokens
    }
    if group not in means:
        return None
    longest = max(means, key=means.__getitem__)
    return longest if means[longest] >= _MUCH_LONGER * means[group] else None
