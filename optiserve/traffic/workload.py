"""A workload as loads: the one way from a study file, a seed and a rate to requests."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.workload import Pacing, Requests, Workload
from optiserve.records.errors import InputError
from optiserve.records.traffic import Load, Profile, Session
from optiserve.traffic.made_up import MadeUp
from optiserve.traffic.opening import at_exact_rate, open_at_zero
from optiserve.traffic.source import TYPICAL_PACE, Ask, Source


class Traffic:
    """A workload with its files read. Raises `InputError` for one that cannot be used.

    Requests longer than `context` are left out. `model` names the tokenizer that counts a
    dataset's lengths.
    """

    def __init__(
        self, workload: Workload, context: int | None = None, model: str | None = None
    ) -> None:
        self._sources = [_source(part, context, model) for part in workload.parts]
        self.workload = self._paced(workload)
        """The workload, with any `scale` turned into a rate."""

    @property
    def profile(self) -> Profile:
        return self._sources[0].profile

    def draw(
        self,
        workload: Workload,
        seed: int,
        cache_tokens: int = 0,
        pace: float = TYPICAL_PACE,
    ) -> Load:
        """Return the load of `workload`, which is this traffic's own at some rate or streams."""
        whole = Ask(seed, workload.request_count, workload.rate, cache_tokens, pace)
        by_class = [
            list(_labelled(at_exact_rate(source.sessions(ask), ask), part))
            for source, part, ask in zip(
                self._sources, workload.parts, _asks(workload, whole), strict=True
            )
        ]
        sessions = list(itertools.chain(*by_class)) if whole.rate else _interleaved(by_class, seed)
        coming, warmup = open_at_zero(sessions, whole)
        requests = min(whole.requests, sum(len(each.turns) for each in coming))
        return Load(tuple(coming), requests, seed, whole.rate, workload.concurrency, tuple(warmup))

    def _paced(self, workload: Workload) -> Workload:
        if workload.load.scale is None:
            return workload
        profile = self.profile
        if not profile.rate:
            raise InputError(
                f"The trace {workload.trace} has no rate of its own to scale.\n"
                "Use `load: {rate: R}`, or `load: capacity`."
            )
        paced = workload.with_value("load", Pacing(rate=profile.rate * workload.load.scale))
        if workload.requests is None and profile.requests:
            return paced.with_value("requests", min(paced.request_count, profile.requests))
        return paced


def load_of(run: BenchmarkRun, seed: int) -> Load:
    """Return the requests of a run that has a workload: as drawn, or else for a cold cache."""
    if run.drawn is not None:
        return run.drawn
    assert run.workload is not None
    traffic = Traffic(run.workload)
    return traffic.draw(traffic.workload, seed)


def _source(part: Requests, context: int | None, model: str | None) -> Source:
    return MadeUp(part, None if part.fixed_lengths else context)


def _asks(workload: Workload, whole: Ask) -> Iterator[Ask]:
    """Yield each class's part of the load. They last equally long, and their counts add up."""
    if not workload.mix:
        yield whole
        return
    spare = max(whole.requests - len(workload.mix), 0)
    shares = workload.shares
    # Each has at least one request, which its share then pays for where it can.
    counts = {name: max(1, int(share * whole.requests)) for name, share in shares.items()}
    while (short := whole.requests - sum(counts.values())) and (short > 0 or spare):
        excess = {name: counts[name] - shares[name] * whole.requests for name in shares}
        if short > 0:
            counts[min(excess, key=excess.__getitem__)] += 1
        else:
            counts[max(counts, key=counts.__getitem__)] -= 1
    for name, count in counts.items():
        rate = whole.rate and whole.rate * count / whole.requests
        seed = random.Random(f"{whole.seed} {name}").getrandbits(32)
        yield replace(whole, seed=seed, requests=count, rate=rate)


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


def _interleaved(by_class: list[list[Session]], seed: int) -> list[Session]:
    """Merge the classes at random for streams to take, keeping the order within each."""
    past = [each for sessions in by_class for each in sessions if each.start < 0]
    queues = [[each for each in sessions if each.start >= 0] for sessions in by_class]
    order = [index for index, queue in enumerate(queues) for _ in queue]
    random.Random(f"classes {seed}").shuffle(order)
    takers = [iter(queue) for queue in queues]
    return [*past, *(next(takers[index])._replace(start=0.0) for index in order)]
