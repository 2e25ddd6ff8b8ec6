"""A workload as loads: the one way from a study file, a seed and a rate to requests."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.limits import MAX_LAUNCH_SECONDS, MAX_RATE, MAX_REQUESTS
from optiserve.config.workload import Pacing, Requests, Workload
from optiserve.records.errors import InputError
from optiserve.records.traffic import Load, Profile, Session
from optiserve.traffic.made_up import MadeUp
from optiserve.traffic.mix import asks_by_class, interleaved, mix_profile
from optiserve.traffic.opening import at_exact_rate, open_at_zero
from optiserve.traffic.source import SPARE, TYPICAL_PACE, Ask, Source
from optiserve.traffic.traces.source import TraceSource


class Traffic:
    """A workload with its files read. Raises `InputError` for one that cannot be used.

    Requests longer than `context` are left out. `model` names the tokenizer that counts a
    dataset's lengths, and `env` is added to the environment in which one is fetched from the Hub.
    """

    def __init__(
        self,
        workload: Workload,
        context: int | None = None,
        model: str | None = None,
        env: Mapping[str, str] = {},
    ) -> None:
        self.context, self.model = context, model
        self._shares = workload.shares
        self._sources = [_source(part, context, model, env) for part in workload.parts]
        self.workload = self._paced(workload)
        """The workload, with any `scale` turned into a rate."""

    @functools.cached_property
    def profile(self) -> Profile:
        profiles = [source.profile for source in self._sources]
        if not self._shares:
            return profiles[0]
        return mix_profile(self._shares, dict(zip(self._shares, profiles, strict=True)))

    def draw(
        self,
        workload: Workload,
        seed: int,
        cache_tokens: int = 0,
        pace: float = TYPICAL_PACE,
    ) -> Load:
        """Return the load of `workload`, which is this traffic's own at some rate or streams."""
        whole = Ask(seed, workload.request_count, workload.rate, cache_tokens, pace)
        supply = replace(whole, requests=whole.requests + self._spare_turns(workload))
        asks = asks_by_class(self._shares, supply) if self._shares else [supply]
        by_class = [
            list(_labelled(at_exact_rate(source.sessions(ask), ask), part))
            for source, part, ask in zip(self._sources, workload.parts, asks, strict=True)
        ]
        sessions = list(itertools.chain(*by_class)) if whole.rate else interleaved(by_class, seed)
        coming, warmup = open_at_zero(sessions, whole)
        requests = min(whole.requests, sum(len(each.turns) for each in coming))
        return Load(tuple(coming), requests, seed, whole.rate, workload.concurrency, tuple(warmup))

    def _spare_turns(self, workload: Workload) -> int:
        """Return the turns to draw beyond the load, so that no stream is left with no session."""
        if workload.concurrency is None or all(part.fixed_lengths for part in workload.parts):
            return 0
        turns = max(source.profile.turns or 1.0 for source in self._sources)
        return min(math.ceil(SPARE * workload.concurrency * (turns - 1)), MAX_REQUESTS)

    def _paced(self, workload: Workload) -> Workload:
        if workload.load.scale is None:
            return workload
        profile = self.profile
        if not profile.rate:
            raise InputError(
                f"The trace {workload.trace} has no rate of its own, since its times are all "
                "equal or its sessions have no common clock.\n"
                "Use `load: {rate: R}`, or `load: capacity`."
            )
        rate = profile.rate * workload.load.scale
        paced = workload.with_value("load", Pacing(rate=min(rate, MAX_RATE) or MAX_RATE))
        if workload.requests is None and profile.requests:
            most = min(profile.requests, MAX_REQUESTS)
            paced = paced.with_value("requests", min(paced.request_count, most))
        if not paced.request_count / MAX_LAUNCH_SECONDS <= rate <= MAX_RATE:
            raise InputError(
                f"Scale {workload.load.scale:g} comes to {rate:.3g} requests/s. The limits are "
                f"{MAX_RATE:,} requests/s and {MAX_LAUNCH_SECONDS:,} s of load.\n"
                "Choose a scale nearer to 1."
            )
        return paced


def load_of(run: BenchmarkRun, seed: int) -> Load:
    """Return the requests of a run that has a workload: as drawn, or else for a cold cache."""
    if run.drawn is not None:
        return run.drawn
    assert run.workload is not None
    traffic = Traffic(run.workload)
    return traffic.draw(traffic.workload, seed)


def _source(
    part: Requests, context: int | None, model: str | None, env: Mapping[str, str]
) -> Source:
    if part.trace is not None:
        return TraceSource(Path(part.trace), context)
    if part.dataset is None:
        return MadeUp(part, None if part.fixed_lengths else context)
    from optiserve.traffic.datasets.source import DatasetSource

    dataset = DatasetSource(part, context, model, env)
    dataset.check()
    return dataset


def _labelled(sessions: list[Session], part: Requests) -> Iterator[Session]:
    """Give the sessions their class, and the adapters in turn."""
    group = getattr(part, "name", None)
    if group is None and not part.adapters:
        return iter(sessions)
    past = sum(each.start < 0 for each in sessions)
    adapters = part.adapters or (None,)
    return (
        each._replace(group=group, adapter=adapters[index % len(adapters)])
        for index, each in enumerate(sessions, -past)
    )
