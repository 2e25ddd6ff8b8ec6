"""A study's traffic in words, from the profile that its run stored."""

from collections.abc import Iterator
from dataclasses import dataclass

from optiserve.config.distribution import Distribution
from optiserve.config.workload import Requests
from optiserve.records.traffic import Profile, Spread
from optiserve.report.facts import run_suffix, workload_of
from optiserve.report.wording import count, duration, number, percent
from optiserve.store.stored import StoredRun

_POISSON = (0.9, 1.1)
"""Gaps that deviate by so many times their mean are as good as those of Poisson arrivals."""


@dataclass(frozen=True)
class TrafficCard:
    """One source of requests: a whole workload, or one class of a mix."""

    title: str
    facts: list[tuple[str, str]]
    notes: list[str]


def sources(stored: StoredRun, run: str) -> dict[str | None, tuple[Requests, Profile]]:
    """Return what a run sent by class, or under None with no mix, if it stored a profile."""
    workload, profile = workload_of(stored.config, run), stored.state.traffic.get(run)
    if workload is None or profile is None:
        return {}
    if not workload.mix:
        return {None: (workload, profile)}
    known = profile.classes
    return {each.name: (each, known[each.name]) for each in workload.mix if each.name in known}


def has_sessions(profile: Profile) -> bool:
    return (profile.turns or 1) > 1


def is_one_length(spread: Spread) -> bool:
    return spread.mean == spread.max


def arrivals_text(cv: float) -> str:
    """Return how arrivals whose gaps have this coefficient of variation compare with Poisson's."""
    if cv == 1:
        return "Poisson"
    kind = f"{'burstier' if cv > 1 else 'steadier'} than"
    kind = "like" if _POISSON[0] <= cv <= _POISSON[1] else kind
    return f"{kind} Poisson, with gaps that deviate by {cv:.2f} times their mean"


def traffic_cards(stored: StoredRun) -> Iterator[TrafficCard]:
    for run in stored.config.benchmark.runs:
        if run.workload is None:
            continue
        for name, (part, profile) in sources(stored, run.name).items():
            title = profile.kind[:1].upper() + profile.kind[1:]
            if name is not None:
                share = percent(run.workload.shares[name])
                title = f"{name}: {profile.kind}, {share} of the requests"
            facts = [*_origin(part, profile), *_lengths(part, profile), *_sharing(part, profile)]
            facts += _timing(part, profile, paced=run.workload.concurrency is None)
            title += run_suffix(stored.config, run.name, ", in ")
            yield TrafficCard(title, facts, profile.notes)


def _origin(part: Requests, profile: Profile) -> Iterator[tuple[str, str]]:
    if path := part.trace or part.dataset:
        yield "from", path
    if profile.requests is not None:
        yield "used", count(profile.requests, "request")
        reasons = [f"{rows:,} {reason}" for reason, rows in profile.skipped.items()]
        yield "rows skipped", "; ".join(reasons) or "none"


def _lengths(part: Requests, profile: Profile) -> Iterator[tuple[str, str]]:
    prompts = "prompts with history" if has_sessions(profile) and not part.trace else "prompts"
    for label, spread in ((prompts, profile.prompt_tokens), ("answers", profile.output_tokens)):
        if spread is None:
            continue
        if is_one_length(spread):
            yield label, f"always {count(round(spread.mean), 'token')}"
            continue
        figures = {"median": spread.p50, "mean": spread.mean, "p95": spread.p95, "p99": spread.p99}
        # The longest of some draws from a distribution is only chance.
        if spread.max is not None and (part.trace or part.dataset):
            figures["longest"] = spread.max
        shown = (f"{name}\N{NO-BREAK SPACE}{value:,.0f}" for name, value in figures.items())
        yield label, f"{', '.join(shown)} tokens"


def _sharing(part: Requests, profile: Profile) -> Iterator[tuple[str, str]]:
    if has_sessions(profile):
        known = "" if profile.sessions is None else f"{profile.sessions:,}, with "
        yield "sessions", f"{known}{profile.turns:,.1f} turns on average"
    if pause := part.think_time:
        yield "think time", _pause(pause)
    if part.shared_prefix_tokens:
        groups, tokens = part.prefix_groups or 1, count(part.shared_prefix_tokens, "token")
        yield "shared prefix", tokens + (f", one of {groups:,}" if groups > 1 else "")
    if profile.prefix_reuse:
        reuse = percent(profile.prefix_reuse)
        yield "prefix reuse", f"{reuse} of the prompt tokens would hit a cache of endless size"


def _timing(part: Requests, profile: Profile, paced: bool) -> Iterator[tuple[str, str]]:
    if profile.rate:
        over = f" over {duration(profile.seconds)}" if profile.seconds else ""
        yield "recorded rate", f"{number(profile.rate)} req/s{over}"
    if paced and (cv := profile.arrival_cv) is not None:
        label = "session starts" if has_sessions(profile) and not part.trace else "arrivals"
        yield label, arrivals_text(cv)


def _pause(pause: float | Distribution) -> str:
    if not isinstance(pause, Distribution):
        return f"{pause:g} s"
    given = pause.model_dump(exclude_none=True)
    return ", ".join(f"{name} {seconds:g} s" for name, seconds in given.items())
