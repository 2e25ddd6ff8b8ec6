"""What `optiserve plan` answers: the fit, the settings to start from, and the expected speed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from optiserve.plan import rules
from optiserve.plan.fit import Plan
from optiserve.plan.planner import Planner
from optiserve.plan.resolve import TEXT_ONLY, Suggestion, resolve_settings
from optiserve.plan.speed import Lengths, Prediction, predict
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import FlagValue, Settings

_SIZING = ("max-model-len", "gpu-memory-utilization", "max-num-seqs")


@dataclass(frozen=True)
class Traffic:
    """A closed loop of like requests."""

    lengths: Lengths
    concurrency: int


@dataclass(frozen=True)
class Assessment:
    plan: Plan
    needed: dict[str, FlagValue]
    """The suggestions that `plan` counts on. The others are left to the user's choice."""
    suggestions: list[Suggestion]
    settings: dict[str, FlagValue]
    """The user's own, every suggestion, and vLLM's defaults."""
    prediction: Prediction | None


def assess(
    planner: Planner, settings: Settings, env: Mapping[str, str], traffic: Traffic | None = None
) -> Assessment:
    """Plan `settings`, with what they leave unset resolved so that they fit if they can."""
    given = {flag: value for flag, value in settings.items() if value is not None}
    suggestions = resolve_settings(planner, given, env)
    suggested = {each.flag: each.value for each in suggestions}
    needed = {flag: value for flag, value in suggested.items() if flag in _SIZING}
    plan = planner.fit(given | needed, env)
    if plan.fits is False and TEXT_ONLY in suggested:
        needed[TEXT_ONLY] = True
        plan = planner.fit(given | needed, env)
    if plan.fits and needed:
        added = ", ".join(f"{flag} {str(value).lower()}" for flag, value in needed.items())
        plan = replace(plan, reason=f"{plan.reason} That is with {added} added.")
    if traffic and plan.fits is not False:
        lengths = traffic.lengths
        if reason := rules.too_long(lengths.prompt, lengths.output, plan.max_model_len):
            plan = replace(plan, fits=False, sure=True, reason=reason)
    resolved = planner.effective(given | needed, env) | suggested | given
    return Assessment(plan, needed, suggestions, resolved, _prediction(planner, plan, traffic))


def _prediction(planner: Planner, plan: Plan, traffic: Traffic | None) -> Prediction | None:
    card = planner.hardware.card
    hopeless = plan.fits is None or (plan.sure and not plan.fits)
    if traffic is None or card is None or not card.catalogued or hopeless:
        return None
    step = StepTime(planner.shape, card, plan.args)
    return predict(step, traffic.lengths, traffic.concurrency, plan.kv_cache_tokens or None)
