"""The peer: Optuna's default TPE, where each trial is a launch and a plain bisection of the load.

It meets the same hidden server, noise and prices as the product, and pays for no reruns. Its
pick is its best trial so far. Where there was a choice, it went the peer's way:

- A numeric flag is an ordered integer to TPE. `max-num-seqs` is left unset where it would exceed
  the token budget, so no launch is wasted. A point that TPE repeats costs nothing.
- The first bracket starts at the baseline's true capacity, and each later one at the previous
  trial's result. It widens by 15%, then by twice as much each time, and is halved down to 3%.
  A trial ends as soon as it fails at under 70% of the best so far.
- A load lasts a minute, five times a typical request or 200 requests, whichever is longest. Its
  first tenth is ramp-up. A load that fails is paid for only up to its last arrival.
- All of a study's loads share one seed, so that trials meet the same luck.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import optuna

from benchmarks.one_hour.cache import Cache
from benchmarks.one_hour.engine import HiddenEngine
from benchmarks.one_hour.judging import margin
from benchmarks.one_hour.references import References
from benchmarks.one_hour.space import tuned_values
from benchmarks.one_hour.studies import Study
from optiserve.config.dimension import is_number
from optiserve.records.candidate import BASELINE, Candidate, FlagValue
from optiserve.records.failure import StepFailed
from optiserve.study.traffic import study_traffic

TRIALS = 60
_FIRST_STRIDE, _TOLERANCE, _HOPELESS = 1.15, 1.03, 0.7
_LEAST_SECONDS, _LEAST_LATENCIES, _LEAST_REQUESTS, _RAMP_UP = 60, 5, 200, 0.1
_LOWEST_RATE = 0.05
"""With no best to go by, a trial ends once it fails at this share of the rate it began at."""
_SEQS, _BUDGET = "max-num-seqs", "max-num-batched-tokens"


@dataclass(frozen=True)
class Pick:
    """The peer's pick after a trial, and the GPU time spent until then."""

    gpu_minutes: float
    candidate: Candidate


def run_peer(study: Study, seed: int) -> list[Pick]:
    """Return the pick after each trial."""
    values, cache = tuned_values(study.config()), Cache(study)
    key = ["peer", values, study.hidden.flag_effect, seed, TRIALS, optuna.__version__]
    if (picks := cache.get(key)) is None:
        picks = [(x.gpu_minutes, x.candidate.params) for x in _Peer(study, seed).search(values)]
        cache.put(key, picks)
    return [Pick(minutes, Candidate(params)) for minutes, params in picks]


class _Peer:
    def __init__(self, study: Study, seed: int) -> None:
        self._config, self._seed = study.config(), seed
        self._run = self._config.benchmark.runs[0]
        self._traffic = study_traffic(self._config)[self._run.name]
        self._engine = HiddenEngine(self._config, study.hidden)
        self._seeds = random.Random(f"peer {seed}")
        self._start = References(study).capacity(BASELINE)
        self._best = 0.0
        self._latency = 0.0
        """The median of the last load that was carried."""
        self._gpu_seconds = 0.0

    def search(self, values: dict[str, list[FlagValue]]) -> Iterator[Pick]:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=self._seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        seen: dict[str, float] = {}
        pick = BASELINE
        for _ in range(TRIALS):
            trial = study.ask()
            candidate = _suggested(trial, values)
            if candidate.key not in seen:
                seen[candidate.key] = self._trial(candidate)
            study.tell(trial, seen[candidate.key])
            if seen[candidate.key] > self._best:
                self._best, pick = seen[candidate.key], candidate
            yield Pick(self._gpu_seconds / 60, pick)

    def _trial(self, candidate: Candidate) -> float:
        launch = self._config.launch(candidate)
        try:
            seconds = self._engine.launch(launch, self._seeds.getrandbits(31)).seconds
        except StepFailed as failed:
            self._gpu_seconds += launch.gpus * failed.seconds
            return 0.0
        self._gpu_seconds += launch.gpus * seconds
        floor = _HOPELESS * self._best or _LOWEST_RATE * self._start
        low, high, rate, stride = 0.0, math.inf, max(self._start, floor), _FIRST_STRIDE
        while high > max(low * _TOLERANCE, floor):
            low, high = (rate, high) if self._carries(rate, launch.gpus) else (low, rate)
            if low and math.isfinite(high):
                rate = math.sqrt(low * high)
            else:
                rate, stride = low * stride or max(high / stride, floor), stride**2
        self._start = low or self._start
        # A hopeless trial's capacity is only known to lie under the last rate that it failed at.
        return low or (high / _FIRST_STRIDE if self._best else 0.0)

    def _carries(self, rate: float, gpus: int) -> bool:
        seconds = max(_LEAST_SECONDS, _LEAST_LATENCIES * self._latency)
        run = self._run.at_rate(rate, max(_LEAST_REQUESTS, math.ceil(rate * seconds)))
        assert run.workload and self._config.slo
        run = run.model_copy(update={"drawn": self._traffic.draw(run.workload, self._seed)})
        found = self._engine.measure(run, self._seeds.getrandbits(31))
        requests = found.levels[0].requests
        judged = requests[int(_RAMP_UP * len(requests)) :]
        carried = margin(judged, self._config.slo) >= 0
        self._gpu_seconds += gpus * (found.seconds if carried else requests[-1].start)
        if carried:
            self._latency = median(each.latency for each in judged)
        return carried


def _suggested(trial: optuna.Trial, values: dict[str, list[FlagValue]]) -> Candidate:
    params = {}
    for flag, each in values.items():
        if all(map(is_number, each)):
            params[flag] = each[trial.suggest_int(flag, 0, len(each) - 1)]
        else:
            params[flag] = each[trial.suggest_categorical(flag, range(len(each)))]
    seqs, budget = params.get(_SEQS), params.get(_BUDGET)
    if is_number(seqs) and is_number(budget) and seqs > budget:
        del params[_SEQS]
    return Candidate(params)
