"""The plan for some settings once the suggestions that make them fit are added."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from optiserve.plan.fit import Plan
from optiserve.plan.planner import Planner
from optiserve.plan.resolve import TEXT_ONLY, Suggestion, resolve_settings
from optiserve.records.candidate import FlagValue, Settings

_SIZING = ("max-model-len", "gpu-memory-utilization", "max-num-seqs")


@dataclass(frozen=True)
class Assessment:
    """The planner's answer for some settings, with the changes that it suggests."""

    plan: Plan
    needed: dict[str, FlagValue]
    """The suggestions that `plan` counts on. The others are left to the user's choice."""
    suggestions: list[Suggestion]
    settings: dict[str, FlagValue]
    """The user's own settings, every suggestion, and vLLM's defaults."""


def assess(planner: Planner, settings: Settings, env: Mapping[str, str]) -> Assessment:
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
    resolved = planner.effective(given | needed, env) | suggested | given
    return Assessment(plan, needed, suggestions, resolved)
