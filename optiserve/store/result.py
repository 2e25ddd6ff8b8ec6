"""`result.json`: the summary of a run that other programs read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydantic_core import to_json

from optiserve.flags.parallelism import gpus_needed
from optiserve.records.candidate import Candidate, FlagValue
from optiserve.records.notices import (
    Describe,
)
from optiserve.records.run import RunState
from optiserve.records.trial import Trial, TrialResult
from optiserve.store.files import DamagedFile, read_record
from optiserve.store.layout import Layout
from optiserve.store.tables import class_row

RESULT_VERSION = 1
"""The version of this summary's fields, which is apart from that of the run's own records."""


@dataclass(frozen=True)
class _ListedTrial:
    number: int
    round: int | None
    params: dict[str, FlagValue]
    env: dict[str, str]


@dataclass(frozen=True)
class _Listing:
    baseline: _ListedTrial | None
    trials: list[_ListedTrial]
    finalists: list[_ListedTrial]


def result_json(
    state: RunState,
    searched: Sequence[TrialResult],
    reruns: Sequence[TrialResult],
    describe: Describe,
) -> bytes:
    by_number = sorted(searched, key=lambda result: result.number)
    summary = {
        "format_version": RESULT_VERSION,
        "name": state.name,
        "status": state.status,
        "engine": state.engine,
        "objective": state.objective,
        "versions": state.versions,
        "started_at": state.started_at,
        "seconds": state.seconds,
        "gpu_seconds": gpu_seconds(state, [*searched, *reruns]),
        "stop_reason": describe(state.search_end.reason) if state.search_end else None,
        "baseline": next((_entry(r, describe) for r in by_number if r.trial.is_baseline), None),
        "trials": [
            _entry(result, describe) for result in by_number if not result.trial.is_baseline
        ],
        "finalists": [_entry(result, describe) for result in reruns],
        "verdict": asdict(state.shown_verdict.worded(describe)),
    }
    return to_json(summary, indent=1, inf_nan_mode="null")


def gpu_seconds(state: RunState, results: Sequence[TrialResult]) -> float:
    """Return the seconds of these launches, each times the GPUs that its server had."""
    return sum(
        each.seconds * gpus_needed(state.effective | each.candidate.params) for each in results
    )


def trials_in_result(layout: Layout) -> list[Trial] | None:
    """Return the trials and reruns that `result.json` lists, or None if it cannot be read."""
    try:
        listing = read_record(layout.result, _Listing)
    except DamagedFile:
        return None
    entries = filter(None, [listing.baseline, *listing.trials, *listing.finalists])
    return [Trial(each.number, Candidate(each.params, each.env), each.round) for each in entries]


def _entry(result: TrialResult, describe: Describe) -> dict[str, Any]:
    return {
        "number": result.number,
        "round": result.trial.round,
        "params": result.candidate.params,
        "env": result.candidate.env,
        "state": result.state,
        "reason": str(result.failure) if result.failure else None,
        "score": result.score,
        "scores": result.scores,
        "values": result.values,
        "capacity": result.capacity,
        "worker": result.worker,
        "devices": result.devices,
        "kv_cache_tokens": result.server.kv_cache_tokens if result.server else None,
        "predicted_kv_cache_tokens": result.predicted_kv_tokens,
        "started": result.started,
        "seconds": result.seconds,
        "warnings": [describe(warning) for warning in result.warnings],
        **_mix(result),
    }


def _mix(result: TrialResult) -> dict[str, Any]:
    """Return the fields that only a launch that was sent a mix has, each by benchmark run."""
    if not any(level.metrics.classes for repeat in result.repeats for level in repeat.levels):
        return {}
    classes = {
        run: {name: class_row(own) for name, own in metrics.classes.items()}
        for run, metrics in result.metrics.items()
        if metrics.classes
    }
    return {"classes": classes, "gives_way": result.gives_way}
