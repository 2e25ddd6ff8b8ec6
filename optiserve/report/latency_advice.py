"""What to try at the latency wall, short of what the study has already tried in vain."""

from optiserve.config.dimension import is_number
from optiserve.records.candidate import FlagValue
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Arm, chosen_trial
from optiserve.report.guided import expects_no_gain
from optiserve.report.server_load import ServerLoad
from optiserve.report.traffic import sources
from optiserve.scoring.weak_spot import WeakSpot
from optiserve.store.stored import StoredRun

_BUDGET, _THRESHOLD = "max-num-batched-tokens", "long-prefill-token-threshold"
_SEATS = "max-num-seqs"
_MUCH_LONGER = 4
"""A class's prompts hold up another's if they are so many times as long on average."""
_FASTER_PROMPTS = {
    "tensor-parallel-size": "tensor-parallel-size",
    "quantization": "quantized weights",
}
_FASTER_STEPS = _FASTER_PROMPTS | {"speculative-config": "speculative decoding"}
"""Both give the ways to speed that lie outside the scheduler, in words, by their flags."""


def latency_advice(
    stored: StoredRun, arm: Arm, run: str, load: ServerLoad, spot: WeakSpot | None
) -> str:
    """Return the next step for an arm that gave way at `spot`, or with None only queued."""
    if load.max_running_binds and not (spot and spot.limit == "tpot"):
        if in_vain := _in_vain(stored, arm, _SEATS, higher=True):
            return f"{in_vain} To shorten the queue, {_untried(stored, _FASTER_STEPS)}"
        return f"Requests queue behind {_SEATS} while the cache has room: raise it."
    if not spot or spot.limit != "ttft":
        faster = _untried(stored, _FASTER_STEPS)
        if in_vain := _in_vain(stored, arm, _BUDGET, higher=False):
            return f"{in_vain} For a shorter step, {faster}"
        seats = "" if _in_vain(stored, arm, _SEATS, higher=False) else f" or {_SEATS}"
        return (
            f"Shorten the step: lower {_BUDGET}{seats}. If one request alone is too slow, {faster}"
        )
    if not arm.settings.get(_THRESHOLD) and (longer := _longer_class(stored, run, spot.group)):
        return f"Set {_THRESHOLD}, so that its prompts can pass the long ones of {longer}."
    if in_vain := _in_vain(stored, arm, _BUDGET, higher=True):
        return f"{in_vain} To read prompts sooner, {_untried(stored, _FASTER_PROMPTS)}"
    return f"Raise {_BUDGET}, so that a prompt is read in fewer steps."


def _untried(stored: StoredRun, ways: dict[str, str]) -> str:
    """Return the end of a sentence that advises those `ways` which the search did not cover."""
    covered = {flag for r in stored.searched if r.metrics for flag in r.candidate.params}
    covered.update(stored.config.tune if expects_no_gain(stored) else ())
    *others, last = [way for flag, way in ways.items() if flag not in covered] or ["a faster GPU"]
    return f"try {', '.join(others)} or {last}." if others else f"try {last}."


def _in_vain(stored: StoredRun, arm: Arm, flag: str, higher: bool) -> str | None:
    """Say that values on that side of the arm's own were tried or simulated to no gain, if so."""
    own = _value(stored, arm.result, flag)
    if not is_number(own):
        return None

    def is_beyond(value: FlagValue) -> bool:
        return is_number(value) and (value > own if higher else value < own)

    move = f"{'higher' if higher else 'lower'} {flag}"
    beyond = [r for r in stored.searched if r.metrics and is_beyond(_value(stored, r, flag))]
    if beyond:
        return f"A {move} scored no better." if _beats(stored, arm.result, beyond) else None
    dimension = stored.config.tune.get(flag)
    if dimension and expects_no_gain(stored) and chosen_trial(stored) is arm.result:
        ends = dimension.value(0), dimension.value(dimension.size - 1)
        if any(map(is_beyond, dimension.values or ends)):
            return f"The fitted simulator expects no gain from a {move}."
    return None


def _value(stored: StoredRun, result: TrialResult, flag: str) -> FlagValue:
    settings = stored.config.launch(result.candidate).settings
    return settings.get(flag) or stored.state.effective.get(flag)


def _beats(stored: StoredRun, result: TrialResult, others: list[TrialResult]) -> bool:
    """Return whether a trial has a score, and none of the others did better."""
    if (score := result.score) is None:
        return False
    if (verdict := stored.state.verdict) and verdict.winner == result.number:
        return True  # The reruns may have overruled a higher score in the search.
    sign = 1 if stored.config.objectives[0].maximize else -1
    return all(r.score is None or sign * r.score <= sign * score for r in others)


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
