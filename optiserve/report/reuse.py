"""How much of a run's prompts a prefix cache could hit, and how far that figure can be trusted."""

from dataclasses import dataclass

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.workload import Requests
from optiserve.report.traffic import has_sessions, sources
from optiserve.store.stored import StoredRun


@dataclass(frozen=True)
class Reuse:
    """The reuse of prompt prefixes in one run's traffic."""

    share: float
    """The share of the prompt tokens that a cache of endless size would hit."""
    prompt_tokens: float
    """The length of an average prompt."""
    prefix: int
    """The length of the made-up prefix, if nothing else is shared. Otherwise it is 0."""
    is_ceiling: bool = True
    """Whether no load can hit much more. A stretch of a trace, or a chat template, can."""
    needs_room: bool = False
    """Whether the hits depend on the cache's size. One prefix that all share is never evicted."""
    starts_cold: bool = False
    """Whether streams begin whole sessions, so that a short load has less reuse than `share`."""


def reuse_of(stored: StoredRun, run: BenchmarkRun) -> Reuse | None:
    """Return the reuse in a run's traffic, or None if that is not known."""
    if (workload := run.workload) is None:
        return None
    several = any((part.prefix_groups or 1) > 1 for part in workload.parts)
    if (whole := stored.state.traffic.get(run.name)) is None:
        # Fixed lengths need no profile, and an earlier release stored none for a dataset.
        lengths, prefix = workload.fixed_lengths, workload.shared_prefix_tokens
        return lengths and Reuse(prefix / lengths[0], lengths[0], prefix, needs_room=several)
    if whole.prompt_tokens is None:
        return None
    parts = list(sources(stored, run.name).values())
    talks = any(has_sessions(profile) for _, profile in parts)
    recorded = any((part.trace or part.dataset) and profile.prefix_reuse for part, profile in parts)
    varies = talks or recorded
    return Reuse(
        whole.prefix_reuse or 0.0,
        whole.prompt_tokens.mean,
        prefix=0 if varies else max(part.shared_prefix_tokens for part in workload.parts),
        is_ceiling=not varies and all(map(_has_steady_reuse, workload.parts)),
        needs_room=varies or several,
        starts_cold=talks and workload.concurrency is not None,
    )


def _has_steady_reuse(part: Requests) -> bool:
    """A shared prefix is a greater part of a load that happens to draw short prompts."""
    return not part.dataset and bool(part.fixed_lengths or not part.shared_prefix_tokens)
