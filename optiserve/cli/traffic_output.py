"""How `optiserve traffic` prints a description."""

import json
from typing import Any

from optiserve.records.traffic import Profile, Spread


def print_json(profile: Profile) -> None:
    print(json.dumps(_figures(profile), indent=2))


def _figures(profile: Profile) -> dict[str, Any]:
    return {
        "kind": profile.kind,
        "requests": profile.requests,
        "skipped": sum(profile.skipped.values()),
        "reasons": profile.skipped,
        "rate": profile.rate,
        "arrival_cv": profile.arrival_cv,
        "prefix_reuse": profile.prefix_reuse,
        "sessions": profile.sessions,
        "prompt_tokens": _lengths(profile.prompt_tokens),
        "output_tokens": _lengths(profile.output_tokens),
        "notes": profile.notes,
    }


def _lengths(spread: Spread | None) -> dict[str, float | None] | None:
    return spread and {key: getattr(spread, key) for key in ("mean", "p50", "p95", "p99", "max")}
