"""The loads behind the references: one fixed sample of a study's traffic, at any rate."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from benchmarks.one_hour.cache import Cache
from benchmarks.one_hour.engine import HiddenEngine
from benchmarks.one_hour.judging import is_stable, margin
from benchmarks.one_hour.space import planner_of
from benchmarks.one_hour.studies import Study
from optiserve.config.study import StudyConfig
from optiserve.gpus.catalogue import find_card
from optiserve.plan.graphs import largest_graph
from optiserve.records.candidate import Candidate
from optiserve.records.traffic import Load
from optiserve.study.traffic import study_traffic

_SEED = 20_011
"""Every setting meets the same requests, so that their luck drops out of a comparison."""
_LONG, _LONG_EDGE = 30_000, 1500
"""A long load's judged requests, and those before and after them that fill and drain the server."""
_SHORT, _SHORT_EDGE = 1500, 250
_LEAST_OF_A_TRACE = 10_000
"""A trace goes round whole until so many requests are judged. More laps would only repeat them."""
_SCHEDULER_FLAGS = ("max-num-seqs", "max-num-batched-tokens", "performance-mode")
"""These enter a load's key by what they do, and all other flags as they are."""


@dataclass(frozen=True)
class _Served:
    """A load's result, with the limits that it ran under and how near it came to them."""

    margin: float
    seqs: int
    running_peak: int
    kv_tokens: int
    kv_wanted: float
    """The most tokens that the cache held, and room for one more request."""

    def holds_for(self, seqs: int, kv_tokens: int) -> bool:
        """Return whether a server with these limits would have done exactly the same."""
        same_batch = seqs == self.seqs or self.running_peak < min(seqs, self.seqs)
        same_cache = kv_tokens == self.kv_tokens or self.kv_wanted < min(kv_tokens, self.kv_tokens)
        return same_batch and same_cache


class Sample:
    """A long or a short load of one study, on its hidden server at nominal speed."""

    def __init__(self, study: Study, config: StudyConfig, *, is_long: bool) -> None:
        self._hidden, self._config, self._is_long = study.hidden, config, is_long
        self._cache, self._planner = Cache(study), planner_of(config)
        self._run = config.benchmark.runs[0]
        self._traffic = study_traffic(config)[self._run.name]
        self._judged, self._edge = (_LONG, _LONG_EDGE) if is_long else (_SHORT, _SHORT_EDGE)
        if is_long and self._traffic.workload.trace and (lap := self._traffic.profile.requests):
            self._judged, self._edge = lap * math.ceil(_LEAST_OF_A_TRACE / lap), lap // 2

    def margin(self, candidate: Candidate, rate: float) -> float:
        """Return the attainment over its target, or -1 if the queue grows. 0 and above carry."""
        settings = self._config.launch(candidate).settings
        plan = self._planner.fit(settings)
        if not plan.fits or not plan.kv_cache_tokens:
            return -1.0
        resolved, args = self._planner.effective(settings, {}), plan.args
        key = [
            {flag: value for flag, value in resolved.items() if flag not in _SCHEDULER_FLAGS},
            args.max_num_batched_tokens,
            largest_graph(args, find_card(self._config.engine.gpu or "")),
            self._hidden.effect(settings),
            [_SEED, self._judged, self._edge, f"{rate:.9g}"],
        ]
        known = self._cache.get(key) or []
        for served in (_Served(**each) for each in known):
            if served.holds_for(args.max_num_seqs, plan.kv_cache_tokens):
                return served.margin
        served = self._serve(candidate, rate, args.max_num_seqs, plan.kv_cache_tokens)
        self._cache.put(key, [*known, asdict(served)])
        return served.margin

    @cached_property
    def _at_unit_rate(self) -> Load:
        workload = self._run.at_rate(1.0, self._judged + 2 * self._edge).workload
        assert workload is not None
        return self._traffic.draw(workload, _SEED)

    def _serve(self, candidate: Candidate, rate: float, seqs: int, kv_tokens: int) -> _Served:
        unit, slo = self._at_unit_rate, self._config.slo
        sessions = tuple(each._replace(start=each.start / rate) for each in unit.sessions)
        drawn = replace(unit, sessions=sessions, rate=rate)
        engine = HiddenEngine(self._config, self._hidden)
        engine.launch(self._config.launch(candidate), seed=0)
        run = self._run.at_rate(rate, unit.requests).model_copy(update={"drawn": drawn})
        found = engine.measure_nominal(run)
        requests, counters = found.levels[0].requests, found.counters
        assert slo and counters and counters.running_peak and counters.kv_usage_peak
        judged = requests[self._edge : -self._edge]
        result = margin(judged, slo)
        if result >= 0 and self._is_long and not is_stable(judged):
            result = -1.0
        # Twice the longest request is more than rounding to blocks can add to it.
        room = 2 * max(each.prompt_tokens + each.output_tokens for each in requests)
        wanted = counters.kv_usage_peak * kv_tokens + room
        return _Served(result, seqs, round(counters.running_peak), kv_tokens, wanted)
