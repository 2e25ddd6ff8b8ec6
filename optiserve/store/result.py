"""`result.json`: the summary of a run that other programs read."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from optiserve.records.run import RunState
from optiserve.records.trial import TrialResult


def result_json(
    state: RunState, searched: Sequence[TrialResult], reruns: Sequence[TrialResult]
) -> bytes:
    by_number = sorted(searched, key=lambda result: result.number)
    summary = {
        "format_version": state.format_version,
        "name": state.name,
        "status": state.status,
        "engine": state.engine,
        "objective": state.objective,
        "versions": state.versions,
        "started_at": state.started_at,
        "seconds": state.seconds,
        "stop_reason": state.search_end.reason if state.search_end else None,
        "baseline": next((_entry(r) for r in by_number if r.trial.is_baseline), None),
        "trials": [_entry(result) for result in by_number if not result.trial.is_baseline],
        "finalists": [_entry(result) for result in reruns],
        "verdict": asdict(state.shown_verdict),
    }
    return to_json(summary, indent=1, inf_nan_mode="null")


def _entry(result: TrialResult) -> dict[str, Any]:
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
        "warnings": result.warnings,
    }
